"""Where the time of a trace went. Times are in microseconds until they are printed."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from megaweave.diagnostics import _critical
from megaweave.diagnostics._text import count, plain, table
from megaweave.diagnostics._trace import Landing, Launch, Task, Trace, typical

# A stage in a scope such as "model.layers.3".
_IN_LAYER = re.compile(r"([^/]*[. ])(\d+)/(.*)", re.DOTALL)
_KINDS = {"moe": "experts", "gate": "router", "quantize": "linear", "angles": "rope"}


@dataclass
class _Work:
    tasks: int = 0
    time: float = 0
    flops: float = 0

    def add(self, task: Task) -> None:
        self.tasks += 1
        self.time += task.end - task.begin
        self.flops += task.flops


def _ms(microseconds: float) -> str:
    return f"{microseconds / 1000:.3f}"


def _share(part: float, whole: float) -> str:
    return f"{max(0, part) / whole:.1%}" if whole > 0 else "-"


def _covered(spans: Iterable[Task | Landing | Launch]) -> float:
    """The length of their union."""
    length, reached = 0.0, float("-inf")
    for span in sorted(spans, key=lambda span: span.begin):
        length += max(0, span.end - max(span.begin, reached))
        reached = max(reached, span.end)
    return length


def _layer_of(task: Task) -> str:
    match = _IN_LAYER.fullmatch(task.stage)
    return match[1] + match[2] if match else task.stage.partition("/")[0]


def _in_any_layer(task: Task) -> str:
    match = _IN_LAYER.fullmatch(task.stage)
    return f"{match[1]}*/{match[3]}" if match else task.stage


def _kind_of(task: Task) -> str:
    kind = task.type.removeprefix("mw.").partition(".")[0]
    return "experts" if (task.owner or "").startswith("expert ") else _KINDS.get(kind, kind)


def _has_layers(launches: list[Launch]) -> bool:
    return any(_IN_LAYER.fullmatch(task.stage) for launch in launches for task in launch.tasks)


def _parts(trace: Trace, title: str, name_of: Callable[[Task], str]) -> Iterator[str]:
    """A part's time is that in which any worker was in one of its tasks."""
    rows = []
    for kernel, launches in trace.by_kernel().items():
        times: dict[str, float] = defaultdict(float)
        sizes: dict[str, float] = defaultdict(float)
        for launch in launches if _has_layers(launches) else ():
            parts = defaultdict(list)
            for task in sorted(launch.tasks, key=lambda task: task.number):
                parts[name_of(task)].append(task)
            for name, tasks in parts.items():
                times[name] += _covered(tasks)
                sizes[name] += sum(task.bytes for task in tasks)
        total = sum(launch.end - launch.begin for launch in launches)
        for name, time in times.items():
            rate = f"{sizes[name] / time / 1000:.1f}" if sizes[name] and time else "-"
            rows.append((kernel, name, _ms(time), _share(time, total), rate))
    if rows:
        yield from table(("kernel", title, "ms", "share", "GB/s"), rows, 2)


def _stages(trace: Trace) -> Iterator[str]:
    rows = []
    for kernel, launches in trace.by_kernel().items():
        stages: dict[str, _Work] = defaultdict(_Work)
        for task in sorted((t for l in launches for t in l.tasks), key=lambda t: t.number):
            stages[_in_any_layer(task)].add(task)
        total = sum(work.time for work in stages.values())
        for stage, work in stages.items():
            rate = f"{work.flops / work.time / 1000:.1f}" if work.flops and work.time else "-"
            rows.append((kernel, stage, work.tasks, _ms(work.time), _share(work.time, total), rate))
    yield from table(("kernel", "stage", "tasks", "ms", "share", "GFLOP/s a worker"), rows, 2)


def _workers(ranks: dict[int, list[Launch]]) -> Iterator[str]:
    rows = []
    for rank, launches in ranks.items():
        computing: dict[int, _Work] = defaultdict(_Work)
        for task in (task for launch in launches for task in launch.tasks):
            computing[task.worker].add(task)
        for worker in range(max(launch.workers for launch in launches)):
            span = sum(l.end - l.begin for l in launches if worker < l.workers)
            signalling = sum(launch.signalling[worker] for launch in launches)
            work = computing[worker]
            idle = _share(span - work.time - signalling, span)
            rows.append((rank, worker, work.tasks, _ms(work.time), _ms(signalling), idle))
    yield from table(("rank", "worker", "tasks", "computing ms", "signalling ms", "idle"), rows, 0)


def _communication(ranks: dict[int, list[Launch]]) -> Iterator[str]:
    rows = []
    for rank, launches in ranks.items():
        tasks = [task for launch in launches for task in launch.tasks]
        landings = [landing for launch in launches for landing in launch.landings]
        computing = _covered(task for task in tasks if not task.communicates)
        busy, either = _covered(tasks), _covered([*tasks, *landings])
        span = sum(launch.end - launch.begin for launch in launches)
        sent = sum(put.size for launch in launches for put in launch.puts)
        times = _ms(busy - computing), _ms(either - busy)
        if sent or landings:
            rows.append((rank, sent, *times, _share(either - computing, span)))
    if rows:
        yield "Communication that no compute covered:"
        yield from table(("rank", "bytes sent", "sending ms", "waiting ms", "share"), rows, 0)


def _summed(steps: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    found = defaultdict(list)
    for key, times in steps:
        found[key].append(times)
    return [(key, [*map(sum, zip(*times, strict=True))]) for key, times in found.items()]


def _paths(trace: Trace) -> Iterator[str]:
    for index, (kernel, launches) in enumerate(trace.by_kernel().items()):
        launch = typical(launches)
        links = _critical.path(launch)
        steps: list[tuple[tuple[int, str], tuple[float, float, float]]] = []
        folds = _has_layers([launch])
        for link in links:
            owner = f", {link.task.owner}" if link.task.owner and not folds else ""
            times = link.for_data, link.for_worker, max(0, link.end - link.task.begin)
            steps.append(((link.launch.rank, _in_any_layer(link.task) + owner), times))
        rows = [(*key, *map(_ms, times)) for key, times in (_summed(steps) if folds else steps)]
        if index:
            yield ""
        length = links[-1].end - links[0].launch.begin if links else 0
        yield (
            f"Critical path of {plain(kernel)}, {_ms(length)} ms "
            f"(the median launch: invocation {launch.invocation} of rank {launch.rank}):"
        )
        yield from table(("rank", "task", "wait for data", "for a worker", "running"), rows, 2)


def _slowest_owners(trace: Trace) -> Iterator[str]:
    kinds: dict[str, dict[tuple[str, int, str], _Work]] = defaultdict(lambda: defaultdict(_Work))
    for launch in trace.launches:
        for task in launch.tasks:
            if task.owner and not task.communicates:
                kind = task.owner.rpartition(" ")[0]
                kinds[kind][launch.label, launch.rank, task.owner].add(task)
    for kind, owners in kinds.items():
        (label, rank, owner), work = max(owners.items(), key=lambda item: item[1].time)
        fellows = [each for key, each in owners.items() if key[0] == label]
        time, flops = sum(f.time for f in fellows), sum(f.flops for f in fellows)
        where = f' of "{label}"' if label else ""
        ratio = f", {work.time * len(fellows) / time:.1f} times the mean" if time else ""
        load = f", for {_share(work.flops, flops)} of the flops" if flops else ""
        yield plain(
            f"Slowest {kind}: {owner}{where} on rank {rank}, {_ms(work.time)} ms{ratio}{load}"
        )


def _slowest(trace: Trace, ranks: dict[int, list[Launch]]) -> Iterator[str]:
    yield from _slowest_owners(trace)
    loads = {
        rank: sum((t.end - t.begin) / l.workers for l in launches for t in l.tasks)
        for rank, launches in ranks.items()
    }
    if len(loads) > 1 and (total := sum(loads.values())):
        rank = max(loads, key=loads.__getitem__)
        yield (
            f"Slowest rank: {rank}, {_ms(loads[rank])} ms of tasks a worker, "
            f"{loads[rank] * len(loads) / total:.1f} times the mean"
        )


def _head(trace: Trace, ranks: dict[int, list[Launch]]) -> Iterator[str]:
    total = sum(launch.end - launch.begin for launch in trace.launches)
    yield (
        f"{count(len(trace.launches), 'launch', 'launches')} on {count(len(ranks), 'rank')}, "
        f"{_ms(total)} ms in all; {count(trace.dropped, 'record')} dropped"
    )
    if len(trace.launches) > len(ranks):
        wall = sum(max(l.end for l in each) - each[0].begin for each in ranks.values())
        outside = wall - sum(map(_covered, ranks.values()))
        yield f"{_share(outside, wall)} of the time from the first to the last was outside launches"
    outcomes = Counter(launch.outcome for launch in trace.launches)
    if outcomes["grew"] or outcomes["failed"]:
        yield f"{outcomes['grew']} stopped to grow the workspace, and {outcomes['failed']} failed"


def describe(trace: Trace) -> str:
    ranks = defaultdict(list)
    for launch in trace.launches:
        ranks[launch.rank].append(launch)
    sections = [_head(trace, ranks)]
    if trace.launches:
        sections += [_parts(trace, "layer", _layer_of), _parts(trace, "kind", _kind_of)]
        sections += [_stages(trace), _workers(ranks), _communication(ranks)]
        sections += [_paths(trace), _slowest(trace, ranks)]
    return "\n\n".join(filter(None, map("\n".join, sections)))
