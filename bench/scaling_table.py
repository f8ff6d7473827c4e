"""Forward + backward at ten times the usual tokens and experts, against the growth of the work."""

from __future__ import annotations

import functools
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import torch

import megaweave.experts
from contenders import Megaweave
from sampling import Table, calls_a_sample, median_ratio, milliseconds, verdict
from workload import SHAPES, Layer, calls, check, make_layers

FACTOR = 10
GRANITE = SHAPES["granite"]
MHC_HIDDEN = 4096
# A ratio of times moves by this much from run to run, and each expert has a few descriptors.
SLACK = 1.15

# A round takes a quarter of a minute.
MAX_ROUNDS = 3

# A step, and its work: the flops, and the bytes of the weights that it touches.
Case = tuple[Callable[[], object], tuple[int, int]]


@functools.cache
def _layers(experts: int) -> list[Layer]:
    return make_layers(replace(GRANITE, experts=experts), torch.bfloat16, training=True)


def _experts(tokens: int, experts: int) -> Case:
    layers = _layers(experts)
    contender = Megaweave(layers[0].shape)
    stream = calls(layers, tokens)
    first = next(stream)
    with torch.no_grad():
        y = contender.module(first.x, first.ids, first.routing, first.layer.weights)
    check(contender.name, first, (y,), 1e-2)
    return lambda: contender(next(stream)), (first.flops, first.touched_bytes)


def _trained(module: torch.nn.Module, x: torch.Tensor, output: int) -> Callable[[], object]:
    def step() -> object:
        y = module(x)[output]
        return torch.autograd.grad(y, [x, *module.parameters()], y.detach(), allow_unused=True)

    return step


def _gate(tokens: int, experts: int) -> Case:
    gate = megaweave.MegaGate(GRANITE.hidden, experts, GRANITE.top_k)
    x = torch.randn(tokens, GRANITE.hidden, requires_grad=True)
    return _trained(gate, x, 1), (tokens * experts, experts)


def _mhc(tokens: int, _experts: int) -> Case:
    x = torch.randn(tokens, MHC_HIDDEN, requires_grad=True)
    return _trained(megaweave.MegaMhc(MHC_HIDDEN), x, -1), (tokens, 1)


def _workspace_bytes(step: Callable[[], object]) -> int:
    megaweave.experts.reset()
    step()
    stats = megaweave.MegaMoeExperts(1, 1, 1, 1).workspace_stats()
    return stats["private_bytes"] + stats["saved_bytes"]


def _seconds(step: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count


def _compare(
    table: Table, make: Callable[[int, int], Case], rounds: int, *sizes: tuple[int, int]
) -> None:
    """The first size is the usual one."""
    steps, works = zip(*(make(*size) for size in sizes), strict=True)
    memory = [_workspace_bytes(step) for step in steps]
    counts = [calls_a_sample(_seconds(step, 1)) for step in steps]
    samples = [list(map(_seconds, steps, counts)) for _ in range(min(rounds, MAX_ROUNDS))]
    seconds = list(zip(*samples, strict=True))
    for index, (tokens, experts) in enumerate(sizes):
        flops, weights = (a / b for a, b in zip(works[index], works[0], strict=True))
        slower, larger = median_ratio(seconds[index], seconds[0]), memory[index] / memory[0]
        is_met = slower <= max(flops, weights) * SLACK and larger <= flops * SLACK
        table.row(
            make.__name__.strip("_"),
            tokens,
            experts or "",
            f"{flops:.1f}x",
            f"{weights:.1f}x",
            f"{milliseconds(median(seconds[index]))} ({slower:.2f}x)",
            f"{memory[index] / 2**20:.1f} ({larger:.2f}x)",
            verdict(is_met) if index else "",
        )


def scaling(options: Namespace) -> None:
    table = Table(
        "Forward + backward at ten times the tokens and experts",
        *("Layer", "T", "E", "Flops", "Weights", "ms".ljust(14), "Workspace, MiB", "Target"),
    )
    usual, many = GRANITE.experts, FACTOR * GRANITE.experts
    tokens = (options.tokens or [512])[0]
    sizes = [(count, experts) for experts in (usual, many) for count in (tokens, FACTOR * tokens)]
    _compare(table, _experts, options.rounds, (1, usual), (1, many))
    _compare(table, _experts, options.rounds, *sizes)
    _layers.cache_clear()
    _compare(table, _gate, options.rounds, *sizes)
    _compare(table, _mhc, options.rounds, (tokens, 0), (FACTOR * tokens, 0))
