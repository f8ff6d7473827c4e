"""The modules that `from_module` adopts, and what can make one compute something else than its
class says."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

_PLAIN = (bool, int, float, str, type(None))
_ABSENT = object()
RECORDERS = "transformers.utils.output_capturing"


def refusal(module: object, reason: str) -> ValueError:
    return ValueError(f"Megaweave cannot reproduce {type(module).__name__}: {reason}")


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _overrides(module: nn.Module, method: str) -> bool:
    # Only a look-up of the method makes compiled code notice when the instance gains its own.
    return getattr(module, method) is not None and method in module.__dict__


def has_own_code(module: nn.Module) -> bool:
    """Whether a call runs more than the forward of its class. The hooks with which transformers
    records router logits do not count, since an adopted gate does their work."""
    members = module.__dict__
    if (
        members["_forward_pre_hooks"]
        or members["_backward_hooks"]
        or members["_backward_pre_hooks"]
        or _overrides(module, "forward")
    ):
        return True
    hooks = members["_forward_hooks"]
    return bool(hooks) and any(
        getattr(hook, "__module__", None) != RECORDERS for hook in hooks.values()
    )


def without_hooks(module: nn.Module) -> Any:
    """A copy with the same tensors, in which a call of any part runs no hook, not even a global
    one."""
    double = object.__new__(type(module))
    children = {
        name: None if child is None else without_hooks(child)
        for name, child in module._modules.items()
    }
    vars(double).update(vars(module), _modules=children, _compiled_call_impl=None)
    vars(double)["_call_impl"] = double.forward
    return double


def check_plain(module: nn.Module) -> None:
    """Refuses a module unless it and all its parts are as their classes make them."""
    for path, part in module.named_modules():
        subject = f"its {path}" if path else "it"
        if parametrize.is_parametrized(part):
            raise refusal(module, f"{subject} has a parametrization")
        if has_own_code(part) or "_apply_gate" in vars(part):
            raise refusal(module, f"{subject} has a hook, or a forward of its own")


def _settings(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value) or (isinstance(value, _PLAIN) and name[0] != "_" and name != "training")
    }


class Source:
    """An adopted module as it was then. Its user may still hold it, and change it."""

    def __init__(self, module: nn.Module, skip: tuple[str, ...] = ()) -> None:
        """`skip` names children and parameters that another object follows."""
        self.module = module
        self._skip = skip
        self._parts = [
            (f"{path}.".lstrip("."), part, type(part), _settings(part), *self._members(path, part))
            for path, part in module.named_modules()
            if path.split(".")[0] not in skip
        ]

    def _members(self, path: str, part: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
        parameters = {k: v for k, v in part._parameters.items() if path or k not in self._skip}
        return dict(part._modules), parameters

    def check(self) -> bool:
        """Raises if it has changed. Returns whether one of its parts has gained a hook, or a
        forward of its own."""
        is_hooked = False
        for prefix, part, kind, settings, children, parameters in self._parts:
            members = part.__dict__
            if type(part) is not kind:
                raise self.changed(f"{prefix}__class__")
            for name, value in settings.items():
                now = members.get(name, _ABSENT)
                if now is not value and now != value:
                    raise self.changed(prefix + name)
            if hasattr(kind, "_apply_gate") and _overrides(part, "_apply_gate"):
                raise self.changed(f"{prefix}_apply_gate")
            for name, child in children.items():
                if members["_modules"].get(name) is not child:
                    raise self.changed(prefix + name)
            for name, parameter in parameters.items():
                now = members["_parameters"].get(name)
                # Moving a module to the meta device gives it up.
                if now is not parameter and (now is None or not now.is_meta):
                    raise self.changed(prefix + name)
            is_hooked = is_hooked or has_own_code(part)
        return is_hooked

    def check_plain(self) -> None:
        if self.check():
            raise self.hooked()

    def changed(self, name: str) -> ValueError:
        return refusal(self.module, f"its {name} has changed since it was adopted. Adopt it again")

    def hooked(self) -> ValueError:
        return refusal(
            self.module,
            "it has gained a hook, or a forward of its own, since it was adopted. Put that on the "
            "module that from_module made",
        )
