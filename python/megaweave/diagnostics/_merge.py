"""Joining traces on one time axis.

Each file's times count from its baseTimeNanoseconds on the wall clock, as torch.profiler's do.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaweave.diagnostics import _files, _trace
from megaweave.diagnostics._files import blaming, get, get_or_none


@dataclass
class _Part:
    path: Path
    document: dict[str, Any]
    processes: list[dict[str, Any]]
    base: int
    launches: list[_trace.Launch]

    def rank_of(self, event: dict[str, Any]) -> Any:
        for process in self.processes:
            if process["pid"] == event.get("pid"):
                return process["rank"]
        info = self.document.get("distributedInfo")
        return info["rank"] if isinstance(info, dict) and type(info.get("rank")) is int else None


def _load(path: Path) -> _Part:
    document = _files.load(path)
    if isinstance(document, list):
        document = {"traceEvents": document}
    processes = _trace.processes(document, path)
    with blaming(path):
        read = get if processes else get_or_none
        base = read(document, "baseTimeNanoseconds", int) or 0
        for event in document["traceEvents"]:
            get(event, "ph", str)
            get_or_none(event, "ts", float)
    launches = _trace.parse(document, path).launches if processes else []
    return _Part(path, document, processes, base, launches)


def _check_distinct(parts: Sequence[_Part]) -> None:
    seen: dict[tuple[int, int], _Part] = {}
    for part in parts:
        for launch in part.launches:
            other = seen.setdefault((launch.rank, launch.invocation), part)
            if other is not part:
                raise ValueError(
                    f"{other.path} and {part.path} both hold launch {launch.invocation} of rank "
                    f"{launch.rank}, so they are not parts of one run"
                )


def _least_delays(parts: Sequence[_Part]) -> dict[tuple[int, int], int]:
    """For a sender and a receiver: the fewest nanoseconds that a header took, by their clocks."""
    sent = {
        (launch.identity, launch.group_rank, put.peer): (launch.rank, part.base, put.begin)
        for part in parts
        for launch in part.launches
        for put in launch.puts
        if put.channel[0] == "headers" and launch.identity != "0"
    }
    delays = defaultdict(list)
    for part in parts:
        for launch in part.launches:
            for landing in launch.landings:
                key = launch.identity, landing.peer, launch.group_rank
                if landing.channel[0] == "headers" and key in sent:
                    sender, base, begin = sent[key]
                    delay = part.base - base + round(1000 * (landing.end - begin))
                    delays[sender, launch.rank].append(delay)
    return {pair: min(found) for pair, found in delays.items()}


def _clock_shifts(parts: Sequence[_Part]) -> dict[int, int]:
    """What to add to each rank's times. Hosts' clocks differ, but nothing lands before it is sent.
    A rank that breaks this rule is moved so that its quickest headers take as long each way."""
    delays = _least_delays(parts)
    shifts: dict[int, int] = {}
    for rank in sorted({receiver for _, receiver in delays}):
        known = [other for other in shifts if {(other, rank), (rank, other)} <= delays.keys()]
        least = max((shifts[other] - delays[other, rank] for other in known), default=0)
        most = min((shifts[other] + delays[rank, other] for other in known), default=0)
        shifts[rank] = 0 if least <= 0 <= most else (least + most) // 2
    return shifts


def _keep_apart(part: _Part, index: int, pids: set[str]) -> None:
    """Renames what another profiler's events have in common with those of other files."""
    ours = {str(process["pid"]) for process in part.processes}
    foreign = [e for e in part.document["traceEvents"] if str(e.get("pid")) not in ours]
    theirs = {str(event.get("pid")) for event in foreign}
    taken = pids | theirs
    spare = (pid for pid in itertools.count(1 << 23) if str(pid) not in taken)
    renamed = {pid: next(spare) for pid in sorted(theirs & pids)}
    pids |= theirs | {str(pid) for pid in renamed.values()}
    for event in foreign:
        if str(event.get("pid")) in renamed:
            event["pid"] = renamed[str(event.get("pid"))]
        if event["ph"] in ("s", "t", "f") and isinstance(event.get("id"), int):
            event["id"] += index << 40


def merge(paths: Sequence[Path]) -> dict[str, Any]:
    """A trace like its parts, which may be other profilers'."""
    parts = [_load(path) for path in paths]
    _check_distinct(parts)
    ranks: dict[int, dict[str, Any]] = {}
    for process in (process for part in parts for process in part.processes):
        dropped = process["dropped"] + ranks.get(process["rank"], {}).get("dropped", 0)
        ranks[process["rank"]] = {**process, "dropped": dropped}
    if not ranks:
        raise ValueError(f"there is no trace of Megaweave's in {', '.join(map(str, paths))}")
    shifts = _clock_shifts(parts)
    pids = {str(process["pid"]) for process in ranks.values()}
    events, timed = [], []
    for index, part in enumerate(parts):
        for event in part.document["traceEvents"]:
            events.append(event)
            if event.get("ts") is not None:
                fraction, whole = math.modf(event["ts"])
                moment = part.base + 1000 * int(whole) + round(1000 * fraction)
                timed.append((event, moment + shifts.get(part.rank_of(event), 0)))
        _keep_apart(part, index, pids)
    base = min((moment for _, moment in timed), default=0)
    for event, moment in timed:
        event["ts"] = (moment - base) / 1000
    return {
        "megaweave": {
            "version": _trace.VERSION,
            "ranks": [ranks[r] for r in sorted(ranks)],
            "merged": True,
        },
        "displayTimeUnit": "ns",
        "baseTimeNanoseconds": base,
        "traceEvents": events,
    }


def is_missing_part(path: Path, merged: dict[str, Any]) -> bool:
    """Whether the file is a trace that could have gone into `merged`, and no result of a merge."""
    try:
        part = _load(path)
    except ValueError:
        return False
    if part.processes and part.document["megaweave"].get("merged"):
        return False
    held = {(launch.rank, launch.invocation) for launch in _trace.parse(merged).launches}
    return not any((launch.rank, launch.invocation) in held for launch in part.launches)
