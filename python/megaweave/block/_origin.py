"""What ties an adopted layer to its block, and lets it take the block's place in a model."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor, nn

from megaweave._sources import Source, has_global_hooks, has_own_code

_LABEL = "megaweave_names"


@dataclasses.dataclass
class Origin:
    """A copy or a pickle keeps the block's names and calls, and is no longer tied to the block."""

    # The block's name for the gate, and for each of the layer's parameters.
    names: dict[str, str]
    # The arguments after the tokens that the block takes and does not use.
    unused: tuple[str, ...]
    # Whether it returns the routing weights after y.
    returns_weights: bool
    # None for a layer that has experts of its own.
    source: Source | None

    def __post_init__(self) -> None:
        self.children = tuple({path.split(".")[0] for path in self.names.values()} - {"gate"})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None}

    def must_run_block(self, layer: nn.Module) -> bool:
        """Whether a hook waits for the block's experts, which a launch would not call."""
        source = self.source
        if source is None:
            return False
        is_hooked = source.check()
        if not (is_hooked or has_global_hooks()):
            return False
        shares = self.shares_parameters(layer)
        if is_hooked and (has_own_code(source.module) or not shares):
            raise source.hooked()
        return shares

    def shares_parameters(self, layer: nn.Module) -> bool:
        if self.source is None:
            return False
        held = dict(self.source.module.named_parameters(remove_duplicate=False))
        parts = (pair for pair in self.names.items() if pair[0] != "gate")
        return all(getattr(layer, ours, None) is held.get(theirs) for ours, theirs in parts)

    def run_block(self, gate: nn.Module, x: Tensor, image_mask: Tensor | None) -> list[Any]:
        """The block's own forward around the layer's gate. Returns y, logits and weights."""
        assert self.source is not None
        block, routing = self.source.module, []

        def route(tokens: Tensor) -> Any:
            outputs = gate(tokens) if image_mask is None else gate(tokens, image_mask.flatten())
            routing.extend(outputs[:2])
            return outputs

        double = object.__new__(type(block))
        vars(double).update(vars(block) | {self.names["gate"]: route})
        y = double.forward(x if x.dim() == 3 else x.reshape(1, -1, x.shape[-1]))
        return [(y[0] if self.returns_weights else y).view(x.shape), *routing]

    def find(self, layer: nn.Module, path: str) -> Any:
        """What the block had at this path, for tools that follow the keys of a state_dict."""
        for ours, theirs in self.names.items():
            if theirs == path:
                return getattr(layer, ours)
        if any(theirs.startswith(f"{path}.") for theirs in self.names.values()):
            return _Part(self, layer, path)
        raise AttributeError(f"'{type(layer).__name__}' object has no attribute '{path}'")


@dataclasses.dataclass(frozen=True, slots=True)
class _Part:
    """Has the parameters of one of the block's children, and nothing else."""

    origin: Origin
    layer: nn.Module
    path: str

    def __getattr__(self, name: str) -> Any:
        return self.origin.find(self.layer, f"{self.path}.{name}")


def _rename(state: dict[str, Any], prefix: str, names: dict[str, str]) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        own = key.removeprefix(prefix)
        for old, new in names.items():
            if old != new and (own == old or own.startswith(f"{old}.")):
                state[prefix + new + own.removeprefix(old)] = state.pop(key)


def name_state(layer: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """A state_dict hook: from the layer's keys to the block's."""
    metadata[_LABEL] = dict(layer._origin.names)
    _rename(state, prefix, layer._origin.names)


def read_state(layer: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """From a block's keys to the layer's. The layer's own stay."""
    names = metadata.get(_LABEL, {} if layer._origin is None else layer._origin.names)
    _rename(state, prefix, {theirs: ours for ours, theirs in names.items()})
