"""An operator as two custom operators, which torch.compile and other tracers can record."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from megaweave import _plain, _saved
from megaweave._operator import Flags, Operator, Tensors, find

Optionals = list[Tensor | None]

_FORWARD = "(Tensor key, Tensor[] tensors, int[] present, SymInt[] flags, bool saves) -> Tensor[]"
_BACKWARD = (
    "(Tensor key, Tensor?[] operands, SymInt[] flags, Tensor?[] kept, Tensor ticket,"
    " Tensor?[] gradients, bool[] wanted) -> Tensor[]"
)


def _no_ticket(key: Tensor) -> Tensor:
    return key.new_zeros(_saved.TICKET_LENGTH)


def gather(tensors: Tensors) -> tuple[list[Tensor], list[int]]:
    """Autograd does not look into a list that holds None, so absent tensors are left out."""
    # torch.jit.trace cannot record a list of bools.
    present = [int(each is not None) for each in tensors]
    return [each for each in tensors if each is not None], present


def spread(tensors: Iterable[Tensor], present: Iterable[int]) -> Optionals:
    source = iter(tensors)
    return [next(source) if is_present else None for is_present in present]


def _forward(
    key: Tensor, tensors: list[Tensor], present: list[int], flags: list[int], saves: bool
) -> list[Tensor]:
    """Returns the outputs, and then a ticket."""
    operator = find(key)
    outputs, ticket = operator.forward(operator.settle(spread(tensors, present)), flags, saves)
    return [*outputs, _no_ticket(key) if ticket is None else ticket]


def _backward(
    key: Tensor,
    operands: Optionals,
    flags: list[int],
    kept: Optionals,
    ticket: Tensor,
    gradients: Optionals,
    wanted: list[bool],
) -> list[Tensor]:
    """Returns the wanted gradients only."""
    operator = find(key)
    if kept:
        outputs = operator.fake_outputs([operands[0].to("meta"), *operands[1:]], flags)  # type: ignore[union-attr]
        wanted_forms = _plain.forms([outputs[i] for i in operator.kept])
        kept = list(_plain.restore(["an output"] * len(kept), kept, wanted_forms))
    found = operator.backward(operator.settle(operands), flags, kept, ticket, gradients, wanted)
    return [gradient for gradient in found if gradient is not None]


def run(
    kind: Operator | type[Operator], key: Tensor, operands: Tensors, flags: Flags, saves: bool
) -> list[Tensor]:
    """Returns the outputs, and then a ticket."""
    results: list[Tensor] = kind.compiled(key, *gather(operands), list(flags), saves)
    return results


def register(name: str, kind: type[Operator]) -> None:
    """Defines megaweave::<name> and megaweave::<name>_backward."""
    define = torch.library.custom_op
    forward = define(f"megaweave::{name}", _forward, mutates_args=(), schema=_FORWARD)
    backward = define(f"megaweave::{name}_backward", _backward, mutates_args=(), schema=_BACKWARD)

    @forward.register_fake
    def _(
        key: Tensor, tensors: list[Tensor], present: list[int], flags: list[int], saves: bool
    ) -> list[Tensor]:
        return [*kind.fake_outputs(spread(tensors, present), flags), _no_ticket(key)]

    @backward.register_fake
    def _(key: Tensor, operands: list[Tensor], *others: Any) -> list[Tensor]:
        wanted = others[-1]
        return [kind.fake_gradient(i, each) for i, each in enumerate(operands) if wanted[i]]

    def keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        key, tensors, ctx.present, ctx.flags, _ = inputs
        operands = kind.saved_operands(spread(tensors, ctx.present))
        ctx.wanted = [each is not None and each.requires_grad for each in operands]
        ctx.save_for_backward(key, output[-1], *[output[i] for i in kind.kept], *operands)

    def differentiate(ctx: Any, given: Optionals) -> tuple[Any, ...]:
        key, ticket, *saved = ctx.saved_tensors
        kept, operands = saved[: len(kind.kept)], saved[len(kind.kept) :]
        found = backward(key, operands, ctx.flags, kept, ticket, given[:-1], ctx.wanted)
        wanted = itertools.compress(ctx.wanted, ctx.present)
        return None, spread(found, wanted), None, None if ctx.flags else [], None

    forward.register_autograd(differentiate, setup_context=keep)
    kind.compiled = forward
