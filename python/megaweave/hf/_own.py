"""Runs an experts module without Megaweave, where a launch cannot stand in for it."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ._families import Experts, is_split, parameter_names

Forward = Callable[..., Tensor]

# For each module whose own forward is running in this thread, how many calls are nested.
_running = threading.local()


def is_dispatcher(function: Any) -> bool:
    """Whether it is what transformers puts in the place of a forward."""
    return getattr(function, "__globals__", None) is vars(moe)


def forwards(kind: type) -> list[Forward]:
    """The different forwards that transformers' decorator has set aside, a subclass's first."""
    found = []
    for base in kind.__mro__:
        if is_dispatcher(function := vars(base).get("forward")):
            while is_dispatcher(function):
                function = function.__wrapped__  # type: ignore[union-attr]
            found.append(function)
    return list(dict.fromkeys(found))  # type: ignore[arg-type]


def home(kind: type) -> str:
    """The module that defines the model's experts."""
    bases = [base for base in kind.__mro__ if "_apply_gate" in vars(base)]
    return bases[-1].__module__


def _one_by_one(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """What the interface's flags say that the module computes."""
    up, down, *biases = (getattr(experts, name) for name in parameter_names(experts))
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    rows, slots = x.reshape(-1, x.shape[-1]), ids.flatten()
    masked = (-1, len(up)) if is_split(experts) else (-1,)

    def project(values: Tensor, matrices: Tensor, which: int, expert: int) -> Tensor:
        matrix = matrices[expert].T if experts.is_transposed else matrices[expert]
        return nn.functional.linear(values, matrix, biases[which][expert] if biases else None)

    results = rows.new_zeros(len(slots), rows.shape[1])
    for expert in slots.unique().tolist():
        if expert not in masked:
            chosen = (slots == expert).nonzero().flatten()
            inner = activate(project(rows[chosen // ids.shape[-1]], up, 0, expert))
            results[chosen] = project(inner, down, 1, expert).to(results.dtype)
    if experts.has_post_expert_norm:
        results = experts._apply_post_expert_norm(results, slots.clamp(0, len(up) - 1))
    weighted: Tensor = results.unflatten(0, ids.shape) * weights.unsqueeze(-1)
    return weighted.sum(dim=-2, dtype=torch.float32).to(x.dtype).reshape(x.shape)


def run(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    own = forwards(type(experts))
    # Most forwards have the default gating written out, but the interface lets it be replaced.
    gates_itself = getattr(experts._apply_gate, "__func__", None) is not moe._default_apply_gate
    if not own or (gates_itself and "_apply_gate" not in own[-1].__code__.co_names):
        own[-1:] = [_one_by_one]
    # A forward that calls its base class's comes back here.
    depths = vars(_running)
    depth = depths.get(key := str(id(experts)), 0)
    depths[key] = depth + 1
    try:
        return own[min(depth, len(own) - 1)](experts, x, ids, weights)
    finally:
        if depth:
            depths[key] = depth
        else:
            del depths[key]
