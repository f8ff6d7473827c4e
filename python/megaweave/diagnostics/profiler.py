"""Records what each worker waits for, computes and signals."""

from __future__ import annotations

import ctypes
import json
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megaweave import _abi, _loader
from megaweave._errors import Error
from megaweave.diagnostics import _files, _session, _summary, _trace

__all__ = ["profile"]


class profile(_session.Session):
    """Profiles all launches of the process, in the steps that `schedule` picks.

    Args:
        schedule: From a step's number to its ProfilerAction. torch.profiler's will do. None
            records everything.
        on_trace_ready: Called with this object when a window has ended.
        slots: Records that a worker can make in one launch. None is 16384.
        max_records: Records in a window. None is 131072.
    """

    def __init__(
        self,
        schedule: _session.Schedule | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        *,
        slots: int | None = None,
        max_records: int | None = None,
    ) -> None:
        super().__init__(schedule, on_trace_ready)
        self._options = _abi.ProfilerOptions(
            slots=_session.positive("slots", slots),
            max_records=_session.positive("max_records", max_records),
        )

    def _open(self, options: Any, handle: Any) -> int:
        start = _session.library().mw_profiler_start
        return int(start(options, ctypes.byref(self._options), handle))

    @property
    def dropped_records(self) -> int:
        """In all windows so far."""
        return int(self._stats().dropped)

    def _export(self, path: str | os.PathLike[str]) -> None:
        name = _files.encode_path(path)
        _loader.check(_session.library().mw_profiler_export(self._handle, name))

    def _text(self) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            self._export(Path(folder, "trace.json"))
            return Path(folder, "trace.json").read_bytes()

    def _require_start(self) -> None:
        if not self._handle:
            raise Error("the profiler was never started")

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> bool:
        """Writes the window that ended last, or before that the one under way. A name that ends
        in .gz is compressed. If the file cannot be written, it warns and returns False."""
        self._require_start()
        try:
            if os.fspath(path).endswith(".gz"):
                _files.write(Path(path), self._text())
            else:
                self._export(path)
        except (Error, OSError) as error:
            warnings.warn(f"the trace is skipped: {error}", RuntimeWarning, stacklevel=2)
            return False
        return True

    def summary(self) -> str:
        """Where the time of that window went."""
        self._require_start()
        return _summary.describe(_trace.parse(json.loads(self._text())))
