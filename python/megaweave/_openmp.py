"""Finds the OpenMP team that PyTorch computes on."""

import os
from pathlib import Path

import torch

from megaweave import _dl

_ENTRY = "GOMP_parallel"
# The kernel's flag for a process that was forked and has not called exec since.
_PF_FORKNOEXEC = 0x40
_IMPORTED_BY = os.getpid()


def _is_forked() -> bool:
    """Also true of a fork before this module was imported, which only the kernel remembers."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    # Sandboxes that imitate /proc leave the flags at 0.
    return bool(flags & _PF_FORKNOEXEC) or os.getpid() != _IMPORTED_BY


def team_entry() -> int | None:
    """The address of the GOMP_parallel that PyTorch calls, if it has one and it is safe to call."""
    path = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    linked = _dl.address_of(_ENTRY, str(path)) or _dl.address_of(_ENTRY, path.name)
    if not linked:
        return None
    # The dynamic linker prefers the global scope, where a preloaded runtime comes first.
    entry = _dl.address_of(_ENTRY, None) or linked
    # LLVM's and Intel's runtimes start anew in a child. GNU's waits for its parent's threads.
    survives_forks = _dl.address_of("__kmpc_fork_call", _dl.library_at(entry))
    return entry if survives_forks or not _is_forked() else None
