"""Where the time of a trace went. Times are in microseconds until they are printed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from megaweave.diagnostics import _critical
from megaweave.diagnostics._text import count, plain, table
from megaweave.diagnostics._trace import Landing, Launch, Task, Trace, typical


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


def _covered(spans: Iterable[Task | Landing]) -> float:
    """The length of their union."""
    length, reached = 0.0, float("-inf")
    for span in sorted(spans, key=lambda span: span.begin):
        length += max(0, span.end - max(span.begin, reached))
        reached = max(reached, span.end)
    return length


def _stages(trace: Trace) -> Iterator[str]:
    rows = []
    for kernel, launches in trace.by_kernel().items():
        stages: dict[str, _Work] = defaultdict(_Work)
        for task in sorted((t for l in launches for t in l.tasks), key=lambda t: t.number):
            stages[task.stage].add(task)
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


def _paths(trace: Trace) -> Iterator[str]:
    for index, (kernel, launches) in enumerate(trace.by_kernel().items()):
        launch = typical(launches)
        links = _critical.path(launch)
        rows = []
        for link in links:
            name = link.task.stage + (f", {link.task.owner}" if link.task.owner else "")
            times = link.for_data, link.for_worker, max(0, link.end - link.task.begin)
            rows.append((link.launch.rank, name, *map(_ms, times)))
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
    outcomes = Counter(launch.outcome for launch in trace.launches)
    if outcomes["grew"] or outcomes["failed"]:
        yield f"{outcomes['grew']} stopped to grow the workspace, and {outcomes['failed']} failed"


def describe(trace: Trace) -> str:
    ranks = defaultdict(list)
    for launch in trace.launches:
        ranks[launch.rank].append(launch)
    sections = [_head(trace, ranks)]
    if trace.launches:
        sections += [_stages(trace), _workers(ranks), _communication(ranks)]
        sections += [_paths(trace), _slowest(trace, ranks)]
    return "\n\n".join(filter(None, map("\n".join, sections)))
