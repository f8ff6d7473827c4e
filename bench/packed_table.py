"""Experts on quantised weights, against the two limits, ggml and kt-kernel."""

from __future__ import annotations

import importlib.util
import time
from argparse import Namespace
from dataclasses import dataclass, replace
from statistics import mean, median
from typing import Any

import gguf
import torch
from torch import Tensor

from contenders import Megaweave
from floor import Limits
from megaweave import PackedTensor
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
from workload import ROTATION_BYTES, SHAPES, Call, Layer, Shape, calls, check

# "fp4" is MXFP4 as safetensors has it.
ROWS = {
    "granite": ("q4_k", "q8_0", "q4_0", "q6_k"),
    "qwen": ("q4_k", "q8_0", "int4", "fp8"),
    "gpt-oss": ("mxfp4", "fp4", "q8_0"),
}
SCALES_APART = ("fp4", "int4", "fp8")
IN_KT = (*SCALES_APART, "q4_k", "q8_0", "q4_0", "q6_k")
# Where the float16 scales of a K-quant's block are, and what gives values of about 0.03.
K_QUANTS = {"q4_k": {0: 1e-4, 2: 7.5e-4}, "q6_k": {208: 2e-5}}
# Each library's idle threads spin for a while.
PAUSE_SECONDS = 0.06


def random_matrix(name: str, rows: int, columns: int) -> PackedTensor:
    if name in K_QUANTS:
        size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]][1]
        blocks = torch.randint(256, (rows, columns // 256, size), dtype=torch.uint8)
        for at, scale in K_QUANTS[name].items():
            blocks[..., at : at + 2] = torch.tensor([scale]).half().view(torch.uint8)
        return PackedTensor(name, blocks.flatten(1))
    if name == "fp8":
        codes = (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
        return PackedTensor(name, codes, torch.full((rows // 128, columns // 128), 5e-4))
    if name in SCALES_APART:
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = torch.full((rows, columns // 32), 2**-7)
        dtype = torch.bfloat16 if name == "int4" else torch.float8_e8m0fnu
        return PackedTensor("int4" if name == "int4" else "mxfp4", codes, scales.to(dtype))
    return PackedTensor.quantize(0.03 * torch.randn(rows, columns), name)


def _experts(matrix: PackedTensor, count: int) -> PackedTensor:
    """Each is the matrix with its rows rotated."""
    held = [each for each in (matrix.blocks, matrix.scales) if each is not None]
    shift = (1, 1) if matrix.format != "fp8" else (128, 1)
    stacks = [
        torch.stack([t.view(torch.uint8).roll(e * n, 0) for e in range(count)]).view(t.dtype)
        for t, n in zip(held, shift, strict=False)
    ]
    return PackedTensor(matrix.format, *stacks)


@dataclass(frozen=True, eq=False)
class PackedLayer(Layer):
    def _shaped(self, flat: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return flat


def _layers(shape: Shape, name: str) -> list[Layer]:
    H, I = shape.hidden, shape.intermediate
    matrices = random_matrix(name, 2 * I, H), random_matrix(name, H, I)
    count = -(-ROTATION_BYTES // (shape.experts * sum(each.nbytes for each in matrices)))
    biases = [torch.randn(shape.experts, n) / 30 for n in (2 * I, H) if shape.is_gpt_oss]
    return [
        PackedLayer(
            shape,
            "out_in",
            (*(_experts(m, shape.experts).bfloat16() for m in matrices), *biases),
            (),
        )
        for _ in range(count)
    ]


def _for(contender: Any, call: Call) -> Call:
    """A peer reads the same memory as what it knows."""
    shape, weights = call.layer.shape, call.layer.flat_weights
    if contender.name != "Megaweave":
        shape = replace(shape, interleaved=False)
    if contender.name == "kt-kernel":
        shape, weights = replace(shape, is_gpt_oss=False), weights[:2]
    call = replace(call, layer=replace(call.layer, shape=shape, flat_weights=weights))
    assert call.layer.weights
    return call


def _matmul_rate(square: Tensor) -> float:
    start = time.perf_counter()
    square @ square
    return 2 * len(square) ** 3 / (time.perf_counter() - start)


def _row(
    layers: list[Layer], tokens: int, contenders: list[Any], limits: Limits, rounds: int
) -> Any:
    """Each contender's seconds, and the first two's shares of the limit that matters."""
    stream, counts = calls(layers, tokens), []
    expert_bytes = sum(each.nbytes for each in layers[0].weights[:2]) / layers[0].shape.experts
    for each in contenders:
        call = _for(each, next(stream))
        check(each.name, call, each(call), 3e-2 if each.name == "Megaweave" else 6e-2)
        counts.append(calls_a_sample(seconds_a_call(each, [call])))
    seconds: list[list[float]] = [[] for _ in contenders]
    shares: list[list[float]] = [[] for _ in contenders]
    square = torch.randn(2048, 2048)
    while len(seconds[0]) < rounds and (len(seconds[0]) < 3 or sum(map(sum, seconds)) < 3):
        rate = _matmul_rate(square) if tokens > 16 else limits.measure()[1]
        for each, count, times, share in zip(contenders, counts, seconds, shares, strict=True):
            if times and each.name != "Megaweave" and sum(times) > 1:
                continue
            batch = [_for(each, call) for call in take(stream, count)]
            time.sleep(PAUSE_SECONDS * (each.name == "kt-kernel"))
            times.append(seconds_a_call(each, batch))
            time.sleep(PAUSE_SECONDS * (each.name == "kt-kernel"))
            touched = mean(len(call.ids.unique()) for call in batch) * expert_bytes
            share.append((batch[0].flops if tokens > 16 else touched) / rate / times[-1])
    return seconds, [median(each) for each in shares]


def _kt_peers(layers: list[Layer], name: str) -> list[Any]:
    """Its caller spins beside its workers, so one fewer may be faster. The better counts."""
    if name not in IN_KT or (name not in SCALES_APART and layers[0].shape.intermediate % 256):
        return []
    counts = {torch.get_num_threads(), max(1, torch.get_num_threads() - 1)}
    return [importlib.import_module("kt_peer").Kt(layers, each) for each in counts]


@torch.no_grad()
def packed(options: Namespace) -> None:
    has_kt = "kt" in options.peers and importlib.util.find_spec("kt_kernel")
    limits = Limits(options.build)
    columns = "Shape", "Format", "T", "Megaweave", "Of limit", "With fp32", "ggml", "kt-kernel"
    table = Table("Quantised experts, forward, in ms", *columns, "Targets")
    for shape in options.shape or ROWS:
        for name in options.format or ROWS[shape]:
            layers = _layers(SHAPES[shape], name)
            kt = _kt_peers(layers, name) if has_kt else []
            for tokens in options.tokens or (1, 16, 512):
                ours = [Megaweave(SHAPES[shape], precision=each) for each in (None, "fp32")]
                peers = kt
                if "ggml" in options.peers and name not in SCALES_APART:
                    peers = [
                        importlib.import_module("ggml_peer").Ggml(SHAPES[shape], name, tokens),
                        *kt,
                    ]
                seconds, shares = _row(layers, tokens, ours + peers, limits, options.rounds)
                named = zip((each.name for each in peers), seconds[2:], strict=True)
                theirs = dict(sorted(named, key=lambda item: -median(item[1])))
                least = 0.8 if name in ("q8_0", "fp8") else 0.7
                is_met = {
                    1: shares[0] >= least,
                    512: shares[1] >= 0.8 and (name == "fp8" or shares[0] >= 1.1),
                }
                leads = all(median_ratio(each, seconds[0]) > 1 for each in theirs.values())
                table.row(
                    *(shape, name, tokens, milliseconds(median(seconds[0]))),
                    *(f"{share:.0%}" for share in shares[:2]),
                    *(beside(theirs[n], seconds[0]) if n in theirs else "-" for n in columns[-2:]),
                    verdict(is_met.get(tokens, True) and leads),
                )
