"""Launches as an SVG timeline: a row for each worker, and arrows for what travelled."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from html import escape

from megaweave.diagnostics._text import plain
from megaweave.diagnostics._trace import Landing, Launch, Put, Trace, typical

WIDTH, LEFT, RIGHT, TOP = 920, 118, 18, 52
ROW, GAP, RANK_GAP = 26, 4, 30
CHARACTER = 6.6  # The mean width of one, at the font's size.

# Computing is cool and communication warm, each from the stage that takes longest.
COOL = ("#3b6fb6", "#2a9d8f", "#7b5ea7", "#5a8f29", "#1f3d6b", "#5fa8d3", "#566573", "#a08cc8")
WARM = ("#e8871e", "#c8402f", "#d9a900", "#a0522d", "#d9679b", "#8b1e3f", "#f2b880", "#7a5c00")


def choose(trace: Trace, step: int | None, invocation: int | None) -> list[Launch]:
    """A step's launches, or one launch of the first rank with its peers'."""
    if not trace.launches:
        raise ValueError("the trace holds no launch")
    if step is None and invocation is None:
        return list(typical(next(iter(trace.by_kernel().values()))).peers.values())
    first = [launch for launch in trace.launches if launch.rank == trace.launches[0].rank]
    if step is not None:
        what, known = f"step {step}", [launch.step for launch in trace.launches]
        found = [launch for launch in trace.launches if launch.step == step]
    else:
        what, known = f"invocation {invocation}", [launch.invocation for launch in first]
        found = [peer for l in first if l.invocation == invocation for peer in l.peers.values()]
    if not found:
        raise ValueError(f"the trace has no {what}; they range from {min(known)} to {max(known)}")
    return found


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}"{attributes}>{escape(plain(words))}</text>'


class _Picture:
    def __init__(self, launches: list[Launch]) -> None:
        self.launches = sorted(launches, key=lambda launch: (launch.rank, launch.begin))
        self.begin = min(launch.begin for launch in launches)
        self.length = max(max(launch.end for launch in launches) - self.begin, 1e-3)
        self.tops: dict[tuple[int, int], int] = {}
        self.bottom = TOP - RANK_GAP
        for rank, own in itertools.groupby(self.launches, lambda launch: launch.rank):
            self.bottom += RANK_GAP - GAP
            for worker in range(max(launch.workers for launch in own)):
                self.tops[rank, worker] = self.bottom + GAP
                self.bottom += ROW + GAP
        times: dict[tuple[str, bool], float] = {}
        for task in sorted((t for l in launches for t in l.tasks), key=lambda task: task.number):
            key = task.stage, task.communicates
            times[key] = times.get(key, 0) + task.end - task.begin
        palettes = itertools.cycle(COOL), itertools.cycle(WARM)
        colours = {key: next(palettes[key[1]]) for key in sorted(times, key=lambda k: -times[k])}
        self.colours = {key: colours[key] for key in times}

    def x(self, time: float) -> float:
        return LEFT + (time - self.begin) / self.length * (WIDTH - LEFT - RIGHT)

    def box(self, begin: float, end: float, top: int, colour: str) -> str:
        """Neighbours are set apart, and the shortest task still shows."""
        width = self.x(end) - self.x(begin)
        width = width - 0.6 if width > 2 else max(width, 0.8)
        place = f'x="{self.x(begin):.1f}" y="{top}" width="{width:.1f}" height="{ROW}"'
        return f'<rect {place} fill="{colour}"/>'

    def axis(self) -> Iterator[str]:
        unit, name = (1000, "ms") if self.length >= 1000 else (1, "\N{MICRO SIGN}s")
        power = 10 ** math.floor(math.log10(self.length / 8))
        step = next(power * m for m in (1, 2, 5, 10) if self.length / (power * m) <= 9)
        for tick in range(int(self.length / step) + 1):
            x = self.x(self.begin + tick * step)
            yield f'<path d="M{x:.1f} {TOP - 5}V{self.bottom + 4}" stroke="#ddd"/>'
            label = f"{tick * step / unit:g}{'' if tick else ' ' + name}"
            yield _text(x, TOP - 10, label, ' text-anchor="middle" fill="#555"')

    def rows(self) -> Iterator[str]:
        for (rank, worker), top in self.tops.items():
            yield _text(LEFT - 8, top + 17, f"rank {rank}, worker {worker}", ' text-anchor="end"')
        for launch in self.launches:
            for worker in range(launch.workers):
                yield self.box(launch.begin, launch.end, self.tops[launch.rank, worker], "#eceff1")
        # Of the tasks that begin within one pixel, the longest stands for all.
        shown = {
            (
                self.tops[launch.rank, task.worker],
                round(self.x(task.begin)),
                task.communicates,
            ): task
            for launch, task in sorted(
                ((launch, task) for launch in self.launches for task in launch.tasks),
                key=lambda each: each[1].end - each[1].begin,
            )
        }
        for (top, _, _), task in sorted(shown.items(), key=lambda i: (i[1].communicates, i[0])):
            yield self.box(task.begin, task.end, top, self.colours[task.stage, task.communicates])
            number = (task.owner or "").rpartition(" ")[2]
            if number and self.x(task.end) - self.x(task.begin) > CHARACTER * len(number) + 3:
                middle = self.x((task.begin + task.end) / 2)
                yield _text(middle, top + 17, number, ' class="owner"')

    def arrows(self) -> Iterator[str]:
        """From each put that a task waited for, to the first that did."""
        for launch in self.launches:
            firsts: dict[Put, Landing] = {}
            for landing in sorted(launch.landings, key=lambda landing: landing.end):
                if landing.channel[0] != "headers" and (put := launch.cause_of(landing)):
                    firsts.setdefault(put, landing)
            for put, landing in firsts.items():
                sender = launch.peers[landing.peer]
                is_down = sender.rank < launch.rank
                start = self.tops[sender.rank, put.worker] + ROW * is_down
                end = self.tops[launch.rank, 0 if is_down else launch.workers - 1]
                end += 0 if is_down else ROW
                line = f"M{self.x(put.begin):.1f} {start}L{self.x(landing.end):.1f} {end}"
                yield f'<path d="{line}" class="arrow"/>'

    def legend(self) -> Iterator[str]:
        """It moves `bottom` down."""
        x, self.bottom = float(LEFT), self.bottom + 28
        for (stage, _), colour in (*self.colours.items(), (("idle", False), "#eceff1")):
            width = 30 + CHARACTER * len(plain(stage))
            if x > LEFT and x + width > WIDTH:
                x, self.bottom = LEFT, self.bottom + 20
            place = f'x="{x:.1f}" y="{self.bottom - 10}" width="12" height="12"'
            yield f'<rect {place} fill="{colour}"/>' + _text(x + 16, self.bottom, stage)
            x += width


def draw(launches: list[Launch]) -> str:
    picture = _Picture(launches)
    body = [*picture.axis(), *picture.rows(), *picture.arrows(), *picture.legend()]
    height = picture.bottom + 14
    title = ", ".join(dict.fromkeys(launch.name for launch in launches))
    tasks = [task for launch in launches for task in launch.tasks]
    kinds = {t.owner.rpartition(" ")[0]: 0 for t in tasks if t.owner and not t.communicates}
    about = f"{picture.length / 1000:.3f} ms, {len(tasks)} tasks"
    about += f"; a number is a task's {' or '.join(kinds)}" if kinds else ""
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#222">',
        "<style>.owner{fill:#fff;font-size:10px;text-anchor:middle}"
        ".arrow{stroke:#333;fill:none;marker-end:url(#tip)}</style>",
        '<marker id="tip" markerWidth="7" markerHeight="6" refX="7" refY="3" orient="auto">'
        '<path d="M0 0L7 3L0 6z" fill="#333"/></marker>',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        _text(LEFT, 19, f"{title}: {about}", ' font-size="13"'),
    )
    return "\n".join((*head, *body, "</svg>\n"))
