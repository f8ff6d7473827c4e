"""What the running process knows. It settles what a name is, and never supplies a value."""

import ast
import contextlib
import enum
import functools
import logging
import re
import sys
import types
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from .scopes import Function
from .source import Source

MISSING: Any = object()

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_FIXED = (type, ModuleType, enum.Enum, re.Pattern, types.GenericAlias, types.UnionType)
_VALUE_MODULES = ("datetime", "fractions", "operator", "pathlib", "typing", "_struct")
_VALUE_TYPES = ("decimal.Decimal", "torch.device", "torch.dtype", "torch.Size")
_CONTAINERS = (list, tuple, set, frozenset, deque)
_ARRAY_PACKAGES = ("numpy", "torch")
# Special methods that no expression runs, or that dataclasses write.
_PASSIVE_METHODS = {
    *("__init__", "__post_init__", "__new__", "__del__", "__call__", "__eq__", "__hash__"),
    *("__repr__", "__setattr__", "__delattr__", "__replace__", "__getstate__", "__setstate__"),
    *("__getnewargs__", "__reduce__", "__annotate_func__"),
}


def package_of(name: str) -> str:
    return name.partition(".")[0]


def attribute(owner: object, name: str) -> Any:
    """A module's attribute, or MISSING. A lazy module may import something to answer."""
    if isinstance(owner, ModuleType):
        with contextlib.suppress(AttributeError, ImportError):
            return getattr(owner, name)
    return MISSING


def is_shared_logger(value: object) -> bool:
    """Whether asking for its name again gives the same object."""
    return isinstance(value, logging.Logger) and (
        value is logging.root or logging.root.manager.loggerDict.get(value.name) is value
    )


def is_stateless(value: object) -> bool:
    """Whether an equal object made by the same source is as good as this one."""
    kind = type(value)
    if isinstance(value, tuple | frozenset):
        return all(map(is_stateless, value))
    if isinstance(value, FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return not value.__closure__ and is_stateless(defaults)
    if isinstance(value, types.BuiltinFunctionType | types.MethodType):
        return is_stateless(value.__self__)
    if isinstance(value, functools.partial):
        return is_stateless((value.func, *value.args, *value.keywords.values()))
    return (
        kind in _SCALARS
        or isinstance(value, _FIXED)
        or is_shared_logger(value)
        or package_of(kind.__module__) in _VALUE_MODULES
        or f"{kind.__module__}.{kind.__name__}" in _VALUE_TYPES
    )


def is_flat(value: object) -> bool:
    """Whether it is a plain container, from which nothing with state can be taken."""
    if isinstance(value, dict | types.MappingProxyType):
        return not hasattr(value, "__missing__") and is_stateless((*value, *value.values()))
    return isinstance(value, _CONTAINERS) and is_stateless(tuple(value))


def _has_reading_code(kind: type) -> bool:
    return package_of(kind.__module__) not in _ARRAY_PACKAGES and any(
        isinstance(member, property | functools.cached_property)
        if not name.startswith("__")
        else isinstance(member, FunctionType) and name not in _PASSIVE_METHODS
        for name, member in vars(kind).items()
    )


def reacts(value: object) -> bool:
    """Whether iterating it, indexing it or asking for an attribute may change it or a part."""
    pending, seen = [value], {id(value)}
    for each in pending:
        if is_stateless(each) or isinstance(each, FunctionType):
            continue
        kind = type(each)
        if hasattr(kind, "__next__") or hasattr(kind, "__missing__"):
            return True
        if any(map(_has_reading_code, kind.__mro__)):
            return True
        parts = [*getattr(each, "__dict__", {}).values()]
        parts += [getattr(each, name, None) for name in getattr(kind, "__slots__", ())]
        if isinstance(each, dict | types.MappingProxyType):
            parts += [*each, *each.values()]
        elif isinstance(each, _CONTAINERS):
            parts += each
        pending += [part for part in parts if id(part) not in seen]
        seen.update(map(id, parts))
    return False


def literal(node: ast.AST | None) -> Any:
    try:
        return ast.literal_eval(node) if isinstance(node, ast.expr) else MISSING
    except (ValueError, TypeError):
        return MISSING


def equals_literal(value: object, written: object) -> bool:
    """Compares without `==`, which a tensor in `value` would answer with a tensor."""
    if type(value) is not type(written):
        return False
    if isinstance(value, dict) and isinstance(written, dict):
        return equals_literal(list(value.items()), list(written.items()))
    if isinstance(value, list | tuple) and isinstance(written, list | tuple):
        return len(value) == len(written) and all(map(equals_literal, value, written))
    return written is not MISSING and value == written


def contradicts(value: object, node: ast.AST | None) -> bool:
    """Whether `node` is an immutable literal, and `value` is something else."""
    written = literal(node)
    return is_stateless(written) and not equals_literal(value, written)


def functions_in(value: object) -> Iterator[FunctionType]:
    """`value` if it is a function, and the functions that it wraps as a decorator's result."""
    pending = deque([value])
    seen: set[int] = set()
    while pending and len(seen) < 200:
        each = pending.popleft()
        if id(each) in seen or not callable(each) or isinstance(each, type):
            continue
        seen.add(id(each))
        pending.extend(getattr(each, "__dict__", {}).values())
        if isinstance(each, functools.partial):
            pending.extend((each.func, *each.args))
        if isinstance(each, FunctionType):
            yield each
            for cell in each.__closure__ or ():
                with contextlib.suppress(ValueError):
                    pending.append(cell.cell_contents)


def home_of(value: object) -> tuple[dict[str, Any], str] | None:
    """The globals and the name under which a top-level `def` made `value`."""
    for function in functions_in(value):
        if function.__globals__.get(function.__code__.co_name, MISSING) is value:
            return function.__globals__, function.__code__.co_name
    return None


def made_by(value: object, node: Function, source: Source, namespace: dict[str, Any]) -> bool:
    """Whether `value` came from this very `def`, as the file now has it."""
    candidates = functions_in(value) if node.decorator_list else [value]
    lines = range(source.first_line(node), node.lineno + 1)
    for function in candidates:
        if not isinstance(function, FunctionType) or function.__globals__ is not namespace:
            continue
        code = function.__code__
        if code.co_name == node.name and code.co_firstlineno in lines:
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            written = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
            return (
                code in source.compiled.co_consts
                and len(defaults) == len(written)
                and not any(map(contradicts, defaults, written))
            )
    return False


def has_plain_decorators(value: object) -> bool:
    """Whether all its wrappers are known to keep no state but a cache, and to ignore its name."""
    while hasattr(value, "__wrapped__"):
        owner = value.__globals__["__name__"] if isinstance(value, FunctionType) else ""
        if not is_cache(value) and package_of(owner) not in ("contextlib", "torch"):
            return False
        value = value.__wrapped__
        if not hasattr(value, "__wrapped__"):
            return is_stateless(value)
    return False


def is_cache(value: object) -> bool:
    return isinstance(value, functools._lru_cache_wrapper)


def is_importable(name: str, namespace: dict[str, Any]) -> bool:
    """Whether an import statement finds this module in another process with the same path."""
    if name == "__main__" or getattr(sys.modules.get(name), "__dict__", None) is not namespace:
        return False
    top = package_of(name)
    return any(finder.find_spec(top, None) for finder in sys.meta_path)
