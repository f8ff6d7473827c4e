"""The options of a launch under PyTorch: its threads are the workers, and Ctrl-C cancels."""

import ctypes
import functools
import os

import torch

from megaweave import _cancel, _loader, _openmp

DTYPES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int32: 3,
    torch.int64: 4,
}
FLOATS = {dtype: code for dtype, code in DTYPES.items() if dtype.is_floating_point}


class _Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("workers", ctypes.c_int),
        ("team_run", ctypes.c_void_p),
        ("team_context", ctypes.c_void_p),
        ("cancel_poll", ctypes.c_void_p),
        ("cancel_context", ctypes.c_void_p),
        ("checked", ctypes.c_int),
        ("shuffle", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


@functools.cache
def _options_for(workers: int) -> bytes:
    options = _Options(size=ctypes.sizeof(_Options), workers=workers, cancel_poll=_cancel.HOOK)
    entry = _openmp.team_entry()
    if entry:
        options.team_run = ctypes.cast(_loader.library().mw_team_run_openmp, ctypes.c_void_p)
        options.team_context = entry
    return bytes(options)


os.register_at_fork(after_in_child=_options_for.cache_clear)


def options() -> bytes:
    """An mw_launch_options."""
    return _options_for(torch.get_num_threads())


@functools.lru_cache(maxsize=64)
def options_on(stream: int) -> bytes:
    """The same for a CUDA stream."""
    return bytes(_Options(size=ctypes.sizeof(_Options), cancel_poll=_cancel.HOOK, stream=stream))
