"""Decides whether a MegaGate can stand in for a router's forward, and with which options."""

import ast
from typing import Any, NamedTuple

import torch
from torch import nn

from megaweave.gate import _adopt
from megaweave.hf._families import uses_interface

_NOT_WRITTEN = ("hidden_size", "num_experts", "vision_enabled", "name")
_GROUP_OPTIONS = ("num_groups", "top_groups", "group_score")


class Plan(NamedTuple):
    options: dict[str, Any]
    # The router's attributes from which the options follow.
    made_for: dict[str, Any]
    # Whether the results have the input's leading axes, and not one axis of tokens.
    keeps_shape: bool
    # For the logits, the weights and the ids: source that gives each the router's dtype and shape.
    endings: list[str]


def candidates(model: nn.Module) -> dict[type, list[nn.Module]]:
    """The classes that stand beside experts and have a top_k, each with all its instances."""
    kinds = [
        type(child)
        for block in model.modules()
        if any(map(uses_interface, block.children()))
        for child in block.children()
        if hasattr(child, "top_k")
    ]
    modules = list(model.modules())
    return {kind: [each for each in modules if type(each) is kind] for kind in dict.fromkeys(kinds)}


def _settings(forward: ast.FunctionDef, router: nn.Module) -> dict[str, Any] | None:
    """What `forward` reads besides tensors, and the tensors that the router lacks. None unless
    probing it tells all."""
    owner = forward.args.args[0].arg
    nodes = list(ast.walk(forward))
    read = [
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == owner
    ]
    found = {name: getattr(router, name, None) for name in sorted({*read} - {*_adopt.TENSORS})}
    found |= {name: None for name in _adopt.TENSORS if getattr(router, name, None) is None}
    plain = all(isinstance(value, int | float | str | None) for value in found.values())
    handed_on = sum(getattr(node, "id", None) == owner for node in nodes) > len(read)
    return found if plain and not handed_on and "training" not in found else None


def _probe(router: Any, *leading: int) -> Any:
    """The router's results for bfloat16 parameters and tokens."""
    tensors = {
        name: torch.zeros(tensor.shape, dtype=torch.bfloat16, device="cpu")
        for name, tensor in zip(_adopt.TENSORS, _adopt.tensors_of(router), strict=True)
        if tensor is not None
    }
    x = torch.zeros(*leading, router.weight.shape[1], dtype=torch.bfloat16, device="cpu")
    return _adopt.run_with(router, tensors, x)


def plan(forward: ast.FunctionDef, routers: list[nn.Module]) -> Plan | None:
    router = routers[0]
    if len(forward.args.args) != 2 or forward.args.vararg or forward.args.kwarg:
        return None
    made_for = _settings(forward, router)
    if made_for is None or any(_settings(forward, each) != made_for for each in routers):
        return None
    try:
        found = _adopt.identify(router)
        results = _probe(router, 2)
    except ValueError:
        return None
    try:
        axes = {each.dim() for each in _probe(router, 3, 2)}
    except ValueError:
        axes = {2}
    if len(axes) > 1:
        return None
    x = forward.args.args[1].arg
    endings = [
        f".to({x}.dtype)" * (each.dtype == torch.bfloat16) + ".view(shape)" * (axes == {3})
        for each in results
    ]
    left_out = _NOT_WRITTEN + _GROUP_OPTIONS * (found.num_groups == 1)
    options = {name: value for name, value in vars(found).items() if name not in left_out}
    return Plan(options, made_for, axes == {3}, endings)
