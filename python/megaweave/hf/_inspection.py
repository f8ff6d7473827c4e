"""Tells whether one launch can stand in for a whole model, and notices when that changes."""

import inspect
import operator
import sys
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..graph._weights import Places
from ..models._families import FAMILIES
from . import _linear, _shard, _watch
from ._families import IMPLEMENTATION, uses_interface

_PLAIN = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MEMBERS = ("_modules", "_parameters", "_buffers")


def _is_harmless(hook: Any) -> bool:
    """transformers leaves hooks behind that do nothing unless a call asks for their outputs."""
    origin = getattr(hook, "__module__", None)
    return hook is _shard._check_call or origin == "transformers.utils.output_capturing"


def _is_library_code(code: Any) -> bool:
    """With the `kernels` package, transformers has that wrap some of its functions."""
    while _watch.origin_of(code).partition(".")[0] in ("torch", "transformers", "kernels"):
        if not hasattr(code, "__wrapped__"):
            return True
        code = code.__wrapped__
    return False


def _setting_obstacle(model: Any) -> str | None:
    config = model.config
    known = FAMILIES[type(model).__name__].settings | PreTrainedConfig.__dataclass_fields__.keys()
    for name in {*config.__dataclass_fields__, "sliding_window", "attention_chunk_size"} - known:
        if getattr(config, name, None):
            return f"its configuration has {name}, which Megaweave does not know"
    if not getattr(config, "is_causal", True):
        return "it is not causal"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {config._attn_implementation!r}"
    if config._experts_implementation != IMPLEMENTATION:
        return f"its experts are {config._experts_implementation!r}"
    return None


def _module_obstacle(module: Any, model: Any) -> str | None:
    kind, members = type(module), vars(module)
    if kind not in _PLAIN and kind.__module__ not in (
        type(model).__module__,
        "transformers.activations",
    ):
        return f"is a {kind.__module__}.{kind.__qualname__}"
    if not all(_is_harmless(each) for name in _HOOKS for each in members[name].values()):
        return "has a hook"
    for name, value in members.items():
        if callable(getattr(kind, name, None)) and not _linear.is_ours(value):
            return f"has had its {name} replaced"
    if not _is_library_code(kind.forward):
        return "has had the forward of its class replaced"
    if module.training and (members.get("attention_dropout") or members.get("jitter_noise")):
        return "is in training, and adds noise"
    if uses_interface(module) and (reason := _watch.obstacle(module)):
        return f"must run itself: {reason}"
    return None


def obstacle(model: Any) -> str | None:
    """What a launch would leave out, in words."""
    kind = type(model)
    if kind.__name__ not in FAMILIES or not kind.__module__.startswith("transformers.models."):
        return f"Megaweave has no graph for {kind.__qualname__}"
    for name, value in vars(sys.modules[kind.__module__]).items():
        is_code = inspect.isfunction(value) or inspect.isclass(value)
        matters = "rot" in name or "attention_forward" in name or name.endswith("_mask")
        if is_code and matters and not _is_library_code(value):
            return f"{name} has been replaced in {kind.__module__}"
    for path, module in model.named_modules():
        # The model's own hooks run around its forward, whichever that is.
        if module is not model and (reason := _module_obstacle(module, model)):
            return f"its {path} {reason}"
    if not _is_library_code(kind.forward):
        return "the forward of its class has been replaced"
    return _setting_obstacle(model)


class Snapshot:
    """All on which a model's graph depends, apart from the values in its tensors.

    Each call compares it, after a launch has emptied the caches. So it touches few objects, and its
    loops are those of built-in functions.
    """

    def __init__(self, model: Any) -> None:
        self._modules = [each for each in model.modules() if each is not model]
        self._classes = [*{type(each) for each in model.modules()}]
        self._model = model
        # All of these are watched for their size, and each (dictionary, key) for its value.
        self._sized = [vars(model.config), vars(sys.modules[type(model).__module__])]
        self._sized.append(model._modules)
        entries = [(each, key) for each in self._sized for key in each]
        for members in map(vars, self._modules):
            used = [name for name in _MEMBERS if members[name]]
            inner = [members[name] for name in (*used, *_HOOKS)]
            self._sized += [members, *inner]
            entries += [(members, key) for key in members if key[0] != "_" or key in _HOOKS]
            entries += [(each, key) for each in inner for key in each]
        self._owners, self._keys = zip(*entries, strict=True)
        self._values, self._rest = [*map(dict.get, self._owners, self._keys)], self._find()
        # Anything else is refused when the graph is built, and may have no address.
        self._places = Places(filter(_linear.is_readable, [*model.parameters(), *model.buffers()]))

    def _find(self) -> list[Any]:
        return [
            id(self._model.config),
            *map(len, self._sized),
            *map(type, self._modules),
            *map(operator.attrgetter("forward"), self._classes),
        ]

    def holds(self) -> bool:
        return (
            self._find() == self._rest
            and all(map(operator.is_, map(dict.get, self._owners, self._keys), self._values))
            and self._places.hold()
        )
