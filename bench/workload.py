"""The layers that are timed: their shapes, weights and routing, and the check of a result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp16": torch.float16}
LAYOUTS = ("out_in", "in_out")

# A token takes the experts with the highest logits. Each logit is a standard normal number, plus
# the expert's popularity, which is normal with this deviation. `--table skew` fits it.
ROUTINGS = {"even": 0.0, "skewed": 0.65}

# What most tables run by default.
USUAL_SHAPES = ("granite", "qwen")
USUAL_DTYPES = ("bf16", "fp32")

GPT_OSS_ALPHA = 1.702
GPT_OSS_LIMIT = 7.0

# Calls rotate through at least so many bytes of weights, which no last-level cache holds.
ROTATION_BYTES = 768 << 20


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    is_gpt_oss: bool = False  # It has biases, and that model's activation.
    interleaved: bool = False

    @property
    def expert_elements(self) -> int:
        return 3 * self.hidden * self.intermediate

    def halves(self, pre: Tensor) -> tuple[Tensor, ...]:
        """The gate and up values among the first product's outputs."""
        return (pre[..., ::2], pre[..., 1::2]) if self.interleaved else pre.chunk(2, -1)


SHAPES = {
    "granite": Shape(1024, 512, 32, 8),
    "qwen": Shape(2048, 768, 128, 8),
    "gpt-oss": Shape(2880, 2880, 32, 4, is_gpt_oss=True, interleaved=True),
}


@dataclass(frozen=True, eq=False)
class Layer:
    """Two weights and perhaps two biases, and buffers for their gradients, as flat rows of one
    expert each."""

    shape: Shape
    layout: str
    flat_weights: tuple[Tensor, ...]
    flat_gradients: tuple[Tensor, ...]

    def _shaped(self, flat: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        H, I = self.shape.hidden, self.shape.intermediate
        sizes = [(2 * I, H), (H, I)] if self.layout == "out_in" else [(H, 2 * I), (I, H)]
        return *(t.view(-1, *size) for t, size in zip(flat, sizes, strict=False)), *flat[2:]

    @functools.cached_property
    def weights(self) -> tuple[Tensor, ...]:
        return tuple(
            w.requires_grad_(bool(self.gradients)) for w in self._shaped(self.flat_weights)
        )

    @functools.cached_property
    def gradients(self) -> tuple[Tensor, ...]:
        return self._shaped(self.flat_gradients)

    def in_out(self, matrix: Tensor) -> Tensor:
        """One expert's matrix, seen so that inputs multiply it from the left."""
        return matrix.T if self.layout == "out_in" else matrix


def _fill(rows: int, columns: int, dtype: torch.dtype, seed: int) -> Tensor:
    """Random weights. One block of a prime length is repeated, since drawing gigabytes is slow."""
    block = (0.03 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(seed))).to(dtype)
    flat = torch.empty(rows * columns, dtype=dtype)
    for piece in flat.split(len(block)):
        piece.copy_(block[: len(piece)])
    return flat.view(rows, columns)


def make_layers(
    shape: Shape, dtype: torch.dtype, training: bool, least_bytes: int = ROTATION_BYTES
) -> list[Layer]:
    third = shape.expert_elements // 3
    layer_bytes = shape.experts * shape.expert_elements * dtype.itemsize * (1 + training)
    layers = []
    for index in range(max(1, -(-least_bytes // layer_bytes))):
        weights = tuple(_fill(shape.experts, n * third, dtype, 2 * index + n) for n in (2, 1))
        if shape.is_gpt_oss:
            outputs = (2 * shape.intermediate, shape.hidden)
            weights += tuple(_fill(shape.experts, n, dtype, n) for n in outputs)
        gradients = tuple(torch.zeros_like(w) for w in weights if training)
        layers.append(Layer(shape, "out_in", weights, gradients))
    return layers


def in_layout(layers: list[Layer], layout: str) -> list[Layer]:
    """The same memory, read in another layout. It is random either way."""
    return [replace(layer, layout=layout) for layer in layers]


@dataclass(frozen=True)
class Call:
    layer: Layer
    x: Tensor
    ids: Tensor
    routing: Tensor
    dy: Tensor

    @property
    def flops(self) -> int:
        return 2 * self.ids.numel() * self.layer.shape.expert_elements

    @property
    def touched_bytes(self) -> int:
        return len(self.ids.unique()) * self.layer.shape.expert_elements * self.x.element_size()


def draw_logits(shape: Shape, tokens: int, skew: float, generator: torch.Generator) -> Tensor:
    popularity = skew * torch.randn(shape.experts, generator=generator)
    return torch.randn(tokens, shape.experts, generator=generator) + popularity


def calls(layers: list[Layer], tokens: int, seed: int = 0, skew: float = 0) -> Iterator[Call]:
    """Endless calls, each with new routing and on the next layer."""
    shape, dtype = layers[0].shape, layers[0].flat_weights[0].dtype
    training = bool(layers[0].flat_gradients)
    generator = torch.Generator().manual_seed(seed)
    x, dy = torch.randn(2, tokens, shape.hidden, generator=generator).to(dtype)
    for layer in itertools.cycle(layers):
        logits, ids = draw_logits(shape, tokens, skew, generator).topk(shape.top_k)
        routing = logits.softmax(-1).to(dtype).requires_grad_(training)
        yield Call(layer, x.detach().requires_grad_(training), ids, routing, dy)


def expert(layer: Layer, x: Tensor, gate_up: Tensor, down: Tensor, *biases: Tensor) -> Tensor:
    pre = x @ layer.in_out(gate_up)
    if not layer.shape.is_gpt_oss:
        gate, up = layer.shape.halves(pre)
        return (torch.nn.functional.silu(gate) * up) @ layer.in_out(down)
    gate, up = layer.shape.halves(pre + biases[0])
    gate, up = gate.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return (gate * (GPT_OSS_ALPHA * gate).sigmoid() * (up + 1)) @ layer.in_out(down) + biases[1]


def _compare(what: str, got: Tensor, want: Tensor, tolerance: float) -> None:
    error = float((got.detach().double() - want.detach()).norm() / want.detach().norm())
    if not error <= tolerance:
        raise SystemExit(f"wrong result: {what} has a relative error of {error:.1e}")


def check(name: str, call: Call, results: tuple[Tensor, ...], tolerance: float) -> None:
    """Compares the last token's results with float64: y, and in training the gradients of x and
    the routing weights. One expert's weight gradients are compared too; `clear` comes first."""
    layer = call.layer
    x = call.x[-1].detach().double().requires_grad_()
    routing = call.routing[-1].detach().double().requires_grad_()
    with torch.enable_grad():
        outputs = [
            expert(layer, x, *(w[e].detach().double() for w in layer.weights)) for e in call.ids[-1]
        ]
        y = routing @ torch.stack(outputs)
        _compare(f"{name}'s output", results[0][-1], y, tolerance)
        if len(results) == 1:
            return
        wanted = torch.autograd.grad(y, (x, routing), call.dy[-1].double())
        for got, want in zip(results[1:], wanted, strict=True):
            _compare(f"{name}'s input gradient", got[-1], want, tolerance)
        e = int(call.ids[0, 0])
        token, slot = (call.ids == e).nonzero().T
        weights = [w[e].detach().double().requires_grad_() for w in layer.weights]
        y = expert(layer, call.x[token].detach().double(), *weights)
        dy = call.dy[token].double() * call.routing[token, slot, None].detach()
        for got, want in zip(layer.gradients, torch.autograd.grad(y, weights, dy), strict=True):
            _compare(f"{name}'s weight gradient", got[e], want, tolerance)


def clear(call: Call) -> None:
    """Zeroes the weight gradients that `check` looks at."""
    for gradient in call.layer.gradients:
        gradient[call.ids[0, 0]] = 0
