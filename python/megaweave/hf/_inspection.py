"""Tells whether one launch can stand in for a whole model, and notices when that changes."""

import copy
import inspect
import itertools
import operator
import sys
from typing import Any

from torch import nn
from transformers import PreTrainedConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import _stand_ins
from .._sources import RECORDERS
from ..graph._weights import Places
from ..models._adapters import is_wrapper
from ..models._families import FAMILIES
from . import _linear, _shard, _watch
from ._families import IMPLEMENTATION, uses_interface

_PLAIN = (nn.Linear, nn.Embedding, nn.SiLU, nn.Identity, nn.Dropout)
# These are never called.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
_NOISE = ("attention_dropout", "jitter_noise", "p")
_ADAPTER_STATE = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MEMBERS = ("_modules", "_parameters", "_buffers")


def _is_harmless(hook: Any) -> bool:
    """transformers leaves hooks behind that do nothing unless a call asks for their outputs."""
    origin = getattr(hook, "__module__", None)
    return hook is _shard._check_call or origin == RECORDERS


def _is_library_code(code: Any) -> bool:
    """With the `kernels` package, transformers has that wrap some of its functions."""
    while (origin := _watch.origin_of(code)) == _stand_ins.__name__ or (
        origin.partition(".")[0] in ("torch", "transformers", "kernels", "peft")
    ):
        if not hasattr(code, "__wrapped__"):
            return True
        code = code.__wrapped__
    return False


def _attention_code(config: Any) -> list[Any]:
    name = config._attn_implementation
    registered = ALL_ATTENTION_FUNCTIONS.get(name), ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    return [*registered, nn.functional.scaled_dot_product_attention]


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
    if not all(map(_is_library_code, filter(None, _attention_code(config)))):
        return f"the code of its {config._attn_implementation} attention has been replaced"
    if config._experts_implementation != IMPLEMENTATION:
        return f"its experts are {config._experts_implementation!r}"
    return None


def _methods(kind: Any) -> dict[str, Any]:
    own = {name: each for name, each in vars(kind).items() if inspect.isfunction(each)}
    return {
        k: v
        for k, v in own.items()
        if not k.startswith("__") and kind.__module__.startswith("transformers.models.")
    } | {"forward": kind.forward}


def _module_obstacle(module: Any, model: Any) -> str | None:
    kind, members = type(module), vars(module)
    if kind in _CONTAINERS:
        return None
    origins = type(model).__module__, "transformers.activations"
    if kind not in _PLAIN and kind.__module__ not in origins and not is_wrapper(module):
        return f"is a {kind.__module__}.{kind.__qualname__}"
    if not all(_is_harmless(each) for name in _HOOKS for each in members[name].values()):
        return "has a hook"
    for name, value in members.items():
        if callable(getattr(kind, name, None)) and not _linear.is_ours(value):
            return f"has had its {name} replaced"
    for name, code in _methods(kind).items():
        if not _is_library_code(code):
            return f"has had the {name} of its class replaced"
    if module.training and any(map(members.get, _NOISE)):
        return "is in training, and adds noise"
    if uses_interface(module) and (reason := _watch.obstacle(module)):
        return f"must run itself: {reason}"
    return None


def _helpers(model: Any, names: dict[str, Any]) -> set[str]:
    """The callables among the `names` of the model's file that a forward pass may reach."""
    found: set[str] = set()
    kinds = {type(each) for each in model.modules() if each is not model}
    unread = [code for kind in kinds for code in _methods(kind).values()]
    while unread:
        code = inspect.unwrap(unread.pop())
        if getattr(code, "__globals__", None) is names:
            new = {name for name in code.__code__.co_names if callable(names.get(name))} - found
            found |= new
            unread += map(names.get, new)
    # The hub's kernels wrap some in objects, whose code does not show what it calls.
    return found | {name for name in names if name == "rotate_half"}


def obstacle(model: Any) -> str | None:
    """What a launch would leave out, in words."""
    kind = type(model)
    if kind.__name__ not in FAMILIES or not kind.__module__.startswith("transformers.models."):
        return f"Megaweave has no graph for {kind.__qualname__}"
    names = vars(sys.modules[kind.__module__])
    for name in sorted(_helpers(model, names)):
        if not _is_library_code(names[name]):
            return f"{name} has been replaced in {kind.__module__}"
    for path, module in model.named_modules():
        # The model's own hooks run around its forward, whichever that is.
        if module is not model and (reason := _module_obstacle(module, model)):
            return f"its {path} {reason}"
    if devices := {each.device.type for each in model.parameters()} - {"cpu"}:
        return f"it has weights on {min(devices)}, and a whole model is one launch only on the CPU"
    if not _is_library_code(kind.forward):
        return "the forward of its class has been replaced"
    return _setting_obstacle(model)


def _settings(module: nn.Module) -> list[str]:
    """The attributes that matter."""
    members = vars(module)
    if type(module) is nn.Linear or is_wrapper(module):
        return ["forward"]
    names = [name for name in members if name[0] != "_" and name != "training"]
    return [*names, "training"] if any(map(members.get, _NOISE)) else names


class Snapshot:
    """All on which a model's graph depends, apart from the values in its tensors.

    Each call compares it, after a launch has emptied the caches. So it touches few objects, and its
    loops are those of built-in functions.
    """

    def __init__(self, model: Any) -> None:
        inner = [each for each in model.modules() if each is not model]
        self._modules = [each for each in inner if type(each) not in _CONTAINERS]
        self._wrappers = [*filter(is_wrapper, inner)]
        self._classes = [*{type(each) for each in model.modules()}]
        self._model = model
        # All of these are watched for their size, and each (dictionary, key) for its value.
        self._sized = [vars(model.config), vars(sys.modules[type(model).__module__])]
        self._sized.append(model._modules)
        self._sized += [m._modules for m in inner if type(m) in _CONTAINERS and m._modules]
        entries = [(each, key) for each in self._sized for key in each]
        for module in self._modules:
            members = vars(module)
            self._sized += [members, *(members[name] for name in _HOOKS)]
            entries += [(members, key) for key in _settings(module)]
            entries += [(members[n], key) for n in (*_MEMBERS, *_HOOKS) for key in members[n]]
        self._methods = [(kind, name) for kind in self._classes for name in _methods(kind)]
        self._owners, self._keys = zip(*entries, strict=True)
        self._values, self._rest = [*map(dict.get, self._owners, self._keys)], self._find()
        self._adapters = copy.deepcopy(self._adapter_states())
        # Anything else is refused when the graph is built, and may have no address.
        self._places = Places(filter(_linear.is_readable, [*model.parameters(), *model.buffers()]))

    def _find(self) -> list[Any]:
        return [
            id(self._model.config),
            *map(len, self._sized),
            *map(type, self._modules),
            *itertools.starmap(getattr, self._methods),
            *_attention_code(self._model.config),
            *(vars(self._model.config).get("layer_types") or ()),
        ]

    def _adapter_states(self) -> list[Any]:
        return [*map(operator.attrgetter(*_ADAPTER_STATE), self._wrappers)]

    def holds(self) -> bool:
        return (
            self._find() == self._rest
            and all(map(operator.is_, map(dict.get, self._owners, self._keys), self._values))
            and self._adapter_states() == self._adapters
            and self._places.hold()
        )
