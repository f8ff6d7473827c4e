"""Wraps methods of other libraries that have no hook for what we need, once they are imported."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

Method = Callable[..., Any]

# By module: a class, its method, and what stands in for that.
_pending: dict[str, list[tuple[str, str, Method]]] = {}


def stands_in_for(module: str, kind: str, name: str) -> Callable[[Method], Method]:
    """The function gets the library's method, and then that method's arguments."""

    def register(function: Method) -> Method:
        _pending.setdefault(module, []).append((kind, name, function))
        wrap_imported()
        return function

    return register


def _wrap(stock: Method, function: Method) -> Method:
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(stock, *args, **kwargs)

    return method


def wrap_imported(*_: object) -> None:
    """Importing them all would take seconds. So this looks again whenever a module is put into
    another, DistributedDataParallel among them, and at each step of an optimizer."""
    if torch.compiler.is_compiling():
        return
    for module in [each for each in _pending if each in sys.modules]:
        classes = vars(sys.modules[module])
        if all(kind in classes for kind, _, _ in _pending[module]):
            for kind, name, function in _pending.pop(module):
                if hasattr(classes[kind], name):
                    setattr(classes[kind], name, _wrap(getattr(classes[kind], name), function))


register_module_module_registration_hook(wrap_imported)
register_optimizer_step_pre_hook(wrap_imported)
