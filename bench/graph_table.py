"""What a graph of many layers costs before its first token, and for each later one."""

from __future__ import annotations

import itertools
import time
from argparse import Namespace
from statistics import median

import torch

from megaweave.graph import Graph, Program
from sampling import Table, milliseconds, verdict

# Tiny matrices, so that the time is the runtime's.
H, I, E, K = 16, 16, 512, 8
READY_SECONDS = 2


def _build(layers: int) -> Program:
    g = Graph()
    x = g.input("x", H)
    router, gate_up, down = torch.randn(E, H), torch.randn(E, 2 * I, H), torch.randn(E, H, I)
    for index in range(layers):
        with g.scope(f"layer {index}"):
            n = g.norm(x)
            _, weights, ids = g.router(n, router[:], K)
            x = g.add(x, g.experts(n, ids, weights, gate_up[:], down[:]))
    return g.compile(x)


def graph(options: Namespace) -> None:
    title = f"Layers of {E} tiny experts in one launch, in ms"
    table = Table(title, "Layers", "Build and first call", "A token", f"Target {READY_SECONDS} s")
    x = torch.randn(1, H)
    for layers in (1, 10, 94):
        times = [time.perf_counter()]
        program = _build(layers)
        for _ in range(1 + options.rounds):
            program(x)
            times.append(time.perf_counter())
        ready, *calls = (b - a for a, b in itertools.pairwise(times))
        cells = milliseconds(ready), milliseconds(median(calls)), verdict(ready < READY_SECONDS)
        table.row(layers, *cells)
