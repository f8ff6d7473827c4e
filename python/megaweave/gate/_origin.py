"""What ties an adopted gate to its router, and lets it take the router's place in a model."""

import functools
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor, nn

from megaweave._sources import Source

SELECTION_BIAS = "e_score_correction_bias"
# The key of a gate's bias if its router has none, while it is not zero.
_EXTRA_BIAS = "selection_bias"


def _recorded_outputs(router: nn.Module) -> tuple[tuple[str, int], ...]:
    """What the router's models collect from its class: the output's name, and its index."""
    files = (sys.modules.get(kind.__module__) for kind in type(router).__mro__)
    models = (each for file in files if file for each in list(vars(file).values()))
    found = {}
    for model in models:
        tables = vars(model).get("_can_record_outputs") if isinstance(model, type) else None
        for key, recorders in (tables or {}).items():
            for recorder in recorders if isinstance(recorders, list) else [recorders]:
                kind = getattr(recorder, "target_class", None)
                if isinstance(kind, type) and isinstance(router, kind):
                    found[key] = recorder.index
    return tuple(found.items())


def _guard_save_pretrained() -> None:
    """transformers has no hook there, and would load such a checkpoint without the bias."""
    kind: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if kind is None or hasattr(kind.save_pretrained, "_megaweave_gates"):
        return
    stock = kind.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for path, module in model.named_modules():
            origin = vars(module).get("_origin")
            if isinstance(origin, Origin) and origin.has_extra_bias(module.bias):
                raise ValueError(
                    f"the bias of {path} is not zero, and {origin.title} has no selection bias, "
                    "so from_pretrained would choose other experts. Save the model's state_dict"
                )
        return stock(model, *args, **kwargs)

    vars(save_pretrained)["_megaweave_gates"] = True
    kind.save_pretrained = save_pretrained


class Origin:
    """A copy or a pickle keeps the router's names, and is no longer tied to the router."""

    def __init__(self, router: nn.Module) -> None:
        self.title = type(router).__name__
        self.has_bias = getattr(router, SELECTION_BIAS, None) is not None
        self.recorded = _recorded_outputs(router)
        self.source: Source | None = Source(router, skip=(SELECTION_BIAS,))
        # The router's bias when the gate last took it, and its values unless the two are one.
        self._seen: Tensor | None = None
        self._values: Tensor | None = None
        _guard_save_pretrained()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None, "_seen": None, "_values": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if importlib.util.find_spec("transformers") is None:
            self.recorded = ()
        _guard_save_pretrained()

    def follow(self, buffers: dict[str, Any]) -> Tensor:
        """The gate's bias, which becomes the router's whenever that has changed."""
        ours: Tensor = buffers["bias"]
        if self.source is None or not self.has_bias:
            return ours
        theirs: Tensor = getattr(self.source.module, SELECTION_BIAS)
        if theirs is ours or (self._seen is not None and theirs.device != ours.device):
            return ours
        values = self._values if theirs is self._seen else None
        if theirs is self._seen and (values is None or theirs.is_meta):
            return ours
        if torch.compiler.is_compiling():
            new = theirs.detach().float()
            return new if values is None else torch.where((new == values).all(), ours, new)
        if values is not None and torch.equal(theirs, values):
            return ours
        with torch.inference_mode(False):
            # Some routers keep it as a parameter, and in a gate it must stay a buffer.
            ours = (theirs.detach() if isinstance(theirs, nn.Parameter) else theirs).float()
        buffers["bias"] = ours
        self.note(ours)
        return ours

    def note(self, ours: Tensor) -> None:
        """The gate has a new bias, which holds until the router's changes."""
        if self.source is not None and self.has_bias:
            theirs = self._seen = getattr(self.source.module, SELECTION_BIAS)
            self._values = None if theirs is ours else theirs.detach().clone()

    def record(self, outputs: tuple[Tensor, ...]) -> None:
        """transformers hooks only its own classes, so this does what its hook would."""
        if self.recorded:
            from transformers.utils import output_capturing

            collected = output_capturing._active_collector.get()
            for key, index in self.recorded if collected is not None else ():
                if key in collected:
                    collected[key].append(outputs[index])

    def has_extra_bias(self, bias: Any) -> bool:
        return not self.has_bias and not bias.is_meta and bool(bias.any())

    def name_state(self, state: dict[str, Any], prefix: str) -> None:
        """From a gate's keys to the router's."""
        bias = state.pop(prefix + "bias", None)
        if prefix + "logit_bias" in state:
            state[prefix + "bias"] = state.pop(prefix + "logit_bias")
        if bias is not None and (self.has_bias or self.has_extra_bias(bias)):
            state[prefix + (SELECTION_BIAS if self.has_bias else _EXTRA_BIAS)] = bias


def read_state(gate: Any, state: dict[str, Any], prefix: str, has_bias: bool) -> None:
    """From the keys of a router, which `has_bias` or not, to a gate's. A gate's own stay."""
    has_own_keys = any(key.startswith(prefix) and "logit_bias" in key for key in state)
    if gate.logit_bias is not None and not has_own_keys and prefix + "bias" in state:
        state[prefix + "logit_bias"] = state.pop(prefix + "bias")
    for key in (SELECTION_BIAS, _EXTRA_BIAS):
        if prefix + key in state:
            state[prefix + "bias"] = state.pop(prefix + key)
    if not has_bias and prefix + "bias" not in state:
        weight = state.get(prefix + "weight")
        state[prefix + "bias"] = (
            gate.bias if weight is None else torch.zeros_like(gate.bias, device=weight.device)
        )
