"""Tensors whose memory is used again once they are gone.

The system's allocator gives large blocks back at once, and touching fresh pages is slower than
computing a gradient into them.
"""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import torch

from megaweave._errors import Error

# Smaller blocks come from memory that malloc keeps.
_POOLED_FROM = 128 << 10

# Passes for which a block may lie unused.
_IDLE_PASSES = 1024
_SWEEP_PASSES = 128


class _Pool:
    """The blocks of one size. The last to come back is the first to go out, so a surplus ages."""

    def __init__(self) -> None:
        self.free: list[tuple[int, mmap.mmap]] = []  # With the pass in which each came back.
        self.idle_passes = _IDLE_PASSES
        self.dropped_since: int | None = None

    def take(self, size: int) -> mmap.mmap:
        with contextlib.suppress(IndexError):
            return self.free.pop()[1]
        # A loop that needs the size rarely stops allocating after its second time.
        if self.dropped_since is not None:
            self.idle_passes = max(self.idle_passes, 2 * (_passes - self.dropped_since))
            self.dropped_since = None
        return _map(size)

    def give_back(self, block: mmap.mmap) -> None:
        self.free.append((_passes, block))

    def sweep(self) -> None:
        with contextlib.suppress(IndexError):
            while _passes - self.free[0][0] > self.idle_passes:
                self.dropped_since = self.free.pop(0)[0]


_pools: dict[int, _Pool] = collections.defaultdict(_Pool)
_passes = 0


def count_pass() -> None:
    global _passes
    _passes += 1
    if _passes % _SWEEP_PASSES == 0:
        for pool in list(_pools.values()):
            pool.sweep()


def _map(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise Error(f"out of memory: cannot map {size} bytes for a tensor: {error}") from None
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _lease(size: int, room: int, dtype: torch.dtype) -> torch.Tensor:
    pool = _pools[room]
    block = pool.take(room)
    lease = memoryview(block)[:size]
    weakref.finalize(lease, pool.give_back, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype)


def empty(shape: torch.Size, strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised tensor. `strides` leave no gaps."""
    size = shape.numel() * dtype.itemsize
    if size < _POOLED_FROM:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    return _lease(size, size, dtype).as_strided(shape, strides).detach()


def empty_activation(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense one whose size varies from call to call. Its block is a power of two, or every token
    count would leave blocks of its own behind."""
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_FROM:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return _lease(size, 1 << (size - 1).bit_length(), dtype).view(shape).detach()


def own_pages(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A weight's memory, which is not pooled. Huge pages read a sixth faster."""
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_FROM:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(_map(size), dtype=dtype).view(shape).detach()


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Pages that are never written take no memory."""
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_FROM:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return own_pages(shape, dtype)


def release() -> None:
    """Gives the unused memory back to the system, and the rest when its tensors are gone."""
    _pools.clear()
