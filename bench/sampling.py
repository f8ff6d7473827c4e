"""Timing of contenders on a noisy machine, and the tables that show it."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from torch import Tensor

from workload import Call

Contender = Callable[[Call], tuple[Tensor, ...]]

# A sample is as many calls as fill this.
SAMPLE_SECONDS = 0.02


def calls_a_sample(seconds_a_call: float) -> int:
    return max(1, round(SAMPLE_SECONDS / seconds_a_call))


def take(stream: Iterator[Call], count: int) -> list[Call]:
    return list(itertools.islice(stream, count))


def seconds_a_call(contender: Contender, batch: list[Call]) -> float:
    gc.disable()
    start = time.perf_counter()
    for call in batch:
        contender(call)
    seconds = time.perf_counter() - start
    gc.enable()
    return seconds / len(batch)


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Over the rounds that both took part in, which are the first ones."""
    return median(a / b for a, b in zip(numerators, denominators, strict=False))


def milliseconds(seconds: float) -> str:
    value = 1e3 * seconds
    return f"{value:.{(value < 10) + (value < 100)}f}"


def beside(theirs: Sequence[float], ours: Sequence[float]) -> str:
    """A peer's time, and how many times Megaweave's that is."""
    return f"{milliseconds(median(theirs))} ({median_ratio(theirs, ours):.2f}x)"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


class Table:
    """Markdown, printed row by row as it is measured."""

    def __init__(self, title: str, *columns: str) -> None:
        self.widths = [max(len(column), 7) for column in columns]
        print(f"\n{title}\n")
        self.row(*columns)
        self.row(*("-" * width for width in self.widths))

    def row(self, *cells: object) -> None:
        padded = (str(cell).ljust(width) for cell, width in zip(cells, self.widths, strict=True))
        print("| " + " | ".join(padded) + " |", flush=True)
