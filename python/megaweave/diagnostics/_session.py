"""What the profiler and the dumper share: a session of the library, stepped from Python."""

from __future__ import annotations

import ctypes
import enum
import functools
import operator
import sys
import warnings
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_void_p
from typing import Any, TypeVar

from megaweave import _abi, _loader
from megaweave._errors import Error
from megaweave.diagnostics._schedule import ProfilerAction

Schedule = Callable[[int], enum.Enum]
_Self = TypeVar("_Self", bound="Session")
_KINDS = {None: 0, "profiler": 1, "dumper": 2}

# The library holds on to a session until it stops, and so must Python.
_started: dict[int, Session] = {}


@functools.cache
def library() -> ctypes.CDLL:
    """Sessions are passed to it as c_void_p."""
    native = _loader.library()
    native.mw_session_active.restype = c_void_p
    native.mw_dumper_manifest.restype = c_char_p
    native.mw_session_stop.restype = native.mw_session_destroy.restype = None
    return native


def positive(name: str, value: int | None) -> int:
    """For the library, to which 0 is the default."""
    if value is not None and not 0 < operator.index(value) < 1 << 63:
        raise ValueError(f"{name} is {value}; it must be a positive integer, or None")
    return value or 0


def _torch_rank() -> int | None:
    distributed: Any = sys.modules.get("torch.distributed")
    is_set_up = distributed and distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_rank()) if is_set_up else None


def active_session(kind: str | None = None) -> Session | None:
    """The capture that Python has started, if there is one and it is a "profiler" or a "dumper",
    as `kind` asks."""
    if kind not in _KINDS:
        raise ValueError(f"kind is {kind!r}; it must be 'profiler', 'dumper' or None")
    return _started.get(library().mw_session_active(_KINDS[kind]))


class Session:
    """A context manager that captures the launches of all threads, from `start` to `stop`."""

    def __init__(
        self, schedule: Schedule | None, on_trace_ready: Callable[[Any], object] | None
    ) -> None:
        for name, given in (("schedule", schedule), ("on_trace_ready", on_trace_ready)):
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be callable or None, not {type(given).__name__}")
        self._schedule = schedule
        self._on_trace_ready = on_trace_ready
        self._handle = c_void_p()
        # The library's callbacks only touch these two lists. All that can raise, the user's
        # functions and warnings, runs once the library has returned.
        self._action = action = [ProfilerAction.NONE]
        self._messages: list[bytes] = []
        messages = self._messages
        self._choose = _abi.Choose(lambda _, step: action[0])
        self._warn = _abi.Warn(lambda _, message: messages.append(message))

    def _open(self, options: Any, handle: Any) -> int:
        raise NotImplementedError

    def _plan(self, step: int) -> None:
        action = self._schedule(step) if self._schedule else ProfilerAction.RECORD
        name = getattr(action, "name", "")
        if name not in ProfilerAction.__members__:
            raise TypeError(f"the schedule gave {action!r} for step {step}, not a ProfilerAction")
        self._action[0] = ProfilerAction[name]

    def _stats(self) -> Any:
        stats = _abi.SessionStats()
        if self._handle:
            _loader.check(library().mw_session_query(self._handle, ctypes.byref(stats)))
        return stats

    def _advance(self, call: Callable[[], None]) -> None:
        windows = self._stats().windows
        call()
        try:
            if self._on_trace_ready and self._stats().windows > windows:
                self._on_trace_ready(self)
        finally:
            while self._messages:
                message = self._messages.pop(0).decode(errors="replace")
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    @property
    def step_num(self) -> int:
        """The step under way, from 0."""
        return int(self._stats().step)

    def start(self) -> None:
        """Raises megaweave.Error while another session is active. A capture can start again."""
        self._plan(0)
        rank = _torch_rank()
        options = _abi.SessionOptions(
            schedule=self._choose,
            on_warning=self._warn,
            has_rank=rank is not None,
            rank=rank or 0,
        )
        handle = c_void_p()
        _loader.check(self._open(ctypes.byref(options), ctypes.byref(handle)))
        self._handle = handle
        _started[handle.value or 0] = self
        weakref.finalize(handle, library().mw_session_destroy, c_void_p(handle.value))

    def step(self) -> None:
        """Begins the next step."""
        if active_session() is not self:
            raise Error("the session is not active")
        self._plan(self.step_num + 1)
        self._advance(lambda: _loader.check(library().mw_session_step(self._handle)))

    def stop(self) -> None:
        """Does nothing unless this is the active session."""
        if self._handle and active_session() is self:
            self._advance(self._release)

    def _release(self) -> None:
        library().mw_session_stop(self._handle)
        del _started[self._handle.value or 0]

    def __enter__(self: _Self) -> _Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
