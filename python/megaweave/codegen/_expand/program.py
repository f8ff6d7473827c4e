"""The loaded modules around a function: which are inlined, and who mentions a variable."""

import ast
import functools
import importlib.util
import sys
import tokenize
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from . import live
from .live import MISSING
from .scopes import bound_name
from .source import Source, Statement, parse


def _is_under(name: str, prefixes: tuple[str, ...]) -> bool:
    return any(name == prefix or name.startswith(prefix + ".") for prefix in prefixes)


class Module:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.name: str = namespace.get("__name__") or "<no module>"
        self.path: str = namespace.get("__file__") or "<no file>"

    @functools.cached_property
    def text(self) -> str:
        """Empty for a module without source."""
        try:
            if self.path.endswith(".py"):
                with tokenize.open(self.path) as file:
                    return file.read()
        except (OSError, SyntaxError, UnicodeError):
            pass
        return ""

    @functools.cached_property
    def source(self) -> Source:
        try:
            return parse(self.text)
        except (SyntaxError, ValueError):
            return parse("")

    def value(self, name: str) -> Any:
        return self.namespace.get(name, MISSING)

    def origin(self, node: ast.ImportFrom) -> str:
        """The absolute name of what `node` imports from. Empty if it leaves the package."""
        written = "." * node.level + (node.module or "")
        try:
            return importlib.util.resolve_name(written, self.namespace.get("__package__"))
        except ImportError:
            return ""

    def imported(self, node: ast.AST, alias: ast.alias) -> Any:
        """What an import statement binds, if that is loaded."""
        if isinstance(node, ast.ImportFrom):
            submodule = sys.modules.get(f"{self.origin(node)}.{alias.name}", MISSING)
            value = live.attribute(sys.modules.get(self.origin(node)), alias.name)
            return submodule if value is MISSING else value
        return sys.modules.get(alias.name if alias.asname else bound_name(alias), MISSING)

    @functools.cached_property
    def always_imports(self) -> list[str]:
        """Dotted names that importing this module loads for certain. Not all are modules."""
        found = []
        for node in self.source.tree.body:
            if isinstance(node, ast.Import):
                found += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                origin = self.origin(node)
                found += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
        return found

    def evaluate(self, node: ast.AST, statement: Statement) -> Any:
        """The value of a dotted name that passes through modules only."""
        if isinstance(node, ast.Attribute):
            return live.attribute(self.evaluate(node.value, statement), node.attr)
        if not isinstance(node, ast.Name):
            return MISSING
        for local in statement.names.local_imports:
            for alias in local.names:
                if bound_name(alias) == node.id:
                    return self.imported(local, alias)
        return self.value(node.id)


def makes_logger(module: Module, statement: Statement) -> bool:
    """A logger's factory is never inlined: it keeps what all loggers of a library share."""
    return any(live.is_shared_logger(module.value(name)) for name in statement.defined)


class Mention(NamedTuple):
    module: Module
    statement: Statement
    node: ast.AST
    deferred: bool
    binds: bool = False
    # Through a name of its own that `from ... import` made, which later rebinding does not reach.
    copied: bool = False

    @property
    def place(self) -> str:
        return f"{self.module.path}:{getattr(self.node, 'lineno', 0)}"


def _in_body(statement: Statement, node: ast.AST) -> bool:
    return any(
        (isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef) and child in parent.body)
        or (isinstance(parent, ast.Lambda) and child is parent.body)
        for parent, child in statement.names.ancestors(node)
    )


class Program:
    def __init__(self, home: str, inline: tuple[str, ...], primitives: tuple[str, ...]) -> None:
        self._inline = inline
        self._primitives = primitives
        self._packages = tuple(map(live.package_of, (home, *inline, *primitives)))
        self._modules: dict[int, Module] = {}

    def module(self, namespace: dict[str, Any]) -> Module:
        if id(namespace) not in self._modules:
            self._modules[id(namespace)] = Module(namespace)
        return self._modules[id(namespace)]

    def loaded(self, name: str) -> Module | None:
        module = sys.modules.get(name)
        return self.module(vars(module)) if isinstance(module, ModuleType) else None

    def is_primitive(self, name: str) -> bool:
        runtime = _is_under(name, ("megaweave",)) and not _is_under(name, ("megaweave.codegen",))
        return runtime or _is_under(name, self._primitives)

    def is_inlined(self, name: str) -> bool:
        return _is_under(name, self._inline) and not self.is_primitive(name)

    def is_near(self, name: str) -> bool:
        """Whether it is in a package of the function, of what is inlined or of a primitive."""
        return _is_under(name, self._packages)

    @functools.cached_property
    def _near(self) -> list[Module]:
        modules = (self.loaded(name) for name in sorted(sys.modules) if self.is_near(name))
        return list(dict.fromkeys(filter(None, modules)))

    def mentions(self, owner: Module, name: str) -> Iterator[Mention]:
        """The uses of a module's variable in the loaded modules near it, under any alias."""
        pending = [(owner, name)]
        for module, alias in pending:
            copied = (module, alias) != (owner, name)
            for statement, use in module.source.uses(alias):
                if not isinstance(use.node, ast.Global | ast.alias) and not (copied and use.binds):
                    yield Mention(module, statement, use.node, use.deferred, use.binds, copied)
            # Only a package can be imported from without being named.
            word = "" if "__path__" in module.namespace else module.name.rpartition(".")[2]
            for other in self._near:
                if alias not in other.text or not (word in other.text or "import *" in other.text):
                    continue
                for found in self._from_outside(other, module, alias):
                    if isinstance(found, Mention):
                        yield found._replace(copied=copied)
                    elif (other, found) not in pending:
                        pending.append((other, found))

    def _from_outside(self, other: Module, owner: Module, name: str) -> Iterator[Mention | str]:
        """`other`'s uses of the variable, and the global names to which it imports it."""
        for statement in other.source.statements:
            for node in statement.names.attributes.get(name, ()):
                base = other.evaluate(node.value, statement)
                if isinstance(base, ModuleType) and vars(base) is owner.namespace:
                    binds = not isinstance(node.ctx, ast.Load)
                    yield Mention(other, statement, node, _in_body(statement, node), binds)
            for each in (statement.node, *statement.names.local_imports):
                if isinstance(each, ast.ImportFrom) and self.loaded(other.origin(each)) is owner:
                    for alias in each.names:
                        if alias.name == name and each is not statement.node:
                            yield Mention(other, statement, alias, _in_body(statement, each))
                        elif alias.name == name:
                            yield bound_name(alias)
                        elif alias.name == "*" and name in other.namespace:
                            yield name
