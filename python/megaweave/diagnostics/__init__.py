"""Seeing inside launches: the profiler and the tensor dumper. Neither needs torch."""

from megaweave.diagnostics import dumper, profiler
from megaweave.diagnostics._schedule import ProfilerAction, schedule
from megaweave.diagnostics._session import active_session

__all__ = ["ProfilerAction", "active_session", "dumper", "profiler", "schedule"]
