"""A call with packed weights, with a weight each for gate and up, or with adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megaweave import _autograd
from megaweave.experts._layer import Layer
from megaweave.packed._tensor import wrap
from megaweave.sharding._tensor import is_packed, to_local
from megaweave.sharding._wrappers import averaged


def _as_out_in(weight: Any) -> Any:
    """Packed matrices always lie out-in, so beside them all are seen that way."""
    return weight.mT if isinstance(weight, Tensor) and weight.dim() == 3 else weight


def split_gate_up(weights: Any, biases: Any, interleaved: bool) -> tuple[Any, Any]:
    """Three of each, if the first of two weights joins two packed ones."""
    (first, down), (bias, down_bias) = weights, biases
    if len(getattr(first, "_pieces", ())) < 2:
        return weights, biases
    if first._is_interleaved != interleaved:
        raise ValueError("gate_up and the layer differ in whether gate and up are interleaved")
    halves = (None, None)
    if bias is not None:
        halves = (bias[:, 0::2], bias[:, 1::2]) if interleaved else bias.chunk(2, -1)
    return (*(wrap([each]) for each in first._pieces), down), (*halves, down_bias)


def _factors(adapters: Any) -> list[Any]:
    """A and B of each of the two, or None for both."""
    try:
        first, second = (
            (None, None) if each is None else each for each in adapters or (None, None)
        )
        factors = [*first, *second]
    except (TypeError, ValueError):
        factors = []
    given = (
        [each for pair in adapters if pair is not None for each in pair]
        if factors and adapters
        else []
    )
    if len(factors) != 4 or not all(isinstance(each, Tensor) and each.dim() == 3 for each in given):
        raise TypeError(
            "adapters has an entry for gate_up and one for down: None, or the factors "
            "(A [E, rank, inputs], B [E, outputs, rank])"
        )
    return factors


def _arrange(
    module: Any, layer: Layer, weights: Any, biases: Any, adapters: Any
) -> tuple[Layer, Sequence[Any]]:
    """The layer for these weights, and its ALL_PARTS."""
    factors = _factors(adapters)
    if not isinstance(weights, (tuple, list)) or len(weights) not in (2, 3):
        raise TypeError("expert_weights must be (gate_up, down), or (gate, up, down)")
    if biases is None:
        biases = (None,) * len(weights)
    elif not isinstance(biases, (tuple, list)) or len(biases) != len(weights):
        raise TypeError(f"expert_biases must have an entry for each of the {len(weights)} weights")
    packed = [each for each in weights if is_packed(each)]
    if any(each.requires_grad for each in packed) and torch.is_grad_enabled():
        raise ValueError("a packed weight is frozen, and cannot require a gradient")
    if layer.placement.size > 1:
        held = averaged(module, layer.placement, (*weights, *biases, *factors))
        held = [to_local(each, layer.placement) for each in held]
        weights, biases, factors = held[: len(weights)], held[len(weights) : -4], held[-4:]
    if packed and getattr(packed[0], "_local", packed[0])._is_transposed:
        weights = [_as_out_in(each) for each in weights]
    elif packed and layer.options.layout == "in_out":
        raise ValueError('packed weights are [E, N, K], so their layout cannot be "in_out"')
    if len(weights) == 2:
        weights, biases = split_gate_up(weights, biases, layer.options.interleaved)
        if len(weights) == 3 and layer.options.interleaved and factors[1] is not None:
            factors[1] = torch.cat([factors[1][:, 0::2], factors[1][:, 1::2]], 1)
    elif layer.options.interleaved:
        raise ValueError("an interleaved layer takes gate and up as one weight")
    ups = (weights[1], biases[1]) if len(weights) == 3 else (None, None)
    if len(weights) == 3 and not isinstance(ups[0], Tensor):
        raise TypeError(f"up must be a tensor, not {type(ups[0]).__name__}")
    first, second = (0 if each is None else each.shape[1] for each in factors[::2])
    variant = layer.variant(bool(packed), len(weights) == 3, (first, second))
    return variant, (weights[0], weights[-1], biases[0], biases[-1], *ups, *factors)


def _call(
    module: Any, layer: Layer, tokens: Sequence[Tensor], given: Sequence[Any], buffers: Any
) -> Tensor:
    try:
        if buffers is not None:
            raise ValueError("grad_buffers need two weights that are not packed, and no adapters")
        layer, parts = _arrange(module, layer, *given)
    except (TypeError, ValueError) as error:
        layer.refuse_for(error)
        raise
    y: Tensor = _autograd.call(layer, (*tokens, *parts), (int(module.recompute),))[0]
    return y


def call(*arguments: Any) -> Tensor:
    """A compiler cannot look into packed tensors, so this breaks its graph."""
    y: Tensor = (torch.compiler.disable(_call) if torch.compiler.is_compiling() else _call)(
        *arguments
    )
    return y
