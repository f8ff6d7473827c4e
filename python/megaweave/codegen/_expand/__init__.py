"""Expansion: `collect` finds the definitions, `state` checks them, and the rest writes them."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from . import live, naming, order, render, state
from .collect import Collector
from .graph import Step, refusal
from .program import Program


@dataclass(frozen=True)
class Expansion:
    """A module's text in two parts: sorted import statements, and the definitions after them."""

    imports: tuple[str, ...]
    source: str


def _prefixes(label: str, given: Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, str):
        raise TypeError(f"{label} must be a sequence of module names, such as ({given!r},)")
    prefixes = tuple(given)
    for prefix in prefixes:
        if not isinstance(prefix, str) or not all(map(str.isidentifier, prefix.split("."))):
            raise ValueError(f"{label} holds {prefix!r}, which is not a module's dotted name")
    return prefixes


def _homeless(function: Callable[..., Any]) -> ValueError:
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(function, "__qualname__", repr(function))
    if code is None:
        return refusal((Step(name, "<no file>", 0),), "it is not a function with Python source")
    reason = "it is not what a `def` at the top level of a module is bound to"
    if code.co_freevars:
        reason = f"it is a closure over the live values of {', '.join(code.co_freevars)}"
    return refusal((Step(name, code.co_filename, code.co_firstlineno),), reason)


def expand(
    function: Callable[..., Any],
    inline: Iterable[str] | None,
    primitives: Iterable[str],
    reserved: frozenset[str] = frozenset(),
) -> Expansion:
    """`expand_function` for a file that already uses the names in `reserved`."""
    if not callable(function):
        raise TypeError(f"expected a function, not {type(function).__name__}")
    home = live.home_of(function)
    if home is None:
        raise _homeless(function)
    namespace, name = home
    package = live.package_of(namespace.get("__name__") or "")
    inlined = (package,) if inline is None else _prefixes("inline", inline)
    program = Program(package, inlined, _prefixes("primitives", primitives))
    module = program.module(namespace)
    codes = [each.__code__ for each in live.functions_in(function)]
    code = [each for each in codes if each.co_name == name][-1]
    if code.co_freevars:
        raise _homeless(function)
    trail = (Step(name, code.co_filename, code.co_firstlineno),)

    graph = Collector(program).collect(module, name, trail)
    state.check(program, graph)
    names = naming.choose_names(graph, reserved)
    text = render.source(graph, order.ordered(graph.definitions), names)
    return Expansion(render.imports(names), text)


def expand_function(
    function: Callable[..., Any],
    inline: Iterable[str] | None = None,
    primitives: Iterable[str] = (),
) -> Expansion:
    """Copies `function`, and the functions and constants that it uses, into source of their own.

    Args:
        inline: Prefixes of the modules to copy from. By default, the function's top-level package.
        primitives: Prefixes of modules that are imported even though they are under `inline`.

    Raises:
        ValueError: If the copy might behave differently. It names the symbol, its file and line,
            and the uses that led to it.
    """
    return expand(function, inline, primitives)
