"""Megaweave and its PyTorch peers, behind one interface.

A contender is called with a `Call`. It returns (y,), or, if the layer has gradient buffers, adds
into those and returns (y, dx, the gradient of the routing weights).
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import silu

from workload import GPT_OSS_ALPHA, GPT_OSS_LIMIT, Call, Layer, Shape


class Megaweave:
    name = "Megaweave"

    def __init__(self, shape: Shape, group: Any = None, precision: str | None = None) -> None:
        from megaweave import MegaMoeExperts

        self.module = MegaMoeExperts(
            *(shape.hidden, shape.intermediate, shape.experts, shape.top_k, group),
            activation="gpt_oss" if shape.is_gpt_oss else "swiglu",
            interleaved=shape.interleaved,
            precision=precision,
        )

    def __call__(self, call: Call) -> tuple[Tensor, ...]:
        layer = call.layer
        weights, biases = layer.weights[:2], layer.weights[2:] or None
        if not layer.gradients:
            return (self.module(call.x, call.ids, call.routing, weights, biases),)
        y = self.module(
            call.x, call.ids, call.routing, weights, biases, grad_buffers=layer.gradients
        )
        y.backward(call.dy)
        return y, call.x.grad, call.routing.grad


class Stock:
    """A transformers experts module, with the implementation that a model gets by default."""

    name = "transformers"

    def __init__(self, shape: Shape) -> None:
        from transformers import AutoConfig, AutoModel

        family, inner, experts = (
            ("gpt_oss", "intermediate_size", "num_local_experts")
            if shape.is_gpt_oss
            else ("qwen3_moe", "moe_intermediate_size", "num_experts")
        )
        self.config = AutoConfig.for_model(
            family,
            hidden_size=shape.hidden,
            num_experts_per_tok=shape.top_k,
            num_hidden_layers=1,
            **{inner: shape.intermediate, experts: shape.experts},
        )
        with torch.device("meta"):
            self.module = AutoModel.from_config(self.config).layers[0].mlp.experts
        self.names = ["gate_up_proj", "down_proj"]
        if shape.is_gpt_oss:
            self.names += ["gate_up_proj_bias", "down_proj_bias"]
        for name in self.names:
            delattr(self.module, name)

    def __call__(self, call: Call) -> tuple[Tensor, ...]:
        layer = call.layer
        for name, weight in zip(self.names, layer.weights, strict=True):
            setattr(self.module, name, weight)
        self.module.is_transposed = layer.layout == "in_out"
        y = self.module(call.x, call.ids, call.routing)
        if not layer.gradients:
            return (y,)
        for weight, gradient in zip(layer.weights, layer.gradients, strict=True):
            weight.grad = gradient
        y.backward(call.dy)
        return y, call.x.grad, call.routing.grad


class CarefulLoop:
    """What a careful author gets from PyTorch alone: tokens sorted by expert, weights widened into
    a reused fp32 buffer, `mm`, and a written-out backward pass into reused buffers."""

    name = "careful loop"

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.buffers: dict[str, Tensor] = {}

    def _buffer(self, name: str, rows: int, columns: int) -> Tensor:
        if name not in self.buffers or len(self.buffers[name]) < rows * columns:
            self.buffers[name] = torch.empty(rows * columns)
        return self.buffers[name][: rows * columns].view(rows, columns)

    def _product(self, x: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
        if matrix.dtype == torch.float32:
            return torch.mm(x, matrix, out=out)
        if matrix.is_contiguous():
            return torch.mm(x, self._buffer("weights", *matrix.shape).copy_(matrix), out=out)
        if len(x) <= 2:  # The one case in which PyTorch's own bf16 product is the faster.
            return out.copy_(x.to(matrix.dtype) @ matrix)
        return torch.mm(x, self._buffer("weights", *matrix.T.shape).copy_(matrix.T).T, out=out)

    def _add_gradient(self, layer: Layer, which: int, expert: int, x: Tensor, dy: Tensor) -> None:
        gradient = layer.gradients[which][expert]
        left, right = (dy.T, x) if layer.layout == "out_in" else (x.T, dy)
        if gradient.dtype == torch.float32:
            gradient.addmm_(left, right)
        else:
            gradient.add_(torch.mm(left, right, out=self._buffer("weights", *gradient.shape)))

    def _activate(self, pre: Tensor) -> Tensor:
        gate, up = self.shape.halves(pre)
        if not self.shape.is_gpt_oss:
            return silu(gate).mul_(up)
        gated = silu(gate.clamp(max=GPT_OSS_LIMIT).mul_(GPT_OSS_ALPHA), inplace=True)
        return gated.mul_(up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT).add_(1)).div_(GPT_OSS_ALPHA)

    def _activate_backward(self, pre: Tensor, d: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Replaces `pre` by its gradient. Returns the activation, and the gradient of `weights`."""
        gate, up = self.shape.halves(pre)
        argument, factor = gate, up
        if self.shape.is_gpt_oss:
            clamped = gate > GPT_OSS_LIMIT, up.abs() > GPT_OSS_LIMIT
            argument = gate.clamp(max=GPT_OSS_LIMIT).mul_(GPT_OSS_ALPHA)
            factor = up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT).add_(1)
        gated = silu(argument)
        if self.shape.is_gpt_oss:
            gated.div_(GPT_OSS_ALPHA)
        inner = gated * factor
        d_weights = torch.linalg.vecdot(d, inner)
        d.mul_(weights)
        torch.ops.aten.silu_backward.grad_input(d * factor, argument, grad_input=gate)
        torch.mul(d, gated, out=up)
        if self.shape.is_gpt_oss:
            gate.masked_fill_(clamped[0], 0)
            up.masked_fill_(clamped[1], 0)
        return inner, d_weights

    @torch.no_grad()
    def __call__(self, call: Call) -> tuple[Tensor, ...]:
        """Slots with a negative id are left out."""
        layer, H, I = call.layer, self.shape.hidden, self.shape.intermediate
        sorted_ids, order = call.ids.flatten().sort(stable=True)
        experts, counts = (t.tolist() for t in sorted_ids.unique_consecutive(return_counts=True))
        pre = self._buffer("pre", len(order), 2 * I)
        routing = call.routing.flatten()[order, None].float()
        parts = (t.split(counts) for t in (order, order // self.shape.top_k, routing, pre))
        groups = [group for group in zip(experts, *parts, strict=True) if group[0] >= 0]
        biases = layer.weights[2:]
        x = call.x.float()
        y = torch.zeros_like(x)
        for expert, _, tokens, weights, values in groups:
            gate_up, down = (layer.in_out(w[expert]) for w in layer.weights[:2])
            rows = torch.index_select(x, 0, tokens, out=self._buffer("rows", len(tokens), H))
            self._product(rows, gate_up, values)
            if biases:
                values.add_(biases[0][expert].float())
            self._product(self._activate(values).mul_(weights), down, rows)
            if biases:
                rows.addcmul_(weights, biases[1][expert].float())
            y.index_add_(0, tokens, rows)
        if not layer.gradients:
            return (y.to(call.x.dtype),)
        dy = call.dy.float()
        dx = torch.zeros_like(x)
        d_routing = torch.zeros(len(order))
        for expert, slots, tokens, weights, values in groups:
            gate_up, down = (layer.in_out(w[expert]) for w in layer.weights[:2])
            rows = torch.index_select(dy, 0, tokens, out=self._buffer("rows", len(tokens), H))
            d = self._product(rows, down.T, self._buffer("d", len(tokens), I))
            inner, d_weights = self._activate_backward(values, d, weights)
            if biases:
                d_weights.addmv_(rows, biases[1][expert].float())
                layer.gradients[2][expert].add_(values.sum(0))
                layer.gradients[3][expert].add_(weights[:, 0] @ rows)
            d_routing[slots] = d_weights
            self._add_gradient(layer, 1, expert, inner.mul_(weights), rows)
            self._add_gradient(layer, 0, expert, torch.index_select(x, 0, tokens, out=rows), values)
            dx.index_add_(0, tokens, self._product(values, gate_up.T, rows))
        return tuple(t.to(call.x.dtype) for t in (y, dx, d_routing.view_as(call.ids)))


class GlooLoop:
    """The careful loop's forward pass over ranks, with gloo's all-to-all. A token goes to a rank
    once, with its routing, and the sum over that rank's experts comes back."""

    name = "careful loop, gloo"

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.loop = CarefulLoop(shape)

    def __call__(self, call: Call) -> tuple[Tensor, ...]:
        size, K = dist.get_world_size(), self.shape.top_k
        each = self.shape.experts // size
        owners = torch.arange(size)[:, None, None]
        is_theirs = call.ids // each == owners
        ranks, tokens = is_theirs.any(-1).nonzero().T
        ids = torch.where(is_theirs, call.ids % each, -1)[ranks, tokens]
        sent = torch.bincount(ranks, minlength=size)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        there, back = (received.tolist(), sent.tolist()), (sent.tolist(), received.tolist())
        # Every dtype holds the local ids exactly, so one message carries all three.
        rows = torch.cat([call.x[tokens], call.routing[tokens], ids.to(call.x.dtype)], 1)
        arrived = rows.new_empty(sum(there[0]), rows.shape[1])
        dist.all_to_all_single(arrived, rows, *there)
        x, routing, ids = arrived.split([self.shape.hidden, K, K], 1)
        (sums,) = self.loop(Call(call.layer, x, ids.long(), routing, x))
        returned = sums.new_empty(len(tokens), self.shape.hidden)
        dist.all_to_all_single(returned, sums.contiguous(), *back)
        return (torch.zeros_like(call.x).index_add_(0, tokens, returned),)
