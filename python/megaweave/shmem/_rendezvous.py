"""Passes an id to the ranks of a torch.distributed group, through its store.

Each rank leaves a request under its number, and rank 0 takes them away and answers each under a
random name that it holds. So no attempt leaves anything that a later one could mistake for its own.
The store is polled: a broadcast could not be interrupted, nor name a rank that stays away.
"""

import contextlib
import dataclasses
import json
import os
import secrets
import socket
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from megaweave._errors import Error
from megaweave.shmem import _bindings

_ERROR_PEER = 6
_ERROR_TIMEOUT = 8
_DEFAULT_TIMEOUT = 600.0
_LONGEST_PAUSE = 0.05
# How long a rank that gives up waits for the verdict of rank 0, and rank 0 for that to be read.
_GRACE = 0.25
# Seconds between two looks for ranks that have ended. A large group's are further apart.
_PROBE_EVERY = 0.5
_PROBES_A_SECOND = 128
# No program sends on it.
_PROBE_TAG = 0x6D775F3F


@dataclasses.dataclass
class _Request:
    reply_to: str
    host: str
    address: str | None
    failure: str | None = None


def _timeout() -> float:
    text = os.environ.get("MEGAWEAVE_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ValueError(f'MEGAWEAVE_TIMEOUT is "{text}"; it must be a positive number of seconds')


def _host() -> str:
    """The same for processes that can share memory."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            place = f"{file.read().strip()} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        place = socket.gethostname()
    return f"{place} {os.geteuid()}"


def _address_towards(host: str | None) -> str | None:
    """This host's end of the route to `host`, unless that is loopback. Nothing is sent."""
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM) if host else []
        for family, kind, _, _, target in sorted(found, key=lambda entry: entry[0]):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                own: str = probe.getsockname()[0]
                if not own.startswith(("127.", "::1", "fe80")):
                    return own
    return None


def _store_host(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def _listening_address(requests: list[_Request]) -> str | None:
    own = requests[0]
    afar = [request.address for request in requests if request.host != own.host]
    if not afar:
        return None
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    towards = _address_towards(next(filter(None, afar), None))
    endpoint = os.environ.get("MEGAWEAVE_ENDPOINT", "").rpartition(":")[0].strip("[]")
    return interface or towards or own.address or _address_towards(endpoint) or socket.gethostname()


def _has_ended(group: dist.ProcessGroup, rank: int) -> bool:
    """Whether gloo has lost its connection to `rank`. Other back ends cannot be asked.

    Gloo then refuses a receive at once. Otherwise the receive is never matched, and costs both
    sides a few bytes.
    """
    try:
        backend = group._get_backend(torch.device("cpu"))
    except RuntimeError:
        return False
    # A lazy connection would be made now, which waits for the other side. And the wrapper of
    # TORCH_DISTRIBUTED_DEBUG=DETAIL would later find that the ranks' counts of calls differ.
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0"
    if is_lazy or type(backend).__name__ != "ProcessGroupGloo":
        return False
    try:
        group.recv([torch.empty(1, device="cpu")], rank, _PROBE_TAG)
    except RuntimeError as error:
        return any(word in str(error) for word in ("closed", "reset", "Broken pipe"))
    return False


def _names(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + (", ..." if ranks[8:] else "")


class _Meeting:
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.probed = time.monotonic()
        self.store = PrefixStore("megaweave", group.get_group_store())
        self.rank = group.rank()
        self.timeout = timeout
        self.keys = [f"request/{rank}" for rank in range(group.size())]
        self.request = _Request(
            f"answer/{secrets.token_hex(16)}", _host(), _address_towards(_store_host(self.store))
        )

    def post(self) -> None:
        self.store.set(self.keys[self.rank], json.dumps(dataclasses.asdict(self.request)))

    def wait(self, done: Callable[[], bool], seconds: float) -> bool:
        start = time.monotonic()
        while not done():
            waited = time.monotonic() - start
            if waited >= seconds:
                return False
            time.sleep(min(_LONGEST_PAUSE, 0.0005 + waited / 10))
        return True

    def absence(self, ranks: list[int]) -> Error:
        problem = f"did not join the group within {self.timeout:g} s"
        return Error(f"{_names(ranks)} {problem}", _ERROR_TIMEOUT)

    def has(self, keys: list[str]) -> bool:
        """Whether the store has `keys`. Raises if it lacks them and a rank has ended."""
        ended = []
        if time.monotonic() - self.probed >= max(_PROBE_EVERY, len(self.keys) / _PROBES_A_SECOND):
            others = (rank for rank in range(len(self.keys)) if rank != self.rank)
            ended = [rank for rank in others if _has_ended(self.group, rank)]
            self.probed = time.monotonic()
        found: bool = self.store.check(keys)
        if ended and not found:
            raise Error(f"{_names(ended)} ended before the group had formed", _ERROR_PEER)
        return found

    def absent_ranks(self) -> list[int]:
        return [rank for rank, key in enumerate(self.keys) if not self.store.check([key])]

    def take_requests(self) -> dict[int, _Request]:
        taken = {}
        for rank, key in enumerate(self.keys):
            if self.store.check([key]):
                taken[rank] = _Request(**json.loads(self.store.get(key)))
                self.store.delete_key(key)
        return taken

    def answer(self, requests: dict[int, _Request], **answer: object) -> None:
        for rank, request in requests.items():
            if rank != 0:
                self.store.set(request.reply_to, json.dumps(answer))
        # The store may end with this process, so the others get a moment to read from it.
        keys = [request.reply_to for rank, request in requests.items() if rank != 0]
        if "failure" in answer:
            self.wait(lambda: not any(self.store.check([key]) for key in keys), _GRACE)

    def lead(self) -> bytes:
        requests: dict[int, _Request] = {}
        try:
            self.wait(lambda: self.has(self.keys), self.timeout)
            requests = self.take_requests()
            if len(requests) < len(self.keys):
                raise self.absence([r for r in range(len(self.keys)) if r not in requests])
            for rank, request in requests.items():
                if request.failure:
                    raise Error(f"rank {rank} failed: {request.failure}", _ERROR_PEER)
            unique_id = _bindings.make_id(_listening_address(list(requests.values())))
        except BaseException as error:
            status = getattr(error, "status", None)
            if status in (_ERROR_PEER, _ERROR_TIMEOUT):
                failure = str(error)
            else:
                failure, status = f"rank 0 failed: {error!r}", _ERROR_PEER
            with contextlib.suppress(dist.DistError):
                self.answer(requests or self.take_requests(), failure=failure, status=status)
            raise
        self.answer(requests, id=unique_id.hex())
        return unique_id

    def follow(self) -> bytes:
        key = self.request.reply_to
        try:
            if not self.wait(lambda: self.has([key]), self.timeout):
                absent = self.absent_ranks()
                if not self.wait(lambda: self.store.check([key]), _GRACE):
                    raise self.absence([rank for rank in absent if rank != self.rank] or [0])
        except BaseException as error:
            with contextlib.suppress(dist.DistError):
                self.withdraw(error)
            raise
        answer = json.loads(self.store.get(key))
        self.store.delete_key(key)
        if "failure" in answer:
            raise Error(answer["failure"], answer["status"])
        return bytes.fromhex(answer["id"])

    def withdraw(self, error: BaseException) -> None:
        self.request.failure = repr(error)
        self.post()
        # Rank 0 takes its own request first, so while that is there it will still take this one.
        if not self.store.check(self.keys[:1]):
            self.store.delete_key(self.keys[self.rank])


def meet(group: dist.ProcessGroup | None, timeout: float | None) -> tuple[bytes, int, int]:
    """Collective. Returns a new id, this rank and the number of ranks."""
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise ValueError("torch.distributed is not initialised")
    if isinstance(group, int):  # What new_group gives to those outside it.
        raise ValueError("this process is not a member of the process group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"expected a torch.distributed group, not {type(group).__name__}")

    meeting = _Meeting(group, timeout or _DEFAULT_TIMEOUT)
    own_failure = None
    try:
        meeting.timeout = timeout or _timeout()
        _bindings.library()
    except (Error, ValueError) as error:
        own_failure = error
        meeting.request.failure = str(error)
    try:
        meeting.post()
        unique_id = meeting.lead() if group.rank() == 0 else meeting.follow()
    except dist.DistError as error:
        lost = "lost torch.distributed's store, which rank 0 of the world or the launcher holds"
        raise own_failure or Error(f"{lost}: {error}", _ERROR_PEER) from error
    except Error:
        if own_failure is None:
            raise
        raise own_failure from None
    return unique_id, group.rank(), group.size()
