"""A group of ranks, with tensors in its symmetric heap."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from megaweave import _abi, _cancel, _loader
from megaweave._errors import Error
from megaweave.shmem import _arguments, _bindings
from megaweave.shmem._arguments import address, integer, signal_address, signal_value
from megaweave.shmem._bindings import library

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

_ERROR_STATE = 5
_ANY_RANK = -1
_OPERATIONS = ("set", "add")
_COMPARISONS = ("==", "!=", ">", ">=", "<", "<=")


@dataclasses.dataclass(frozen=True)
class Allocation:
    """A live block of the heap."""

    address: int
    nbytes: int


@dataclasses.dataclass(frozen=True)
class State:
    """A group at one moment, as this rank sees it."""

    rank: int
    size: int
    transports: tuple[str, ...]  # By rank: "local", "ucx" or "vendor".
    timeout: float
    broken: bool
    heap_limit: int
    heap_bytes: int
    allocations: tuple[Allocation, ...]


class _Mapping:
    """Keeps a heap mapped. The group, its tensors and the calls under way each refer to it."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        # At exit the library leaves its groups, and other threads may still be in their heaps.
        weakref.finalize(self, library().mw_shmem_close, handle).atexit = False


def _options(timeout: float | None, heap_limit: int | None) -> Any:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout is {timeout}; it must be a positive number of seconds")
    return _abi.ShmemOptions(
        timeout=timeout or 0,
        cancel=(_cancel.HOOK,),
        heap_limit=0 if heap_limit is None else integer("heap_limit", heap_limit, 1, 2**63),
    )


def _choice(name: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    return choices.index(value)


class Group:
    """Ranks that share a symmetric heap. Opening one is collective.

    All ranks make the same collective calls in the same order, one thread at a time. The other
    methods are thread-safe. A wait that fails breaks the group: close it and open another.

    `timeout` is the seconds that a wait may last, and `heap_limit` the bytes that the heap may grow
    to. Their defaults come from MEGAWEAVE_TIMEOUT and MEGAWEAVE_HEAP_LIMIT.
    """

    __module__ = "megaweave.shmem"

    def __init__(
        self,
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        timeout: float | None = None,
        heap_limit: int | None = None,
    ) -> None:
        if not isinstance(unique_id, (bytes, bytearray)):
            raise TypeError(f"unique_id must be bytes, not {type(unique_id).__name__}")
        if len(unique_id) != _bindings.ID_BYTES:
            raise ValueError(f"unique_id has {len(unique_id)} bytes, not {_bindings.ID_BYTES}")
        place = bytes(unique_id), integer("rank", rank), integer("size", size, 1)
        self._open("open", *place, ctypes.byref(_options(timeout, heap_limit)))

    @classmethod
    def from_environment(
        cls, *, timeout: float | None = None, heap_limit: int | None = None
    ) -> Group:
        """The group of all ranks that mwrun, torchrun, mpirun or srun started; else of this one."""
        group = cls.__new__(cls)
        group._open("open_from_environment", ctypes.byref(_options(timeout, heap_limit)))
        return group

    @classmethod
    def from_torch(
        cls,
        process_group: ProcessGroup | None = None,
        *,
        timeout: float | None = None,
        heap_limit: int | None = None,
    ) -> Group:
        """A group with the ranks of a torch.distributed group, by default the world.

        The ranks meet through its store, so its back end does not matter.
        """
        from megaweave.shmem import _rendezvous

        _options(timeout, heap_limit)
        return cls(
            *_rendezvous.meet(process_group, timeout), timeout=timeout, heap_limit=heap_limit
        )

    def _open(self, function: str, *arguments: object) -> None:
        handle = ctypes.c_void_p()
        _loader.check(getattr(library(), f"mw_shmem_{function}")(*arguments, ctypes.byref(handle)))
        self._mapping: _Mapping | None = _Mapping(handle.value or 0)
        self._rank: int = library().mw_shmem_rank(handle)
        self._size: int = library().mw_shmem_ranks(handle)

    def _hold(self) -> _Mapping:
        mapping = self._mapping
        if mapping is None:
            raise Error("the group is closed", _ERROR_STATE)
        return mapping

    def _call(self, function: str, *arguments: object) -> None:
        mapping = self._hold()
        status = getattr(library(), f"mw_shmem_{function}")(mapping.handle, *arguments)
        # A traceback must not keep the heap.
        del mapping
        _loader.check(status)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Tells the other ranks if this one fails before it can make a collective call."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Error):
                self._call("refuse", str(error).encode(errors="replace"))
            raise

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def closed(self) -> bool:
        return self._mapping is None

    @property
    def handle(self) -> int:
        """The `mw_shmem *`, for C code. It must not be in use there while the group closes."""
        return self._hold().handle

    def close(self) -> None:
        """Leaves the group, once this rank's puts are delivered. Not collective.

        Its tensors keep their values, and the heap's memory goes with the last of them.
        """
        mapping, self._mapping = self._mapping, None
        if mapping is not None:
            status = library().mw_shmem_leave(mapping.handle)
            del mapping
            _loader.check(status)

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = ", closed" if self.closed else ""
        return f"<megaweave.shmem.Group: rank {self.rank} of {self.size}{closed}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a megaweave.shmem.Group cannot be pickled or copied")

    def state(self) -> State:
        """A snapshot, which a broken group gives too."""
        mapping = self._hold()
        state = _abi.ShmemState()
        self._call("query", ctypes.byref(state))
        blocks = (_abi.ShmemBlock * state.blocks)()
        count = ctypes.c_size_t()
        self._call("blocks", blocks, len(blocks), ctypes.byref(count))
        names = (library().mw_shmem_transport(mapping.handle, rank) for rank in range(self.size))
        return State(
            rank=self.rank,
            size=self.size,
            transports=tuple(name.decode() for name in names),
            timeout=state.timeout,
            broken=bool(state.broken),
            heap_limit=state.heap_limit,
            heap_bytes=state.heap_bytes,
            allocations=tuple(Allocation(b.address, b.bytes) for b in blocks[: count.value]),
        )

    def zeros(
        self, shape: int | Sequence[int], dtype: torch.dtype | None = None, *, alignment: int = 64
    ) -> torch.Tensor:
        """Collective. A symmetric tensor of zeros, which lives until `free` or `close`."""
        import torch

        with self._refusing():
            dtype = torch.get_default_dtype() if dtype is None else dtype
            if not isinstance(dtype, torch.dtype):
                raise TypeError(f"dtype must be a torch.dtype, not {type(dtype).__name__}")
            if str(dtype).startswith("torch.q"):
                raise ValueError(f"dtype is {dtype}; a symmetric tensor cannot be quantized")
            lengths = shape if isinstance(shape, Sequence) else (shape,)
            sizes = tuple(integer("a size", length, 0, 2**63) for length in lengths)
            size = integer("the size in bytes", math.prod(sizes) * dtype.itemsize, 0, 2**63)
            alignment = integer("alignment", alignment)
        block = ctypes.c_void_p()
        self._call("alloc", size, alignment, ctypes.byref(block))
        return _arguments.wrap(block.value or 0, size, dtype, sizes, self._hold())

    def free(self, tensor: torch.Tensor) -> None:
        """Collective. Frees what `zeros` returned. The values of it and its views are then lost."""
        with self._refusing():
            start = address("tensor", tensor)
            # The library would take these for null, and for the block that follows.
            if not start or (tensor.storage_offset() and not tensor.numel()):
                raise ValueError("tensor is empty, and not one that zeros returned")
        self._call("free", start)
        _arguments.mark_freed(tensor)

    def barrier(self) -> None:
        """Collective. On return, all that any rank put before its call is in place."""
        self._call("barrier")

    def all_gather(self, tensor: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
        """Collective. Every rank's `tensor`, stacked. Neither it nor `out` need be symmetric.

        The ranks' dtypes and shapes must be the same, apart from dimensions of length 1.
        """
        with self._refusing():
            source = _arguments.readable("tensor", tensor)
            shape = (self.size, *source.shape)
            out = source.new_empty(shape) if out is None else out
            target = address("out", out)
            _arguments.check_like("out", out, source.dtype, shape)
        self._call(
            "all_gather_as", target, source.data_ptr(), source.nbytes, _arguments.form(source)
        )
        return out

    def peer(self, tensor: torch.Tensor, rank: int) -> torch.Tensor | None:
        """`rank`'s copy of a symmetric tensor, in place; None if that rank is reached over UCX."""
        start = address("tensor", tensor)
        pointer = ctypes.c_void_p()
        self._call("pointer", start, integer("rank", rank), ctypes.byref(pointer))
        if pointer.value is None:
            return None
        return _arguments.wrap(
            pointer.value, tensor.nbytes, tensor.dtype, tensor.shape, self._hold()
        )

    @staticmethod
    def _pair(target: torch.Tensor, source: torch.Tensor) -> tuple[int, torch.Tensor]:
        start = address("target", target)
        source = _arguments.readable("source", source)
        _arguments.check_like("source", source, target.dtype, target.shape)
        return start, source

    def put(self, target: torch.Tensor, source: torch.Tensor, rank: int) -> None:
        """Copies `source`, which may change on return, to `rank`'s copy of `target`."""
        start, source = self._pair(target, source)
        self._call("put", start, source.data_ptr(), source.nbytes, integer("rank", rank))

    def put_signal(
        self,
        target: torch.Tensor,
        source: torch.Tensor,
        signal: torch.Tensor,
        value: int,
        rank: int,
        *,
        op: str = "set",
    ) -> None:
        """`put`, then `signal`."""
        start, source = self._pair(target, source)
        change = signal_address(signal), signal_value(value), _choice("op", op, _OPERATIONS)
        self._call(
            "put_signal", start, source.data_ptr(), source.nbytes, *change, integer("rank", rank)
        )

    def signal(self, signal: torch.Tensor, value: int, rank: int, *, op: str = "set") -> None:
        """Sets `rank`'s copy of `signal`, one symmetric int64, or with op="add" adds to it.

        The change is atomic, and visible after all that this thread has put to that rank.
        """
        change = signal_address(signal), signal_value(value), _choice("op", op, _OPERATIONS)
        self._call("signal", *change, integer("rank", rank))

    def get(
        self, source: torch.Tensor, rank: int, *, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The values of `rank`'s copy of the symmetric `source`."""
        start = address("source", source)
        out = source.new_empty(source.shape) if out is None else out
        target = address("out", out)
        _arguments.check_like("out", out, source.dtype, source.shape)
        self._call("get", target, start, source.nbytes, integer("rank", rank))
        return out

    def wait(
        self, signal: torch.Tensor, comparison: str, value: int, *, rank: int | None = None
    ) -> int:
        """Waits until `signal` compares with `value` as unsigned numbers, and returns it.

        `comparison` is ==, !=, >, >=, < or <=. The wait fails as soon as `rank` is gone; without
        one, as soon as any rank has died or all others have left.
        """
        seen = ctypes.c_uint64()
        self._call(
            "wait",
            signal_address(signal),
            _choice("comparison", comparison, _COMPARISONS),
            integer("value", value, 0, 2**64),
            _ANY_RANK if rank is None else integer("rank", rank),
            ctypes.byref(seen),
        )
        return seen.value

    def quiet(self) -> None:
        """Waits until all earlier puts and signals of this rank are in place.

        It raises if a rank is cut off, and may live on without them.
        """
        self._call("quiet")

    def check(self, rank: int | None = None) -> None:
        """Raises if the group is broken, or if `rank` is known to have left or died; without one,
        if any rank is known to have died. It neither waits nor breaks the group."""
        self._call("check", _ANY_RANK if rank is None else integer("rank", rank))
