"""Running an operator: plainly, in autograd, or under torch.compile."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from megaweave._errors import Error
from megaweave._operator import Flags, Operator, Tensors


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
        outputs, ticket = operator.forward(operands, flags, True)
        ctx.set_materialize_grads(False)
        kept = [outputs[i] for i in operator.kept]
        ctx.save_for_backward(ticket, *kept, *operator.saved_operands(operands))
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        operator, flags, backward = ctx.settings
        try:
            saved = ctx.saved_tensors
        except Error:
            # A recomputation under checkpointing failed, and all ranks know.
            raise
        except RuntimeError as error:
            operator.refuse_for(error)
            raise
        first = 1 + len(operator.kept)
        operands, wanted = saved[first:], ctx.needs_input_grad[2:]
        found = backward(operands, flags, saved[1:first], saved[0], given, wanted)
        if torch.is_grad_enabled():
            found = [
                each if each is None else _Final.apply(operator.title, each, *given, *operands)
                for each in found
            ]
        return None, None, *found


def _requires_grad(operands: Tensors) -> bool:
    return any(getattr(operand, "requires_grad", False) for operand in operands)


def call(operator: Operator, operands: Tensors, flags: Flags) -> Tensors:
    """Returns the outputs."""
    saves = torch.is_grad_enabled() and _requires_grad(operands)
    outputs: Tensors
    if torch.compiler.is_compiling():
        tensors = [each for each in operands if each is not None]
        present = [each is not None for each in operands]
        outputs = operator.compiled(operator.key, tensors, present, list(flags), saves)[:-1]
    elif saves or forward_ad._current_level >= 0:
        # Autograd refuses a dual tensor, whose tangent a plain call would drop.
        outputs = _Launch.apply((operator, flags, operator.backward), None, *operands)
    else:
        outputs = operator.forward(operands, flags, False)[0]
    return outputs


def call_with(operator: Operator, operands: Tensors, flags: Flags, backward: Any) -> Tensors:
    """Eagerly, with a `backward` that stands in for the operator's and has effects of its own. So
    it runs even if no operand requires a gradient."""
    anchor = None if _requires_grad(operands) else torch.empty(0, device="cpu", requires_grad=True)
    outputs: Tensors = _Launch.apply((operator, flags, backward), anchor, *operands)
    return outputs
