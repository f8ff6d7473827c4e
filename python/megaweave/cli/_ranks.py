"""A model in slices, on ranks that a command starts itself.

The command's own process is rank 0. The others run this module, and repeat each of its calls of
`generate`, which they read from their standard input.
"""

import argparse
import contextlib
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import termios
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import DynamicCache

from megaweave import experts
from megaweave.cli import _job, _topology
from megaweave.hf._fuse import CACHE
from megaweave.hf._slices import UnsliceableError

_SECONDS_FOR_RANK_0 = 30


class SharedCriterion:
    """A stopping criterion that every rank runs. Any other is rank 0's alone."""


def _join(options: argparse.Namespace, rank: int, ranks: int, store: str, threads: int) -> Any:
    torch.set_num_threads(threads)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    return _job.load_model(options, dist.group.WORLD, placement="slices")


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class _Followers:
    """The other ranks. They end with this process, and it ends with any of them."""

    def __init__(self, options: argparse.Namespace, ranks: int) -> None:
        self._options, self._has_failed, self._is_over = options, False, False
        self._is_generating = False
        self._folder = tempfile.TemporaryDirectory(prefix="megaweave-")
        self._terminal = termios.tcgetattr(0) if os.isatty(0) else None
        self._processes: list[Any] = []
        everywhere = os.sched_getaffinity(0)
        shares = [_topology.cpus_of(rank, ranks) for rank in range(ranks)]
        for rank in [*range(1, ranks), 0]:
            threads = max(1, torch.get_num_threads() * len(shares[rank]) // len(everywhere))
            self.place = rank, ranks, f"{self._folder.name}/store", options.threads or threads
            _topology.move_to(shares[rank])
            if rank:
                self._start(rank)

    def _start(self, rank: int) -> None:
        """In a session of its own, which Ctrl-C does not reach."""
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
        self._processes.append(process)
        threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()
        self._send((self._options, *self.place), [process])

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if self._is_over:
            return
        name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
        how = f"of {name}" if status < 0 else f"with status {status}"
        print(f"\nmegaweave {self._options.command}: rank {rank} has died {how}", file=sys.stderr)
        self.close()
        if self._terminal:
            termios.tcsetattr(0, termios.TCSANOW, self._terminal)
        # The other threads may wait for a line, a request or that rank.
        os._exit(1)

    def _send(self, message: Any, processes: list[Any]) -> None:
        data = pickle.dumps(message)
        for process in processes:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(data)
                process.stdin.flush()

    def close(self) -> None:
        self._is_over = True
        for process in self._processes:
            process.kill()
            process.wait()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
        self._folder.cleanup()

    def lead(self, model: Any) -> None:
        own_generate = model.generate

        def generate(**call: Any) -> Any:
            private = {"streamer", "stopping_criteria", CACHE}
            if not call.get("stop_strings", model.generation_config.stop_strings):
                private.add("tokenizer")
            shared = {key: value for key, value in call.items() if key not in private}
            criteria = call.get("stopping_criteria", ())
            shared["stopping_criteria"] = [c for c in criteria if isinstance(c, SharedCriterion)]
            held = None if call.get(CACHE) is None else call[CACHE].get_seq_length()
            self._send((shared, held, self._has_failed), self._processes)
            # A cancelled launch breaks the ranks' connection.
            if self._has_failed:
                experts.reset(dist.group.WORLD)
            self._has_failed = self._is_generating = True
            try:
                result = own_generate(**call)
            finally:
                self._is_generating = False
            self._has_failed = False
            return result

        def check_call(*_: Any) -> None:
            if not self._is_generating:
                raise ValueError("on several ranks the model only generates: pass --ranks 1")

        model.generate = generate
        model.register_forward_pre_hook(check_call)


@contextlib.contextmanager
def loaded(options: argparse.Namespace) -> Iterator[Any]:
    """The model on `--ranks`, or else on a rank for each NUMA node if it can be sliced."""
    if (ranks := options.ranks or _topology.count_nodes()) > 1:
        with contextlib.ExitStack() as stack:
            stack.callback(_topology.move_to, os.sched_getaffinity(0))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(_leave)
            followers = stack.enter_context(contextlib.closing(_Followers(options, ranks)))
            model = None
            with contextlib.suppress(*([] if options.ranks else [UnsliceableError])):
                model = _join(options, *followers.place)
            if model is not None:
                followers.lead(model)
                yield model
                return
    yield _job.load_model(options, None)


def _follow() -> None:
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    start = pickle.load(sys.stdin.buffer)

    def read() -> None:
        try:
            while True:
                messages.put(pickle.load(sys.stdin.buffer))
        finally:
            # Rank 0 may have had no time for that.
            shutil.rmtree(os.path.dirname(start[3]), ignore_errors=True)
            os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        model, cache = _join(*start), DynamicCache()
    except Exception:
        # Rank 0 reads the same model, so it will most likely tell of the same error, and end this.
        time.sleep(_SECONDS_FOR_RANK_0)
        traceback.print_exc()
        os._exit(1)
    while True:
        call, held, has_failed = messages.get()
        if has_failed:
            experts.reset(dist.group.WORLD)
        if held is not None:
            cache = call[CACHE] = cache if held else DynamicCache()
            cache.crop(held - cache.get_seq_length())
        # Rank 0 hears of it.
        with contextlib.suppress(Exception):
            model.generate(**call)


if __name__ == "__main__":
    _follow()
