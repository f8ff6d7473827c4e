"""What the profiler adds to a forward pass."""

from __future__ import annotations

from argparse import Namespace
from statistics import median

import torch

from contenders import Megaweave
from layer_tables import TOLERANCES
from sampling import Table, median_ratio, milliseconds, seconds_a_call, take, verdict
from workload import SHAPES, calls, check, make_layers

TARGET = 0.03
TARGET_TOKENS = 16
# The cost is far below the noise of one sample, so there are many short ones.
PAIRS_A_ROUND = 20


def profiling(options: Namespace) -> None:
    from megaweave.diagnostics import profiler

    columns = ("T", "No session", "Profiled", "Added", "Target", "Verdict")
    table = Table("Profiling granite forward, bf16, in ms", *columns)
    layers = make_layers(SHAPES["granite"], torch.bfloat16, training=False)
    ours = Megaweave(SHAPES["granite"])
    for tokens in options.tokens or (1, TARGET_TOKENS):
        stream = calls(layers, tokens)
        with profiler.profile():
            call = next(stream)
            check(ours.name, call, ours(call), TOLERANCES[torch.bfloat16])
        plain, profiled = [], []
        for _ in range(PAIRS_A_ROUND * options.rounds):
            first, *batch = take(stream, 4)
            ours(first)
            plain.append(seconds_a_call(ours, batch))
            with profiler.profile():
                first, *batch = take(stream, 4)
                ours(first)
                profiled.append(seconds_a_call(ours, batch))
        added = median_ratio(profiled, plain) - 1
        judged = (
            (f"{TARGET:.0%}", verdict(added <= TARGET)) if tokens == TARGET_TOKENS else ("", "")
        )
        times = milliseconds(median(plain)), milliseconds(median(profiled))
        table.row(tokens, *times, f"{added:+.1%}", *judged)
