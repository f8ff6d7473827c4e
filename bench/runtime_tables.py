"""What the runtime itself costs, and what it gains by having no barriers."""

from __future__ import annotations

import os
import subprocess
from argparse import Namespace

from sampling import Table, verdict

# What bench/launch.c calls each row, what it is, and its target in microseconds.
EMPTY = {
    "pool": ("a launch of a task a worker, on the library's pool", 5.0),
    "openmp": ("the same on an OpenMP team, which all must join", 5.0),
    "tile": ("a task among 4096 of one stage", 0.3),
    "chain": ("a task that waits for another, in 256 chains of 16", 0.3),
}


def _output(*command: object, **environment: str) -> str:
    return subprocess.check_output(list(map(str, command)), env=os.environ | environment, text=True)


def launch(options: Namespace) -> None:
    table = Table("Empty work on warm workers", f"{'Cost of':50}", "µs", "Target", "Verdict")
    for line in _output(options.build / "bin/bench_launch").splitlines():
        name, cost = line.split()
        what, target = EMPTY[name]
        table.row(what, f"{float(cost):.2f}", target, verdict(float(cost) <= target))


def overlap(options: Namespace) -> None:
    table = Table(
        "Granite forward on two ranks with skewed routing, bf16, in ms",
        "Transport",
        "T a rank",
        "Megakernel",
        "With barriers",
    )
    programs = options.build / "bin"
    for name, transport in (("shared", "local"), ("TCP", "ucx")):
        for tokens in options.tokens or (16, 256):
            command = (programs / "mwrun", "-n", 2, programs / "bench_overlap", tokens)
            output = _output(*command, MEGAWEAVE_TRANSPORT=transport, UCX_TLS="tcp")
            free, staged, ratio = map(float, output.split())
            table.row(name, tokens, f"{free:.2f}", f"{staged:.2f} ({ratio:.2f}x)")
