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

_free: dict[int, list[mmap.mmap]] = collections.defaultdict(list)


def _map(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise Error(f"out of memory: cannot map {size} bytes for a tensor: {error}") from None
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _lease(size: int, room: int, dtype: torch.dtype) -> torch.Tensor:
    free = _free[room]
    try:
        block = free.pop()
    except IndexError:
        block = _map(room)
    lease = memoryview(block)[:size]
    weakref.finalize(lease, free.append, block).atexit = False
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


def release() -> None:
    """Gives the unused memory back to the system, and the rest when its tensors are gone."""
    _free.clear()
