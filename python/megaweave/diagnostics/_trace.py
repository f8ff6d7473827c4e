"""A trace as launches, with their tasks and transfers. Times are in microseconds."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from megaweave.diagnostics._files import Damage, blaming, check_version, get, get_or_none, get_time

VERSION = 1
MAX_WORKERS = 4096


@dataclass(eq=False)
class Task:
    stage: str
    owner: str | None
    number: int
    tile: int
    worker: int
    begin: float
    end: float
    flops: float
    communicates: bool
    after: int  # The task number that held it back longest, or -1.
    type: str = ""  # Such as "linear.product".
    bytes: float = 0  # Of weights and cache that it read.


@dataclass(eq=False)
class Put:
    channel: tuple[str, int]
    peer: int
    count: int
    size: int
    number: int  # Its task's, like `tile`.
    tile: int
    worker: int
    begin: float
    end: float


@dataclass(eq=False)
class Landing:
    channel: tuple[str, int]
    peer: int
    count: int
    number: int
    after: int
    begin: float  # Of the wait for it.
    end: float


@dataclass(eq=False)
class Launch:
    rank: int  # The process's.
    name: str
    label: str
    invocation: int
    step: int
    outcome: str
    workers: int
    group_rank: int
    identity: str
    track: int
    begin: float
    end: float
    tasks: list[Task] = field(default_factory=list)
    puts: list[Put] = field(default_factory=list)
    landings: list[Landing] = field(default_factory=list)
    signalling: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    # The same launch on those of its group's ranks that the trace holds, this one included.
    peers: dict[int, Launch] = field(default_factory=dict, repr=False)

    def cause_of(self, landing: Landing) -> Put | None:
        """The put that brought the count up to what `landing` needs."""
        sender = self.peers.get(landing.peer)
        route = (landing.channel, self.group_rank)
        puts = [put for put in sender.puts if (put.channel, put.peer) == route] if sender else []
        puts.sort(key=lambda put: put.begin)
        totals = itertools.accumulate(put.count for put in puts)
        return next(
            (p for p, total in zip(puts, totals, strict=True) if total >= landing.count), None
        )


@dataclass
class Trace:
    launches: list[Launch]
    dropped: int

    def by_kernel(self) -> dict[str, list[Launch]]:
        """The kernel that took longest comes first."""
        found = defaultdict(list)
        for launch in self.launches:
            found[launch.name].append(launch)
        return dict(sorted(found.items(), key=lambda i: sum(l.begin - l.end for l in i[1])))


def typical(launches: list[Launch]) -> Launch:
    """Of those that finished, the one of median length."""
    done = [launch for launch in launches if launch.outcome == "done"] or launches
    middle = statistics.median_low(launch.end - launch.begin for launch in done)
    return next(launch for launch in done if launch.end - launch.begin == middle)


def processes(document: Any, name: object) -> list[dict[str, Any]]:
    """The ranks of a trace. One of another profiler has none."""
    if not isinstance(document, dict) or not isinstance(document.get("traceEvents"), list):
        raise ValueError(f"{name} is not a trace: it has no list of traceEvents")
    if "megaweave" not in document:
        return []
    with blaming(name):
        check_version(document["megaweave"], VERSION, name)
        keys = ("rank", "pid", "dropped")
        return [
            {**numbers, "device": get(rank, "device", str)}
            for rank in get(document["megaweave"], "ranks", list)
            for numbers in [{key: get(rank, key, int) for key in keys}]
        ]


def _span(event: dict[str, Any]) -> tuple[float, float]:
    begin, length = get_time(event, "ts"), get_time(event, "dur")
    if length < 0:
        raise Damage(f"an event lasts {length} microseconds")
    return begin, begin + length


def _launch(rank: int, event: dict[str, Any], args: dict[str, Any]) -> Launch:
    if not 0 < get(args, "workers", int) <= MAX_WORKERS:
        raise Damage(f"a launch has {args['workers']} workers")
    return Launch(
        rank,
        get(event, "name", str),
        get(args, "label", str),
        get(args, "invocation", int),
        get(args, "step", int),
        get(args, "outcome", str),
        get(args, "workers", int),
        get(args, "rank", int),
        get(args, "identity", str),
        get(event, "tid", int),
        *_span(event),
    )


def _add(launch: Launch, event: dict[str, Any], args: dict[str, Any]) -> None:
    kind, (begin, end) = event["cat"], _span(event)
    number, tile = get(args, "task", int), get(args, "tile", int)
    worker = get(event, "tid", int) - launch.track - 1
    if kind != "landing" and not 0 <= worker < launch.workers:
        raise Damage(f"an event is on worker {worker} of {launch.workers}")
    if kind == "signal":
        launch.signalling[worker] += end - begin
    elif kind == "compute":
        names = get(args, "stage", str), get_or_none(args, "owner", str)
        communicates = get(args, "class", str) == "communication"
        flops, after = get(args, "flops", float), get(args, "after", int)
        work = get_or_none(args, "type", str) or "", get_or_none(args, "bytes", float) or 0
        launch.tasks.append(
            Task(*names, number, tile, worker, begin, end, flops, communicates, after, *work)
        )
    else:
        channel = get(args, "tensor", str), get(args, "signal", int)
        route = channel, get(args, "peer", int), get(args, "count", int)
        if kind == "put":
            size = get(args, "bytes", int)
            launch.puts.append(Put(*route, size, number, tile, worker, begin, end))
        else:
            since = begin - get_time(args, "waited")
            launch.landings.append(Landing(*route, number, get(args, "after", int), since, begin))


def _ours(document: Any, ranks: dict[int, int]) -> Iterator[tuple[int, dict[str, Any]]]:
    for event in document["traceEvents"]:
        if not isinstance(event, dict):
            raise Damage(f"an event is {str(event)[:40]}")
        pid = event.get("pid")
        if event.get("ph") == "X" and isinstance(pid, (int, float)) and pid in ranks:
            yield ranks[int(pid)], event


def parse(document: Any, name: object = "the trace") -> Trace:
    found = processes(document, name)
    if not found:
        raise ValueError(f"{name} holds no trace of Megaweave's")
    ranks = {process["pid"]: process["rank"] for process in found}
    launches: dict[tuple[int, int], Launch] = {}
    groups: dict[str, dict[int, Launch]] = defaultdict(dict)
    with blaming(name):
        events = [(rank, get(e, "cat", str), e) for rank, e in _ours(document, ranks)]
        for rank, kind, event in events:
            if kind == "launch":
                launch = _launch(rank, event, get(event, "args", dict))
                if launches.setdefault((rank, launch.invocation), launch) is not launch:
                    raise Damage(f"it has launch {launch.invocation} of rank {rank} twice")
                launch.peers = groups[launch.identity] if launch.identity != "0" else {}
                launch.peers[launch.group_rank] = launch
        for rank, kind, event in events:
            if kind in ("compute", "signal", "put", "landing"):
                args = get(event, "args", dict)
                key = rank, get(args, "invocation", int)
                if key not in launches:
                    raise Damage(f"it lacks launch {key[1]} of rank {rank}")
                _add(launches[key], event, args)
    ordered = sorted(launches.values(), key=lambda launch: (launch.rank, launch.begin))
    return Trace(ordered, sum(process["dropped"] for process in found))
