"""Runs a function on several ranks of a gloo group over loopback.

    def body(rank, size, extra): ...          # at a module's top level, as it is pickled by name

    results = ranks.run(2, body, extra)       # reused ranks; raises if one fails
    outcomes = ranks.attempt(2, body, extra)  # reused ranks; an exception stands as a result

    with ranks.Ranks(2, MEGAWEAVE_TIMEOUT="1") as fresh:  # ranks of one's own, which may be killed
        fresh.start(body, extra)
        os.kill(fresh.pids[1], signal.SIGKILL)
        outcomes = fresh.collect()            # outcomes[1] is a Died

Ranks are forked from a server that has imported torch, and begin with one thread each.
"""

import atexit
import contextlib
import datetime
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from unittest import mock

DEADLINE = 180.0

# How long ranks get to finish once another has failed: they may wait for it for ever.
GRACE = 15.0

_context = multiprocessing.get_context("forkserver")
# A backward pass or a checkpoint would import most of torch._dynamo in each rank, for seconds.
_context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed", "pytest"])
_reused = {}


class Died(Exception):
    """The rank's process ended. `exitcode` is minus the signal's number if one ended it."""

    def __init__(self, exitcode):
        super().__init__(exitcode)
        self.exitcode = exitcode


def _load(name, path):
    """Imports a test module under the name that pytest gave it, which may not be importable."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _portable(error):
    """`error` with its traceback as a note, in a form that survives pickling."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.__notes__ = [trace]
    return error


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _serve(rank, size, store, environment, pipe):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    threading.Thread(target=_end_with_parent, daemon=True).start()

    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=DEADLINE),
    )
    while True:
        sys.path[:], module, path, job = pipe.recv()
        try:
            _load(module, path)
            function, arguments = pickle.loads(job)
            reply = pickle.dumps(function(rank, size, *arguments))
        except BaseException as error:
            reply = pickle.dumps(_portable(error))
        pipe.send_bytes(reply)


class Ranks:
    """`size` processes with a default gloo group, and with `environment` added to this one's."""

    def __init__(self, size, **environment):
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self._processes = []
        self._pipes = []
        store = os.path.join(self._folder.name, "store")
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (rank, size, store, {**os.environ, **environment}, theirs)
            process = _context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
        self.pids = [process.pid for process in self._processes]
        atexit.register(self.close)

    def start(self, function, *arguments):
        """Has every rank call function(rank, size, *arguments), and does not wait."""
        module = sys.modules[function.__module__]
        job = (sys.path, module.__name__, module.__file__, pickle.dumps((function, arguments)))
        for pipe in self._pipes:
            pipe.send(job)

    def collect(self, timeout=DEADLINE, without=None):
        """Each rank's result or exception: a Died if it ended, a TimeoutError if it is late."""
        outcomes = [TimeoutError(f"rank {rank} did not finish") for rank in range(len(self.pids))]
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes) if rank != without}
        deadline = time.monotonic() + timeout
        while waiting and (left := deadline - time.monotonic()) > 0:
            for pipe in multiprocessing.connection.wait(list(waiting), left):
                rank = waiting.pop(pipe)
                try:
                    outcomes[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self._processes[rank].join()
                    outcomes[rank] = Died(self._processes[rank].exitcode)
                if isinstance(outcomes[rank], BaseException):
                    deadline = min(deadline, time.monotonic() + GRACE)
        return outcomes

    def attempt(self, function, *arguments, timeout=DEADLINE):
        self.start(function, *arguments)
        return self.collect(timeout)

    def run(self, function, *arguments, timeout=DEADLINE):
        return _checked(self.attempt(function, *arguments, timeout=timeout))

    def close(self):
        atexit.unregister(self.close)
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _checked(outcomes):
    failures = [
        f"rank {rank}: {outcome!r}\n" + "".join(getattr(outcome, "__notes__", ()))
        for rank, outcome in enumerate(outcomes)
        if isinstance(outcome, BaseException)
    ]
    if failures:
        raise AssertionError("\n".join(failures))
    return outcomes


def attempt(size, function, *arguments, timeout=DEADLINE):
    """Ranks.attempt on ranks that later calls reuse, unless one of them fails."""
    team = _reused.pop(size, None) or Ranks(size)
    healthy = False
    try:
        outcomes = team.attempt(function, *arguments, timeout=timeout)
        healthy = not any(isinstance(outcome, BaseException) for outcome in outcomes)
    finally:
        if healthy:
            _reused[size] = team
        else:
            team.close()
    return outcomes


def run(size, function, *arguments, timeout=DEADLINE):
    """The ranks' results. Fails with the traceback of every rank that raised."""
    return _checked(attempt(size, function, *arguments, timeout=timeout))


@contextlib.contextmanager
def as_torchrun(rank, size):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "OMP_NUM_THREADS": 1}
    try:
        with mock.patch.dict(os.environ, {k: str(v) for k, v in place.items() if size > 1}):
            yield
    finally:
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)


def as_under_torchrun(rank, size, function, *arguments):
    """For `run`. Calls a program's `function`, which finds a group that exists and stays."""
    import torch

    try:
        with (
            as_torchrun(rank, size),
            mock.patch.object(torch.distributed, "init_process_group"),
            mock.patch.object(torch.distributed, "destroy_process_group"),
        ):
            return function(*arguments)
    finally:
        torch.set_num_threads(1)
