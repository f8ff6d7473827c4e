"""Writes the tensors inside launches to disk, and reads them back."""

from __future__ import annotations

import ctypes
import dataclasses
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from megaweave import _abi
from megaweave.diagnostics import _dumps, _files, _session
from megaweave.diagnostics._dumps import DumpedTensor

__all__ = ["DumpConfig", "DumpedTensor", "dump", "read"]

_Filter = str | int | Iterable[str | int] | None
_LEVELS = ("kernel", "task")


def _patterns(name: str, given: Any) -> tuple[str, ...]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if isinstance(given, bytes) or not all(
        isinstance(item, str) or hasattr(item, "__index__") for item in items
    ):
        raise TypeError(f"{name} must be a name, a number or several of them, not {given!r}")
    patterns = tuple(item if isinstance(item, str) else str(int(item)) for item in items)
    if not patterns or any("\0" in pattern for pattern in patterns):
        raise ValueError(f"nothing can match {name}={given!r}; None matches everything")
    return patterns


@dataclasses.dataclass(frozen=True)
class DumpConfig:
    """What to dump, and where.

    Each filter is a name, a number or a shell pattern, or several. A tensor is dumped if it matches
    an item of every filter that is not None.

    Args:
        level: "kernel" is a launch's inputs and what each stage wrote. "task" is the tiles that
            each task read and wrote.
        kernels: "moe", or a layer's name.
        directions: "forward" or "backward".
        io: "input" or "output".
        tasks: 12, or with the tile "12.3", as a trace numbers them.
        owners: "expert 17", or 17.
        memory_budget: Bytes. A launch that needs more is skipped. None is 1 GiB.
        max_tensor_bytes: A larger tensor keeps only its statistics. None is 16 MiB.
    """

    folder: str | os.PathLike[str]
    level: str = "kernel"
    _: dataclasses.KW_ONLY
    kernels: _Filter = None
    directions: _Filter = None
    ranks: _Filter = None
    stages: _Filter = None
    tensors: _Filter = None
    io: _Filter = None
    tasks: _Filter = None
    owners: _Filter = None
    memory_budget: int | None = None
    max_tensor_bytes: int | None = None

    def __post_init__(self) -> None:
        for name in _abi.DUMP_FILTERS:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _patterns(name, getattr(self, name)))
        self._options()

    def _options(self) -> Any:
        if self.level not in _LEVELS:
            raise ValueError(f"level is {self.level!r}; it must be 'kernel' or 'task'")
        options = _abi.DumperOptions(
            folder=_files.encode_path(self.folder),
            level=_LEVELS.index(self.level),
            memory_budget=_session.positive("memory_budget", self.memory_budget),
            max_tensor_bytes=_session.positive("max_tensor_bytes", self.max_tensor_bytes),
        )
        for name in _abi.DUMP_FILTERS:
            if patterns := getattr(self, name):
                encoded = [pattern.encode(errors="surrogateescape") for pattern in patterns]
                setattr(options, name, (ctypes.c_char_p * (len(encoded) + 1))(*encoded, None))
        return options


class dump(_session.Session):
    """Dumps the process's launches. `schedule` and `on_trace_ready` are as for the profiler."""

    def __init__(
        self,
        config: DumpConfig,
        schedule: _session.Schedule | None = None,
        on_trace_ready: Callable[[dump], object] | None = None,
    ) -> None:
        if not isinstance(config, DumpConfig):
            raise TypeError(f"config must be a DumpConfig, not {type(config).__name__}")
        super().__init__(schedule, on_trace_ready)
        self._config = config

    def _open(self, options: Any, handle: Any) -> int:
        start = _session.library().mw_dumper_start
        return int(start(options, ctypes.byref(self._config._options()), handle))

    @property
    def last_manifest_paths(self) -> tuple[Path, ...]:
        """This rank's, of the last window that captured a launch. Empty if it was not written."""
        path = _session.library().mw_dumper_manifest(self._handle)
        return (Path(os.fsdecode(path)),) if path else ()

    def summary(self) -> str:
        """The statistics of that window's tensors, and the first NaN among them."""
        from megaweave.diagnostics import _show

        paths = self.last_manifest_paths
        return _show.describe(_dumps.read(paths[0])) if paths else "Nothing was dumped."


def read(path: str | os.PathLike[str]) -> list[DumpedTensor]:
    """The tensors of a manifest, of a window's folder, or of a folder of windows, in the order of
    launches, ranks and stages. A damaged manifest raises ValueError."""
    calls = _dumps.read(Path(path))
    return [tensor for call in calls for launch in call for tensor in launch.tensors]
