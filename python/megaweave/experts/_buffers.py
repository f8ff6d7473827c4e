"""A call whose backward pass puts the parameters' gradients into the caller's buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaweave import _autograd, _compiled, _plain
from megaweave._compiled import Optionals
from megaweave._operator import Flags, find
from megaweave.experts._layer import NO_BUFFERS, Buffers, Layer
from megaweave.experts._operands import Operands

# An older compiler may take a buffer for a saved value, which nothing is allowed to change.
_COMPILES = torch.__version__ >= "2.16"


def read(given: object) -> Buffers:
    if not isinstance(given, (tuple, list)) or len(given) not in (2, 4):
        raise TypeError("grad_buffers must be a tuple of 2 or 4 tensors or Nones")
    return (*given, None, None)[:4] if any(each is not None for each in given) else NO_BUFFERS


@torch.library.custom_op(
    "megaweave::experts_backward_into",
    mutates_args=("buffers",),
    schema="(Tensor key, Tensor?[] operands, Tensor ticket, Tensor dy, bool[] wanted,"
    " Tensor(a5!)[] buffers, bool[] present, bool accumulate)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _backward_into(
    key: Tensor,
    operands: Optionals,
    ticket: Tensor,
    dy: Tensor,
    wanted: list[bool],
    buffers: list[Tensor],
    present: list[bool],
    accumulate: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A gradient that is not wanted is empty. An operator that writes cannot return a list."""
    layer: Any = find(key)
    places = tuple(_compiled.spread(buffers, present))
    found = layer.backward(layer.settle(operands), (), (), ticket, [dy], wanted, places, accumulate)
    return tuple(dy.new_empty(0) if each is None else each for each in found)  # type: ignore[return-value]


@_backward_into.register_fake
def _(
    key: Tensor, operands: list[Tensor], ticket: Tensor, dy: Tensor, wanted: list[bool], *_: Any
) -> tuple[Tensor, ...]:
    return tuple(
        Layer.fake_gradient(i, each) if wanted[i] else dy.new_empty(0)
        for i, each in enumerate(operands)
    )


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, key: Tensor, _anchor: Tensor, flags: Flags, accumulate: bool, *tensors: Any
    ) -> Tensor:
        operands, ctx.buffers, ctx.accumulate = tensors[:-4], tensors[-4:], accumulate
        y, ticket = _compiled.run(Layer, key, operands, flags, True)
        ctx.save_for_backward(key, ticket, *operands)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        key, ticket, *operands = ctx.saved_tensors
        places = (None, None, None, *ctx.buffers)
        wanted = [ctx.needs_input_grad[4 + i] and each is None for i, each in enumerate(places)]
        buffers = _compiled.gather(ctx.buffers)
        found = _backward_into(key, operands, ticket, dy, wanted, *buffers, ctx.accumulate)
        gradients = [each if wanted[i] else None for i, each in enumerate(found)]
        # Without a gradient for any input, a compiler would drop the pass.
        return None, dy.new_zeros(0), None, None, *gradients, *NO_BUFFERS


def _break_for_own_buffers(context: Any) -> None:
    """Runs in the compiler, which would keep a buffer that its graph makes apart from the one that
    the caller gets."""
    for buffer in context.get_local("buffers").as_proxy():
        if buffer is not None and buffer.node.op not in ("placeholder", "get_attr"):
            context.graph_break("grad_buffers must be made outside the compiled code")


def _break_for_overwriting(context: Any) -> None:
    """Runs in the compiler. A graph's backward pass runs for any of its outputs, with zeros for the
    others, and would wipe the buffers."""
    context.graph_break("grad_buffers with accumulate=False cannot be part of a compiled graph")


def _eagerly(
    layer: Layer, operands: Operands, flags: Flags, buffers: Buffers, accumulate: bool
) -> Tensor:
    try:
        layer.check_buffers(operands, buffers)
    except (TypeError, ValueError) as error:
        layer.refuse_for(error)
        raise
    backward = functools.partial(layer.backward, buffers=buffers, accumulate=accumulate)
    y: Tensor = _autograd.call_with(layer, operands, flags, backward)[0]
    return y


def call(
    layer: Layer, operands: Operands, flags: Flags, buffers: Buffers, accumulate: bool
) -> Tensor:
    operands = _autograd.local_operands(layer, operands)
    buffers = tuple(_autograd.local_operands(layer, buffers))
    if torch.compiler.is_compiling():
        if not _COMPILES:
            eagerly: Callable[..., Tensor] = torch.compiler.disable(_eagerly)
            return eagerly(layer, operands, flags, buffers, accumulate)
        torch._dynamo.comptime.comptime(_break_for_own_buffers)
        if not accumulate:
            torch._dynamo.comptime.comptime(_break_for_overwriting)
        key = layer.key
    elif _plain.are_traced((*operands, *buffers)):
        key = layer.new_key()
    else:
        return _eagerly(layer, operands, flags, buffers, accumulate)
    y: Tensor = _Traced.apply(key, layer.anchor, flags, accumulate, *operands, *buffers)
    return y
