"""The layer in autograd, when it runs eagerly."""

from typing import Any

import torch
from torch import Tensor

from megaweave._errors import Error
from megaweave.experts._layer import Layer
from megaweave.experts._operands import Operands

Buffers = tuple[Tensor | None, ...]
NO_BUFFERS: Buffers = (None,) * 4


class _Final(torch.autograd.Function):
    """Passes a gradient on, and refuses its derivative by any of the tensors after it."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise Error("MegaMoeExperts has no second derivative")


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Layer, bool, Buffers, bool], _anchor: Tensor | None, *tensors: Any
    ) -> Tensor:
        layer, recompute, _, _ = ctx.settings = settings
        y, ticket = layer.forward(tensors, True, recompute)
        ctx.save_for_backward(ticket, *tensors)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer, _, buffers, accumulate = ctx.settings
        try:
            ticket, *operands = ctx.saved_tensors
        except Error:
            # A recomputation under checkpointing failed, and all ranks know.
            raise
        except RuntimeError as error:
            layer.refuse_for(error)
            raise
        _, _, x, _, *others = ctx.needs_input_grad
        gradients = layer.backward(operands, ticket, dy, (x, *others), buffers, accumulate)
        if buffers is not NO_BUFFERS:
            torch.autograd.graph.increment_version([b for b in buffers if b is not None])
        if torch.is_grad_enabled():
            gradients = [g if g is None else _Final.apply(g, dy, *operands) for g in gradients]  # type: ignore[no-untyped-call]
        return None, None, gradients[0], None, *gradients[1:]


def apply(
    layer: Layer, operands: Operands, recompute: bool, buffers: Buffers, accumulate: bool
) -> Tensor:
    # Buffers get their gradients even if no operand requires one.
    anchor = None
    if buffers is not NO_BUFFERS and not requires_grad(operands):
        anchor = torch.empty(0, device="cpu", requires_grad=True)
    y: Tensor = _Experts.apply((layer, recompute, buffers, accumulate), anchor, *operands)  # type: ignore[no-untyped-call]
    return y


def requires_grad(operands: Operands) -> bool:
    return any(getattr(operand, "requires_grad", False) for operand in operands)
