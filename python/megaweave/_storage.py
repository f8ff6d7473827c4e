"""Tensors whose memory is used again once they are gone.

The system's allocator gives large blocks back at once, and touching fresh pages is slower than
computing a gradient into them.
"""

import collections
import contextlib
import mmap
import weakref
from collections.abc import Sequence

import torch

from megaweave._errors import Error

# Smaller blocks come from memory that malloc keeps.
_POOLED_FROM = 128 << 10

_free: dict[int, list[mmap.mmap]] = collections.defaultdict(list)


def _map(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise Error(f"out of memory: cannot map {size} bytes for a gradient: {error}") from None
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def empty(shape: torch.Size, strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised tensor. `strides` leave no gaps."""
    size = shape.numel() * dtype.itemsize
    if size < _POOLED_FROM:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    free = _free[size]
    try:
        block = free.pop()
    except IndexError:
        block = _map(size)
    lease = memoryview(block)
    weakref.finalize(lease, free.append, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype).as_strided(shape, strides).detach()


def release() -> None:
    """Gives the unused memory back to the system, and the rest when its tensors are gone."""
    _free.clear()
