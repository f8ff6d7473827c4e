"""The options of a launch under PyTorch: its threads are the workers, and Ctrl-C cancels."""

import contextlib
import ctypes
import functools
import os

import torch

from megaweave import _abi, _cancel, _loader, _openmp

DTYPES = {
    torch.float32: _abi.Dtype.FLOAT32.value,
    torch.bfloat16: _abi.Dtype.BFLOAT16.value,
    torch.float16: _abi.Dtype.FLOAT16.value,
    torch.int32: _abi.Dtype.INT32.value,
    torch.int64: _abi.Dtype.INT64.value,
}
FLOATS = {dtype: code for dtype, code in DTYPES.items() if dtype.is_floating_point}


@functools.cache
def _options_for(workers: int) -> bytes:
    options = _abi.LaunchOptions(workers=workers, cancel=(_cancel.HOOK,))
    entry = _openmp.team_entry()
    if entry:
        options.team.run = ctypes.cast(_loader.library().mw_team_run_openmp, ctypes.c_void_p)
        options.team.context = entry
    return bytes(options)


os.register_at_fork(after_in_child=_options_for.cache_clear)


def options() -> bytes:
    """An mw_launch_options."""
    return _options_for(torch.get_num_threads())


@functools.lru_cache(maxsize=64)
def options_on(stream: int, workers: int) -> bytes:
    """The same for a CUDA stream."""
    return bytes(_abi.LaunchOptions(workers=workers, cancel=(_cancel.HOOK,), stream=stream))


_UNSEEN = contextlib.nullcontext()


def seen_by_torch(name: str) -> contextlib.AbstractContextManager[object]:
    """A range for torch.profiler, if that is recording."""
    if torch._C._autograd._profiler_enabled():
        return torch.profiler.record_function(f"megaweave::{name}")
    return _UNSEEN
