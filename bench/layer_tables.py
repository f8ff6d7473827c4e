"""One layer on one rank, against the floor and the peers."""

from __future__ import annotations

import itertools
import math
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
from workload import (
    DTYPES,
    ROUTINGS,
    SHAPES,
    Call,
    Layer,
    calls,
    check,
    clear,
    in_layout,
    make_layers,
)

FORWARD_TARGET = 0.9
TRAINING_TARGET = 0.8

# The token counts that run unless --tokens names others.
ALL = (1, 4, 16, 64, 512)
FEW = (1, 16, 512)
FORWARD_ROWS = {
    ("granite", "bf16", "out_in", "even"): (*ALL, 4096),
    ("granite", "bf16", "out_in", "skewed"): (16, 64, 512),
    ("granite", "bf16", "in_out", "even"): (*ALL, 4096),
    ("granite", "fp32", "out_in", "even"): (*ALL, 4096),
    ("granite", "fp32", "in_out", "even"): ALL,
    ("granite", "fp16", "out_in", "even"): FEW,
    ("qwen", "bf16", "out_in", "even"): (*ALL, 4096),
    ("qwen", "bf16", "out_in", "skewed"): (16, 64, 512),
    ("qwen", "bf16", "in_out", "even"): FEW,
    ("qwen", "fp32", "out_in", "even"): ALL,
    ("qwen", "fp32", "in_out", "even"): FEW,
    ("gpt-oss", "bf16", "in_out", "even"): ALL,
}
TRAINING_ROWS = {
    ("granite", "bf16", "out_in", "even"): (*ALL, 4096),
    ("granite", "bf16", "out_in", "skewed"): (64, 512),
    ("granite", "bf16", "in_out", "even"): FEW,
    ("granite", "fp32", "out_in", "even"): (*ALL, 4096),
    ("granite", "fp32", "in_out", "even"): FEW,
    ("granite", "fp16", "out_in", "even"): FEW,
    ("qwen", "bf16", "out_in", "even"): ALL,
    ("qwen", "bf16", "in_out", "even"): FEW,
    ("qwen", "fp32", "out_in", "even"): FEW,
    ("qwen", "fp32", "in_out", "even"): FEW,
    ("gpt-oss", "bf16", "in_out", "even"): FEW,
}

# Megaweave is held to its promise. The peers round their intermediate values.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
PEER_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2, torch.float16: 1e-2}

# A peer leaves the rounds once it has used this, after one sample at least.
PEER_SECONDS = 0.8
# So does Megaweave, after three.
OWN_SECONDS = 2.5


class Entry:
    """A contender's samples in one row: seconds a call, and the floor of those calls over that."""

    def __init__(self, contender: Any, stream: Iterator[Call]) -> None:
        self.contender = contender
        self.stream = stream
        self.seconds: list[float] = []
        self.shares: list[float] = []
        self.count = 1
        self.batch: list[Call] = []

    def _take(self, count: int) -> list[Call]:
        batch = take(self.stream, count)
        if self.contender.name == "ggml":
            shape = replace(batch[0].layer.shape, interleaved=False)
            batch = [
                replace(c, layer=replace(c.layer, shape=shape, layout="out_in")) for c in batch
            ]
        assert all(call.layer.weights for call in batch)  # Makes the views before the clock runs.
        return batch

    def check(self, tolerance: float) -> None:
        """This call also touches the memory that later ones reuse, so it is no sample."""
        (call,) = self._take(1)
        clear(call)
        start = time.perf_counter()
        results = self.contender(call)
        seconds = time.perf_counter() - start
        check(self.contender.name, call, results, tolerance)
        if seconds < PEER_SECONDS / 2:
            self.count = calls_a_sample(seconds_a_call(self.contender, self._take(1)))

    def prepare(self) -> None:
        self.batch = self._take(self.count)

    def sample(self) -> None:
        self.seconds.append(seconds_a_call(self.contender, self.batch))

    def floor(self, rates: tuple[float, float]) -> float:
        """Of a call of the last sample."""
        passes = 3 if self.batch[0].layer.gradients else 1
        return passes * mean(
            max(c.touched_bytes / rates[1], c.flops / rates[0]) for c in self.batch
        )

    def judge(self, rates: tuple[float, float]) -> None:
        self.shares.append(self.floor(rates) / self.seconds[-1])

    def pure_seconds(self, limits: Limits) -> float:
        """Training reads the weights twice, and reads and writes their gradients."""
        work = self.batch[0].flops, mean(call.touched_bytes for call in self.batch)
        reading = limits.pure_seconds(*work, writes=False)
        if not self.batch[0].layer.gradients:
            return reading
        return 2 * reading + limits.pure_seconds(*work, writes=True)

    @property
    def spent(self) -> float:
        return sum(self.seconds) * self.count


def _make_peer(name: str, layer: Layer, tokens: int) -> Any:
    if name != "ggml":
        return Stock(layer.shape) if name == "transformers" else CarefulLoop(layer.shape)
    from ggml_peer import Ggml

    return Ggml(layer.shape, layer.flat_weights[0].dtype, tokens)


class Rows:
    """Measures one table."""

    def __init__(self, options: Namespace, training: bool) -> None:
        self.options = options
        self.target = TRAINING_TARGET if training else FORWARD_TARGET
        absent = ("kt", "ggml") if training else ("kt",)
        self.peers = [name for name in options.peers if name not in absent]
        self.limits = Limits(options.build)
        self.rates: list[tuple[float, float]] = []

    def _rounds(self, ours: Entry, peers: list[Entry]) -> list[float]:
        """Returns the pure loop's shares of the floor."""
        pure: list[float] = []
        while len(pure) < self.options.rounds and (len(pure) < 3 or ours.spent < OWN_SECONDS):
            ours.prepare()
            before = self.limits.measure()
            ours.sample()
            after = self.limits.measure()
            rates = (before[0] + after[0]) / 2, (before[1] + after[1]) / 2
            self.rates.append(rates)
            ours.judge(rates)
            pure.append(ours.floor(rates) / ours.pure_seconds(self.limits))
            for peer in peers:
                if peer.spent < PEER_SECONDS:
                    peer.prepare()
                    peer.sample()
                    peer.judge(rates)
        return pure

    def _verdict(self, ours: Entry, peers: list[Entry]) -> str:
        efficiency = median(ours.shares)
        # Beating the floor by more than noise shows that something disturbed the limits.
        if efficiency > 1.1:
            return "disturbed"
        # A tie will do only where the peer is near the floor itself.
        leads = all(
            median_ratio(p.seconds, ours.seconds) > (0.98 if median(p.shares) > 0.9 else 1)
            for p in peers
        )
        return verdict(round(efficiency, 2) >= self.target and leads)

    def series(self, layers: list[Layer], counts: list[int], skew: float) -> Iterator[list[str]]:
        """The cells of each token count's row. transformers can take minutes, so it is left out
        where its ratio in the row before says that a call would outlast --deadline."""
        dtype = layers[0].flat_weights[0].dtype
        stock_ratio = 0.0
        for tokens in counts:
            stream = calls(layers, tokens, skew=skew)
            ours = Entry(Megaweave(layers[0].shape), stream)
            ours.check(TOLERANCES[dtype])
            ours.prepare()
            expected = stock_ratio * ours.floor(self.limits.measure())
            peers = {
                name: Entry(_make_peer(name, layers[0], tokens), stream)
                for name in self.peers
                if name != "transformers" or not expected > self.options.deadline
            }
            for peer in peers.values():
                peer.check(PEER_TOLERANCES[dtype])
            pure = median(self._rounds(ours, list(peers.values())))
            if "transformers" in peers:
                stock_ratio = 1 / median(peers["transformers"].shares)
            yield [
                str(tokens),
                milliseconds(median(ours.seconds)),
                f"{median(ours.shares):.0%}",
                "-" if math.isnan(pure) else f"{pure:.0%}",
                *(
                    beside(peers[p].seconds, ours.seconds) if p in peers else "-"
                    for p in self.peers
                ),
                self._verdict(ours, list(peers.values())),
            ]


def _chosen(options: Namespace, training: bool) -> dict[tuple[str, ...], list[int]]:
    """An option that is given filters the usual rows. With a shape, a dtype, a layout and tokens,
    any row can be had."""
    usual: dict[Any, tuple[int, ...]] = TRAINING_ROWS if training else FORWARD_ROWS
    axes = options.shape, options.dtype, options.layout, options.routing
    if all(axes[:3]) and options.tokens:
        usual = dict.fromkeys(itertools.product(*axes[:3], options.routing or ["even"]), ())
    return {
        key: sorted(options.tokens or counts)
        for key, counts in usual.items()
        if all(not axis or value in axis for value, axis in zip(key, axes, strict=True))
    }


def _table(options: Namespace, training: bool) -> None:
    chosen = _chosen(options, training)
    if not chosen:
        raise SystemExit("no usual row is like that; give --shape, --dtype, --layout and --tokens")
    rows = Rows(options, training)
    table = Table(
        f"{'Forward + backward' if training else 'Forward'}, in ms",
        *("Shape", "Weights", "Layout", "Routing", "T", "Megaweave", "Of floor", "Pure loop"),
        *(name.ljust(14) for name in rows.peers),
        f"Target {rows.target:.0%}",
    )
    for (shape, dtype), keys in itertools.groupby(chosen, lambda key: key[:2]):
        layers = make_layers(SHAPES[shape], DTYPES[dtype], training)
        for key in keys:
            for cells in rows.series(in_layout(layers, key[2]), chosen[key], ROUTINGS[key[3]]):
                table.row(*key, *cells)
        del layers
    flops, reads = (sorted(1e-9 * r for r in column) for column in zip(*rows.rates, strict=True))
    print(
        f"\nLimits: {median(flops):.0f} GFLOP/s ({flops[0]:.0f} to {flops[-1]:.0f}), "
        f"{median(reads):.1f} GB/s ({reads[0]:.1f} to {reads[-1]:.1f})"
    )


def forward(options: Namespace) -> None:
    with torch.no_grad():
        _table(options, training=False)


def backward(options: Namespace) -> None:
    _table(options, training=True)
