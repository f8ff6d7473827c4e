"""Running an operator: plainly, in autograd, or under a tracer such as torch.compile."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from megaweave import _compiled, _plain
from megaweave._errors import Error
from megaweave._launch import seen_by_torch
from megaweave._operator import Flags, Operator, Tensors
from megaweave.sharding._tensor import to_local


class _Final(torch.autograd.Function):
    """Passes a gradient on, and refuses its derivative by any of the tensors after it."""

    @staticmethod
    def forward(ctx: Any, title: str, gradient: Tensor, *_sources: Tensor | None) -> Tensor:
        ctx.title = title
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise Error(f"{ctx.title} has no second derivative")


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Operator, Flags, Any], _anchor: Tensor | None, *operands: Any
    ) -> tuple[Tensor, ...]:
        operator, flags, _ = ctx.settings = settings
        with seen_by_torch(operator.title):
            outputs, ticket = operator.forward(operands, flags, True)
        ctx.set_materialize_grads(False)
        saved = (ticket, *[outputs[i] for i in operator.kept], *operator.saved_operands(operands))
        ctx.forms = _plain.forms(saved)
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        operator, flags, backward = ctx.settings
        try:
            names = ("the ticket", *["an output"] * len(operator.kept), *operator.names)
            saved = _plain.restore(names, ctx.saved_tensors, ctx.forms)
        except Error:
            # A recomputation under checkpointing failed, and all ranks know.
            raise
        except RuntimeError as error:
            operator.refuse_for(error)
            raise
        first = 1 + len(operator.kept)
        operands, kept, gradients = saved[first:], saved[1:first], given
        if not _plain.are_plain((*saved, *given)):
            if _plain.are_traced(given):
                raise Error(f"to trace the backward pass of {operator.title}, trace its call too")
            operands, kept = operator.settle(operands), operator.settle(kept, "a saved output")
            gradients = operator.settle(given, "an output's gradient")
        with seen_by_torch(f"{operator.title} backward"):
            found = backward(operands, flags, kept, saved[0], gradients, ctx.needs_input_grad[2:])
        if torch.is_grad_enabled():
            found = [
                each if each is None else _Final.apply(operator.title, each, *given, *operands)
                for each in found
            ]
        return None, None, *found


def _requires_grad(operands: Tensors) -> bool:
    return any(getattr(operand, "requires_grad", False) for operand in operands)


def local_operands(operator: Operator, operands: Tensors) -> Tensors:
    try:
        return [to_local(each, operator.placement) for each in operands]
    except ValueError as error:
        operator.refuse_for(error)
        raise


def call(operator: Operator, operands: Tensors, flags: Flags) -> Tensors:
    """Returns the outputs."""
    saves = torch.is_grad_enabled() and _requires_grad(operands)
    if torch.compiler.is_compiling():
        operands = local_operands(operator, operands)
        return _compiled.run(operator, operator.key, operands, flags, saves)[:-1]
    if not _plain.are_plain(operands):
        operands = local_operands(operator, operands)
        if _plain.are_traced(operands):
            return _compiled.run(operator, operator.new_key(), operands, flags, saves)[:-1]
        operands = operator.settle(operands)
    outputs: Tensors
    if saves or forward_ad._current_level >= 0:
        # Autograd refuses a dual tensor, whose tangent a plain call would drop.
        outputs = _Launch.apply((operator, flags, operator.backward), None, *operands)
    else:
        with seen_by_torch(operator.title):
            outputs = operator.forward(operands, flags, False)[0]
    return outputs


def call_with(operator: Operator, operands: Tensors, flags: Flags, backward: Any) -> Tensors:
    """Eagerly, with a `backward` that stands in for the operator's and has effects of its own. So
    it runs even if no operand requires a gradient."""
    anchor = None if _requires_grad(operands) else operator.anchor
    outputs: Tensors = _Launch.apply(
        (operator, flags, backward), anchor, *operator.settle(operands)
    )
    return outputs
