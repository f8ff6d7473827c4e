"""The layer as two custom operators, which torch.compile can keep in its graphs."""

from typing import Any

import torch
from torch import Tensor

from megaweave import _saved
from megaweave.experts import _layer


def _no_ticket(like: Tensor) -> Tensor:
    return like.new_zeros(_saved.TICKET_LENGTH, dtype=torch.int64)


@torch.library.custom_op("megaweave::experts", mutates_args=())
def experts(
    key: Tensor,
    x: Tensor,
    ids: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    saves: bool,
    recompute: bool,
) -> tuple[Tensor, Tensor]:
    operands = (x, ids, routing, gate_up, down, gate_up_bias, down_bias)
    y, ticket = _layer.find(key).forward(operands, saves, recompute)
    return y, _no_ticket(x) if ticket is None else ticket


@experts.register_fake
def _(key: Tensor, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), _no_ticket(x)


@torch.library.custom_op("megaweave::experts_backward", mutates_args=())
def _experts_backward(
    key: Tensor, ticket: Tensor, dy: Tensor, operands: list[Tensor | None], wanted: list[bool]
) -> list[Tensor]:
    """Returns the wanted gradients only."""
    gradients = _layer.find(key).backward(tuple(operands), ticket, dy, wanted)  # type: ignore[arg-type]
    return [gradient for gradient in gradients if gradient is not None]


@_experts_backward.register_fake
def _(
    key: Tensor, ticket: Tensor, dy: Tensor, operands: list[Tensor], wanted: list[bool]
) -> list[Tensor]:
    x, _, routing, *parameters = operands
    gradients = [x.new_empty(x.shape)] if wanted[0] else []
    if wanted[1]:
        gradients.append(routing.new_empty(routing.shape, dtype=_layer.routing_dtype(routing)))
    for parameter, is_wanted in zip(parameters, wanted[2:], strict=True):
        if is_wanted:
            strides = _layer.gradient_strides(parameter)
            gradients.append(parameter.new_empty_strided(parameter.shape, strides))
    return gradients


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:8])


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    ticket, key, *operands = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[1], *ctx.needs_input_grad[3:8]]
    found = iter(_experts_backward(key, ticket, dy, operands, wanted))
    x, *others = (next(found) if is_wanted else None for is_wanted in wanted)
    return None, x, None, *others, None, None


experts.register_autograd(_differentiate, setup_context=_keep)
