"""Establishes an experts module's activation, for which transformers' interface has no flag.

The module's own function is run on a grid of gate and up values, and compared with each of
Megaweave's activations, with limits and factors taken from the module's attributes.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _watch
from ._families import Experts

# Close together where activations bend, and then far past any clamp.
_MAGNITUDES = (0.01, 0.3, 0.7, 1.0, 1.6, 2.3, 3.1, 4.5, 6.5, 9.0, 14.0, 40.0, 300.0, 1e4, 1e7, 1e12)

# Some modules compute in float32 whatever they are given. The two forms of GELU, which are the
# closest pair to tell apart, differ by 5e-4.
_TOLERANCE = 2e-6


class Activation(NamedTuple):
    """The arguments of MegaMoeExperts that choose an activation."""

    activation: str
    swiglu_limit: float | None = None
    swiglu_alpha: float | None = None
    swiglu_up_limit: float | None = None


def _evaluate(form: Activation, gate: Tensor, up: Tensor) -> Tensor:
    limit = form.swiglu_limit or math.inf
    if form.activation == "relu2":
        return up.relu().square()
    if form.activation == "geglu":
        return functional.gelu(gate, approximate="tanh") * up
    if form.activation == "geglu_erf":
        return functional.gelu(gate) * up
    if form.activation == "swiglu_softcap":
        up_limit = form.swiglu_up_limit or limit
        return limit * (gate / limit).tanh() * gate.sigmoid() * up_limit * (up / up_limit).tanh()
    up = up.clamp(-limit, limit)
    if form.activation == "swiglu_clamp_after":
        return functional.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if form.activation == "gpt_oss":
        return gate * (gate * (form.swiglu_alpha or 1)).sigmoid() * (up + 1)
    return functional.silu(gate) * up


def _gated_forms(numbers: list[float]) -> Iterator[Activation]:
    yield Activation("swiglu")
    yield Activation("geglu")
    yield Activation("geglu_erf")
    for limit in numbers:
        yield Activation("swiglu", limit)
        yield Activation("swiglu_clamp_after", limit)
    for limit, alpha in product([*numbers, math.inf], numbers):
        yield Activation("gpt_oss", limit, swiglu_alpha=alpha)
    for limit, up_limit in product(numbers, numbers):
        yield Activation("swiglu_softcap", limit, swiglu_up_limit=up_limit)


def grid(width: int) -> tuple[Tensor, Tensor]:
    """Every pair of probe values, in rows as wide as those that the module expects."""
    values = [0.0, *_MAGNITUDES, *(-value for value in _MAGNITUDES)]
    axis = torch.tensor(values, dtype=torch.float64, device="cpu")
    pairs = torch.cartesian_prod(axis, axis)
    count = math.ceil(len(pairs) / width) * width
    pairs = pairs[torch.arange(count, device="cpu") % len(pairs)]
    return pairs[:, 0].reshape(-1, width), pairs[:, 1].reshape(-1, width)


def matches(form: Activation, actual: Tensor, gate: Tensor, up: Tensor) -> bool:
    expected = _evaluate(form, gate, up)
    allowed = _TOLERANCE * (expected.abs() + up.abs() + 0.01)
    return actual.shape == expected.shape and bool(((actual - expected).abs() <= allowed).all())


def _describe(experts: Experts) -> str:
    function = getattr(experts, "act_fn", None)
    parts = [] if function is None else [f"act_fn {getattr(function, '__name__', function)}"]
    gating = getattr(experts._apply_gate, "__qualname__", repr(experts._apply_gate))
    if not experts.has_gate:
        parts.append("no gate")
    elif gating != "_default_apply_gate":
        parts.append(f"gated by {gating}")
    return ", ".join(parts)


@torch.no_grad()
def identify(experts: Experts, intermediate_size: int) -> Activation:
    """Raises a ValueError that names the module's activation if it is none of Megaweave's, or
    names the hook or the code that a launch would leave out."""
    if reason := _watch.obstacle(experts):
        raise ValueError(f"Megaweave cannot stand in for {type(experts).__name__}: {reason}")
    function = getattr(experts, "act_fn", None)
    learns = isinstance(function, nn.Module) and [*function.parameters(), *function.buffers()]
    if not learns:
        gate, up = grid(intermediate_size)
        if experts.has_gate:
            both = torch.stack((gate, up), dim=1 if experts.is_concatenated else 2)
            actual = experts._apply_gate(both.flatten(1)).double()
            numbers = {
                float(value)
                for value in _watch.settings(experts)
                if isinstance(value, int | float) and 0 < value < math.inf
            }
            forms = _gated_forms(sorted(numbers))
        else:
            actual = experts.act_fn(up.clone()).double()
            forms = iter([Activation("relu2")])
        for form in forms:
            if matches(form, actual, gate, up):
                return form
    raise ValueError(
        f"Megaweave does not know the activation of {type(experts).__name__} "
        f"({_describe(experts)}). It computes SwiGLU, also clamped or soft-capped, gpt-oss's form, "
        "GeGLU with the exact GELU or its tanh form, and squared ReLU without a gate"
    )
