"""Tells whether a launch can stand in for an experts module, and notices when that changes.

A launch never calls the module's activation. Running that on probe values shows what it computes
only if it has no state and no effects. That is known of the code of PyTorch, of transformers and of
the model's own file. A hook or anyone else's code must run, and never gets probe values.
"""

from functools import partial
from typing import Any

from torch import nn

from .._sources import has_global_hooks
from ._families import Experts
from ._own import forwards, home

_LIBRARIES = ("torch", "transformers")
_SETTINGS = (bool, int, float, str, type(None))


def _parts(experts: Experts) -> dict[str, nn.Module]:
    function = getattr(experts, "act_fn", None)
    return dict(function.named_modules(prefix="act_fn")) if isinstance(function, nn.Module) else {}


def _has_hooks(members: dict[str, Any]) -> bool:
    return bool(
        members["_forward_hooks"]
        or members["_forward_pre_hooks"]
        or members["_backward_hooks"]
        or members["_backward_pre_hooks"]
    )


def origin_of(code: Any) -> str:
    """functools.wraps gives a wrapper the __module__ of what it wraps, but not the globals."""
    return str(getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", ""))


def _is_known(code: Any, model_file: str) -> bool:
    if isinstance(code, partial):
        return _is_known(code.func, model_file)
    origin = origin_of(code)
    if isinstance(code, type) and origin.startswith("torch."):
        # Containers and dropout change with their contents and with train().
        return origin == nn.SiLU.__module__
    return origin == model_file or origin.partition(".")[0] in _LIBRARIES


def obstacle(experts: Experts) -> str | None:
    """What a launch would leave out, in words."""
    if len(forwards(type(experts))) > 1:
        return "its forward replaces that of its base class"
    if "_apply_gate" in vars(experts):
        return "its _apply_gate was replaced"
    parts = _parts(experts)
    code = [("_apply_gate", type(experts)._apply_gate)]
    if not parts and (function := getattr(experts, "act_fn", None)) is not None:
        code.append(("act_fn", function))
    for path, part in parts.items():
        # A copy that is made for probing calls its forward directly.
        if vars(part).get("_call_impl") != part.forward:
            if _has_hooks(vars(part)):
                return f"its {path} has a hook"
            if has_global_hooks():
                return f"a global module hook applies to its {path}"
        if "forward" in vars(part):
            return f"the forward of its {path} was replaced"
        code += [(path, type(part)), (f"{path}.forward", type(part).forward)]
        code += [
            (f"{path}.{name}", each) for name, each in _members(part).items() if callable(each)
        ]
    model_file = home(type(experts))
    for path, each in code:
        if not _is_known(each, model_file):
            return f"its {path} is {getattr(each, '__qualname__', each)}, whose effects are unknown"
    return None


def _members(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "training"
    }


def settings(experts: Experts) -> list[Any]:
    """The plain values on which the activation may depend."""
    owners = (experts, *_parts(experts).values())
    return [
        each for owner in owners for each in _members(owner).values() if type(each) in _SETTINGS
    ]


def _comparable(value: Any) -> Any:
    """The compiler finds no partial equal to itself."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    return value


class Watch:
    """The state of a module that has no obstacle, apart from its tensors."""

    def __init__(self, experts: Experts) -> None:
        names = [name for name, value in _members(experts).items() if type(value) in _SETTINGS]
        self.names = (*names, "_is_expert_parallel")
        # The compiler guards on hooks only if it reaches them through a dictionary of ours.
        self.parts = tuple(
            (part, vars(part), (*_members(part), "forward")) for part in _parts(experts).values()
        )
        self.state = self._read(experts)

    def _read(self, experts: Experts) -> list[Any]:
        # Not the class itself: PEFT gives the module a new one for each call.
        kind, own = type(experts), experts.__dict__
        state = [kind.forward, kind._apply_gate, "_apply_gate" in own]
        # PyTorch 2.11 guards on a method's being replaced only if the method is looked up.
        state.extend((callable(experts._apply_gate), experts._modules.get("act_fn")))
        state.extend(map(own.get, self.names))
        state.append(_comparable(own.get("act_fn")))
        for part, members, names in self.parts:
            state.extend((type(part), type(part).forward, _has_hooks(members), has_global_hooks()))
            state.extend([_comparable(members.get(name)) for name in names])
            state.extend(members["_modules"].values())
        return state

    def holds(self, experts: Experts) -> bool:
        """Runs at every call. Where the compiler traces it, its guards check the same."""
        return self._read(experts) == self.state
