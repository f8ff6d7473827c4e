"""One layer on one rank, against the floor and the peers."""

from __future__ import annotations

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from statistics import mean, median
from typing import Any

import torch

from contenders import CarefulLoop, Megaweave, Stock
from floor import Limits
from sampling import (
    Table,
    beside,
    calls_a_sample,
    median_ratio,
    milliseconds,
    seconds_a_call,
    take,
    verdict,
)
from workload import DTYPES, SHAPES, Call, Layer, calls, check, clear, in_layout, make_layers

FORWARD_TARGETS = {1: 0.85, 16: 0.65, 512: 0.80}
TRAINING_TARGETS = {1: 0.50, 16: 0.50, 512: 0.70}

# Megaweave is held to its promise. The peers round their intermediate values.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
PEER_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}

# A peer leaves the rounds once it has used this. If its checked call takes longer than all of it,
# that call is its only sample.
PEER_SECONDS = 1.5


class Entry:
    """A contender's samples in one row: seconds a call, and the floor of those calls over that."""

    def __init__(self, contender: Any, stream: Iterator[Call]) -> None:
        self.contender = contender
        self.stream = stream
        self.seconds: list[float] = []
        self.shares: list[float] = []
        self.count = 1

    def _calls(self, count: int) -> list[Call]:
        batch = take(self.stream, count)
        if self.contender.name == "ggml":
            batch = [replace(call, layer=replace(call.layer, layout="out_in")) for call in batch]
        assert all(call.layer.weights for call in batch)  # Makes the views before the clock runs.
        return batch

    def _record(self, seconds: float, batch: list[Call], limits: tuple[float, float]) -> None:
        passes = 3 if batch[0].layer.gradients else 1
        floor = mean(max(c.touched_bytes / limits[1], c.flops / limits[0]) for c in batch)
        self.seconds.append(seconds)
        self.shares.append(passes * floor / seconds)

    def check(self, limits: Limits, tolerance: float) -> None:
        (call,) = self._calls(1)
        clear(call)
        start = time.perf_counter()
        results = self.contender(call)
        seconds = time.perf_counter() - start
        check(self.contender.name, call, results, tolerance)
        if seconds > PEER_SECONDS and not isinstance(self.contender, Megaweave):
            self._record(seconds, [call], limits.measure())
        else:
            self.count = calls_a_sample(seconds_a_call(self.contender, self._calls(1)))

    def sample(self, limits: Limits, rates: list[tuple[float, float]]) -> None:
        """The limits are the mean of those just before and just after."""
        batch = self._calls(self.count)
        before = limits.measure()
        seconds = seconds_a_call(self.contender, batch)
        after = limits.measure()
        rates.append(((before[0] + after[0]) / 2, (before[1] + after[1]) / 2))
        self._record(seconds, batch, rates[-1])


def _peer_names(options: Namespace, training: bool) -> list[str]:
    return [name for name in options.peers if not (training and name == "ggml")]


def _contenders(layers: list[Layer], tokens: int, options: Namespace) -> Iterator[Any]:
    shape = layers[0].shape
    yield Megaweave(shape)
    for name in _peer_names(options, bool(layers[0].flat_gradients)):
        if name == "ggml":
            from ggml_peer import Ggml

            yield Ggml(shape, layers[0].flat_weights[0].dtype, tokens)
        else:
            yield Stock(shape) if name == "transformers" else CarefulLoop(shape)


def _row(
    layers: list[Layer],
    tokens: int,
    limits: Limits,
    options: Namespace,
    rates: list[tuple[float, float]],
) -> list[str]:
    dtype = layers[0].flat_weights[0].dtype
    stream = calls(layers, tokens)
    ours, *peers = (Entry(c, stream) for c in _contenders(layers, tokens, options))
    ours.check(limits, TOLERANCES[dtype])
    for peer in peers:
        peer.check(limits, PEER_TOLERANCES[dtype])
    for _ in range(options.rounds):
        ours.sample(limits, rates)
        for peer in peers:
            if sum(peer.seconds) * peer.count < PEER_SECONDS:
                peer.sample(limits, rates)
    efficiency = median(ours.shares)
    target = (TRAINING_TARGETS if layers[0].flat_gradients else FORWARD_TARGETS).get(tokens)
    # A tie will do only where the peer is near the floor itself.
    leads = [
        median_ratio(p.seconds, ours.seconds) - (0.98 if median(p.shares) > 0.9 else 1)
        for p in peers
    ]
    met = (
        f"{target:.0%} {verdict(efficiency >= target and min(leads, default=1) > 0)}"
        if target
        else ""
    )
    # Beating the floor by more than noise shows that something disturbed the limits.
    if efficiency > 1.1:
        met = "disturbed"
    return [
        milliseconds(median(ours.seconds)),
        f"{efficiency:.0%}",
        *(beside(peer.seconds, ours.seconds) for peer in peers),
        met,
    ]


def _table(options: Namespace, training: bool) -> None:
    limits = Limits(options.build)
    rates: list[tuple[float, float]] = []
    peers = _peer_names(options, training)
    title = "Forward + backward" if training else "Forward"
    table = Table(
        f"{title}, in ms",
        "Shape",
        "Weights",
        "Layout",
        "T",
        "Megaweave",
        "Of floor",
        *(p.ljust(14) for p in peers),
        "Target".ljust(10),
    )
    for shape, dtype in itertools.product(options.shape, options.dtype):
        layers = make_layers(SHAPES[shape], DTYPES[dtype], training)
        for layout, tokens in itertools.product(options.layout, options.tokens or FORWARD_TARGETS):
            cells = _row(in_layout(layers, layout), tokens, limits, options, rates)
            table.row(shape, dtype, layout, tokens, *cells)
        del layers
    flops, reads = (sorted(1e-9 * rate for rate in column) for column in zip(*rates, strict=True))
    print(
        f"\nLimits: {median(flops):.0f} GFLOP/s ({flops[0]:.0f} to {flops[-1]:.0f}), "
        f"{median(reads):.1f} GB/s ({reads[0]:.1f} to {reads[-1]:.1f})"
    )


def forward(options: Namespace) -> None:
    with torch.no_grad():
        _table(options, training=False)


def backward(options: Namespace) -> None:
    _table(options, training=True)
