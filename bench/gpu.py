"""Times MegaMoeExperts on a GPU beside PyTorch's grouped product and transformers' default.

A sample is a batch of calls between two waits for the device, so it includes the host's work where
the device has to wait for that. In training, each contender hands fresh gradients to autograd.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional

import workload
from contenders import Megaweave, Stock
from sampling import Contender, Table, beside, calls_a_sample, median_ratio, take, verdict
from workload import SHAPES, Call, Layer, Shape

TOLERANCE = 1e-2
# The peers round every intermediate to bf16.
PEER_TOLERANCE = 5e-2

# By token count: how many times as fast as the fastest peer Megaweave is to be on an H100.
TARGETS = {1: 2.0, 8192: 1.0}


class Grouped:
    """Two grouped products over the slots sorted by expert. The host never waits for the device."""

    name = "grouped_mm"

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def __call__(self, call: Call) -> tuple[Tensor, ...]:
        gate_up, down = (weight.mT for weight in call.layer.weights)
        ids, order = call.ids.flatten().sort()
        experts = torch.arange(self.shape.experts, device=ids.device)
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        rows = call.x.index_select(0, order // self.shape.top_k)
        gate, up = functional.grouped_mm(rows, gate_up, offs=ends).chunk(2, -1)
        results = functional.grouped_mm(functional.silu(gate) * up, down, offs=ends)
        by_slot = torch.empty_like(results).index_copy_(0, order, results)
        return ((call.routing[:, None] @ by_slot.unflatten(0, call.ids.shape))[:, 0],)


def make_stock(shape: Shape, decodes: bool) -> Stock:
    """Where transformers' default is "grouped_mm" and not "auto", its `generate` leaves that for
    the faster "batched_mm" to decode on a GPU."""
    stock = Stock(shape)
    config = stock.module.config
    if decodes and config._experts_implementation == "grouped_mm":
        config._experts_implementation = "batched_mm"
    return stock


def make_layers(shape: Shape, device: torch.device, least_bytes: int) -> list[Layer]:
    return [
        replace(layer, flat_weights=tuple(weight.to(device) for weight in layer.flat_weights))
        for layer in workload.make_layers(shape, torch.bfloat16, False, least_bytes)
    ]


def calls(layers: list[Layer], tokens: int, training: bool) -> Iterator[Call]:
    for layer in layers:
        for weight in layer.weights:
            weight.requires_grad_(training)
    for call in workload.calls(layers, tokens):
        device = call.layer.weights[0].device
        x, ids, routing, dy = (t.to(device) for t in (call.x, call.ids, call.routing, call.dy))
        yield Call(
            call.layer, x.requires_grad_(training), ids, routing.requires_grad_(training), dy
        )


def run(contender: Contender, call: Call) -> tuple[Tensor, ...]:
    """y, and in training the gradients of x, the routing weights and the weights."""
    (y,) = contender(call)
    if not y.requires_grad:
        return (y,)
    return y, *torch.autograd.grad(y, (call.x, call.routing, *call.layer.weights), call.dy)


def reference(call: Call) -> list[Tensor]:
    """What `run` gives, in float64 and an expert at a time."""
    training = call.x.requires_grad
    x, routing = (
        each.detach().double().requires_grad_(training) for each in (call.x, call.routing)
    )
    y = torch.zeros_like(x)
    gradients = [
        torch.zeros_like(each, dtype=torch.float32) for each in call.layer.weights if training
    ]
    for expert in call.ids.unique().tolist():
        token, slot = (call.ids == expert).nonzero().T
        weights = [w[expert].detach().double().requires_grad_(training) for w in call.layer.weights]
        part = workload.expert(call.layer, x[token], *weights) * routing[token, slot, None]
        y.index_add_(0, token, part.detach())
        if training:
            part.backward(call.dy[token].double())
            for gradient, weight in zip(gradients, weights, strict=True):
                gradient[expert] = weight.grad
    return [y, x.grad, routing.grad, *gradients] if training else [y]


def check(contender: Contender, call: Call, wanted: list[Tensor], tolerance: float) -> None:
    """Each token's and each expert's results by themselves, so that a bad tile cannot hide."""
    names = "output", "input gradient", "routing gradient", "gate_up gradient", "down gradient"
    for name, got, want in zip(names, run(contender, call), wanted, strict=False):
        errors, sizes = (each.flatten(1).norm(dim=1) for each in (got.detach() - want, want))
        errors = errors / torch.maximum(sizes, sizes.mean())
        if not (errors <= tolerance).all():
            raise SystemExit(
                f"wrong result: {contender.name}'s {name} in row {int(errors.argmax())}"
            )


def seconds_a_call(contender: Contender, batch: list[Call]) -> float:
    device = batch[0].x.device
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for call in batch:
        run(contender, call)
    wait(device)
    return (time.perf_counter() - start) / len(batch)


def time_shape(
    table: Table, name: str, layers: list[Layer], token_counts: list[int], rounds: int
) -> None:
    shape = layers[0].shape
    ours = Megaweave(shape)
    for training, tokens in ((each, count) for each in (False, True) for count in token_counts):
        contenders = (ours, Grouped(shape), make_stock(shape, tokens == 1 and not training))
        stream = calls(layers, tokens, training)
        first = next(stream)
        wanted = reference(first)
        for each in contenders:
            check(each, first, wanted, TOLERANCE if each is ours else PEER_TOLERANCE)
        count = calls_a_sample(seconds_a_call(ours, take(stream, 3)))
        samples = [
            [seconds_a_call(each, batch) for each in contenders]
            for batch in (take(stream, count) for _ in range(rounds))
        ]
        ours.module.check()
        own, *peers = zip(*samples, strict=True)
        lead = min(median_ratio(peer, own) for peer in peers)
        table.row(
            *(name, "forward + backward" if training else "forward", tokens),
            f"{1e3 * median(own):.3f}",
            f"{first.flops * (3 if training else 1) / median(own) / 1e12:.1f}",
            *(beside(peer, own) for peer in peers),
            f"{TARGETS[tokens]:.0f}x {verdict(lead >= TARGETS[tokens])}"
            if tokens in TARGETS
            else "",
        )


def new_table(device: torch.device) -> Table:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    columns = ("Shape", "Pass", "T", "Megaweave", "TFLOP/s", "grouped_mm", "transformers", "Target")
    versions = f"torch {torch.__version__} and transformers {version('transformers')}"
    return Table(f"On {name} in bf16, in ms, with {versions}", *columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--shape", nargs="+", choices=("granite", "qwen"))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 512, 8192])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"PyTorch {torch.__version__} finds no GPU")
    if not hasattr(functional, "grouped_mm"):
        raise SystemExit(f"PyTorch {torch.__version__} lacks grouped_mm, which is one of the peers")
    table = new_table(arguments.device)
    for name in arguments.shape or ("granite", "qwen"):
        layers = make_layers(SHAPES[name], arguments.device, workload.ROTATION_BYTES)
        time_shape(table, name, layers, arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()
