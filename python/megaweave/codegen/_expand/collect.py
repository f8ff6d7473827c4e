"""Follows names from a function, and decides for each whether it is copied or imported."""

import ast
import builtins
import contextlib
import importlib
import re
import sys
from types import ModuleType
from typing import Any, TypeGuard

from . import live
from .graph import Definition, Graph, Reference, Step, Symbol, Trail, refusal
from .live import MISSING
from .program import Mention, Module, Program, makes_logger
from .scopes import AnyImport, Function, Use
from .source import Binding, Statement

_LOOKUP = "it looks names up at run time"
_LOOKUP_BUILTINS = (globals, eval, exec, __import__)
_LOOKUP_NAMES = {
    *("__globals__", "__builtins__", "f_globals", "f_back", "_getframe", "currentframe"),
    *("import_module", "get_type_hints", "get_annotations"),
}
_MODULE_STRINGS = ("__name__", "__package__")
_MODULE_FACTS = ("__file__", "__path__", "__spec__", "__loader__", "__cached__", "__doc__")
_CHANGED = (
    "the loaded object is not what this source makes: the file has changed since it was imported, "
    "the name was patched, or a decorator discarded the function"
)


class Collector:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.graph = Graph()
        self._variables: dict[tuple[Module, str], Symbol] = {}
        self._imports: dict[tuple[str, str | None, str], Symbol] = {}
        self._statements: dict[tuple[Module, Statement], Definition] = {}
        self._following: set[tuple[Module, str]] = set()

    def collect(self, module: Module, name: str, trail: Trail) -> Graph:
        self._variables[module, name] = self._define(module, name, trail)
        # The list grows as it is read, so that every trail is a shortest one.
        for definition in self.graph.definitions:
            if definition.statement:
                self._scan(definition, definition.statement)
        return self.graph

    def _import(self, module: str, attribute: str | None, name: str, trail: Trail) -> Symbol:
        key = (module, attribute, name)
        if key not in self._imports:
            self._imports[key] = Symbol(name, module, trail, attribute)
            self.graph.symbols.append(self._imports[key])
        return self._imports[key]

    def _copy(
        self, module: Module, name: str, trail: Trail, what: Statement | Symbol | str | None
    ) -> Symbol:
        if isinstance(what, Statement):
            fresh = Definition(module, trail, what.node.lineno, statement=what)
            definition = self._statements.setdefault((module, what), fresh)
        else:
            uses = module.source.uses(name)
            line = getattr(uses[0].use.node, "lineno", 1) if uses else 1
            fresh = definition = Definition(module, trail, line, value=what)
        if definition is fresh:
            self.graph.definitions.append(definition)
        symbol = Symbol(name, module.name, trail, definition=definition)
        definition.symbols.append(symbol)
        self.graph.symbols.append(symbol)
        return symbol

    def _keep(self, module: Module, name: str, trail: Trail) -> Symbol:
        """Imports a name from the module that has it."""
        if module.source.is_rebound(name):
            reason = f"{module.name} rebinds it with `global`, and it cannot be copied from there"
            raise self._refusal(module, name, trail, reason)
        if not live.is_importable(module.name, module.namespace):
            reason = f"it has to be imported, and another process cannot import {module.name}"
            raise self._refusal(module, name, trail, reason)
        return self._import(module.name, name, name, trail)

    def _refusal(self, module: Module, name: str, trail: Trail, reason: str) -> ValueError:
        bindings = module.source.bindings(name)
        place = (module.path, bindings[-1].statement.node.lineno) if bindings else None
        return refusal(trail, reason, place)

    def _resolve(self, module: Module, name: str, trail: Trail) -> Symbol:
        key = (module, name)
        if key not in self._variables:
            if key in self._following:
                raise self._refusal(module, name, trail, "modules import it from each other")
            self._following.add(key)
            try:
                self._variables[key] = self._decide(module, name, trail)
            finally:
                self._following.remove(key)
        return self._variables[key]

    def _decide(self, module: Module, name: str, trail: Trail) -> Symbol:
        source, value = module.source, module.value(name)
        bindings, rebound = source.bindings(name), source.is_rebound(name)
        inlined = self.program.is_inlined(module.name)
        if name in _MODULE_STRINGS and not bindings and not rebound and isinstance(value, str):
            symbol = self._copy(module, name, trail, value)
            symbol.name = f"_{module.name.rpartition('.')[2]}_{name}".replace("__", "").upper()
            return symbol
        if name in _MODULE_FACTS:
            raise refusal(trail, "it describes the original module, which the copy is not part of")
        if not bindings and value is MISSING and hasattr(builtins, name):
            if rebound:
                raise refusal(trail, "it is a builtin until a function assigns it")
            return self._import("builtins", name, name, trail)
        if not bindings and rebound and inlined:
            return self._copy(module, name, trail, None)
        if value is MISSING and not rebound:
            raise self._refusal(module, name, trail, f"{module.name} does not define it")

        imported = self._through_import(module, name, trail)
        if imported and not rebound:
            return imported
        if not inlined:
            return self._keep(module, name, trail)
        if imported:
            return self._copy(module, name, trail, imported)
        if isinstance(value, type | ModuleType) and not rebound and not _is_alias(bindings):
            return self._keep(module, name, trail)
        return self._define(module, name, trail)

    def _define(self, module: Module, name: str, trail: Trail) -> Symbol:
        source, value = module.source, module.value(name)
        bindings, rebound = source.bindings(name), source.is_rebound(name)
        functions = [
            statement
            for statement, use in bindings
            if use.node is statement.node and isinstance(use.node, Function)
        ]
        for statement in functions:
            if live.made_by(value, statement.node, source, module.namespace):
                return self._copy(module, name, trail, statement)
        if not source.text:
            reason = f"{module.name} has no source that can be read"
        elif not bindings:
            reason = f"no statement of {module.name} defines it"
        elif len(functions) == len(bindings):
            reason = _CHANGED
        elif len(bindings) > 1:
            lines = ", ".join(str(each.statement.node.lineno) for each in bindings)
            reason = f"its module changes it at import (lines {lines})"
        elif isinstance(bindings[0].use.node, ast.alias):
            reason = _CHANGED
        elif bindings[0].statement.conditional:
            reason = "it is assigned only under a condition"
        elif not _is_plain_assignment(node := bindings[0].statement.node):
            reason = "it is not defined by a plain assignment"
        elif (
            isinstance(bindings[0].statement.names.parents[bindings[0].use.node], type(node))
            and live.contradicts(value, node.value)
            and not any(each.binds for each in self._others(module, name, bindings[0].statement))
        ):
            reason = "its value is not its initialiser's: it was patched, or the file has changed"
        else:
            return self._copy(module, name, trail, bindings[0].statement)
        if rebound and functions:
            reason = "it is a function that has been rebound through `global`"
        raise self._refusal(module, name, trail, reason)

    def _others(self, module: Module, name: str, own: Statement) -> list[Mention]:
        return [each for each in self.program.mentions(module, name) if each.statement is not own]

    def _live_import(self, module: Module, name: str) -> tuple[AnyImport, ast.alias] | None:
        """The import that gave the name its value."""
        source, value = module.source, module.value(name)
        bindings = source.bindings(name)
        settled = max((s.index for s, _ in bindings if not s.conditional), default=0)
        every = sorted([*bindings, *source.bindings("*")], key=lambda each: -each.statement.index)
        for statement, use in every:
            node, alias = statement.node, use.node
            if statement.index < settled or not isinstance(node, AnyImport):
                continue
            assert isinstance(alias, ast.alias)
            origin = self.program.loaded(module.origin(node)) if _is_from(node) else None
            if alias.name == "*":
                exported = origin.value("__all__") if origin else ()
                if name.startswith("_") if exported is MISSING else name not in exported:
                    continue
                alias = ast.alias(name)
            current = module.imported(node, alias)
            drifts = source.is_rebound(name) or (origin and origin.source.is_rebound(alias.name))
            sure = drifts and len(bindings) <= 1 and not statement.conditional
            if current is value or (sure and current is not MISSING):
                return node, alias
        return None

    def _through_import(self, module: Module, name: str, trail: Trail) -> Symbol | None:
        found = self._live_import(module, name)
        if found is None:
            return None
        node, alias = found
        if isinstance(node, ast.Import):
            symbol = self._import(alias.name if alias.asname else name, None, name, trail)
            if not alias.asname:
                symbol.submodules.update(
                    each.name
                    for other in module.source.tree.body
                    if isinstance(other, ast.Import)
                    for each in other.names
                    if not each.asname and each.name.startswith(name + ".")
                )
            return symbol
        origin = module.origin(node)
        target = self._inside(origin, alias.name, trail)
        if target is None:
            return self._import(origin, alias.name, name, trail)
        owner = self.program.loaded(origin)
        if owner and owner.source.is_rebound(alias.name) and not module.source.is_rebound(name):
            # The import made a second variable, which keeps the first value.
            return self._copy(module, name, trail, target)
        return target

    def _inside(self, origin: str, name: str, trail: Trail) -> Symbol | None:
        """The symbol for `origin.name`, or None if that is simply left where it is."""
        owner = self.program.loaded(origin)
        if owner is None or self.program.is_primitive(origin):
            return None
        value = live.attribute(sys.modules[origin], name)
        if isinstance(value, type | ModuleType) and not owner.source.is_rebound(name):
            return None
        inlined = self.program.is_inlined(origin)
        if inlined and (owner.source.bindings(name) or owner.source.is_rebound(name)):
            return self._resolve(owner, name, trail)
        home = live.home_of(value)
        if home and self.program.is_inlined((module := self.program.module(home[0])).name):
            return self._resolve(module, home[1], trail)
        if inlined and name in _MODULE_FACTS + _MODULE_STRINGS:
            return None
        return self._resolve(owner, name, trail) if inlined and value is not MISSING else None

    def _scan(self, definition: Definition, statement: Statement) -> None:
        module = definition.module

        def trail_to(name: str, node: Any) -> Trail:
            return (*definition.trail, Step(name, module.path, node.lineno))

        for name, nodes in statement.names.attributes.items():
            for node in nodes:
                base = module.evaluate(node.value, statement) if name == "modules" else None
                if name in _LOOKUP_NAMES or base is sys:
                    raise refusal(trail_to(ast.unparse(node), node), _LOOKUP)
        for use in statement.names.uses:
            if not _is_inert(use, module, statement):
                reference = self._reference(module, statement, use, trail_to(use.name, use.node))
                if use.binds and not use.deferred and reference.symbol.definition is not definition:
                    raise definition.refusal(f"its statement also binds {use.name}")
                definition.references.append(reference)
        for local in statement.names.local_imports:
            for alias in local.names:
                symbol = self._local_import(module, local, alias, trail_to(alias.name, local))
                if symbol:
                    definition.references.append(Reference(symbol, alias, "", deferred=True))

    def _local_import(
        self, module: Module, node: AnyImport, alias: ast.alias, trail: Trail
    ) -> Symbol | None:
        origin = module.origin(node) if isinstance(node, ast.ImportFrom) else alias.name
        if not origin:
            raise refusal(trail, "its relative import leaves the package")
        if alias.name in _LOOKUP_NAMES or (origin, alias.name) == ("sys", "modules"):
            raise refusal(trail, _LOOKUP)
        if self.program.is_near(origin):
            # If this fails, the statement stays, and fails in the copy as it does in the original.
            with contextlib.suppress(Exception):
                loaded = importlib.import_module(origin)
                if _is_from(node) and not hasattr(loaded, alias.name):
                    importlib.import_module(f"{origin}.{alias.name}")
        symbol = self._inside(origin, alias.name, trail) if _is_from(node) else None
        if symbol is None or symbol.definition is None:
            self._note_kept(module.imported(node, alias), origin, alias.name, trail)
            return None
        return symbol

    def _reference(self, module: Module, statement: Statement, use: Use, trail: Trail) -> Reference:
        name, node = use.name, use.node
        if use.mangled:
            raise refusal(trail, "Python mangles this name inside a class")
        if not isinstance(node, ast.Name | ast.Global) and node is not statement.node:
            raise refusal(trail, "a global can be bound only by an assignment, `for` or `with`")
        pinned = use.ambiguous or _is_spelled_out(module, statement, node)
        reference = None
        bindings = module.source.bindings(name)
        if bindings and not use.deferred and not use.binds:
            if bindings[0].statement.index >= statement.index and hasattr(builtins, name):
                builtin = self._import("builtins", name, name, trail)
                reference = Reference(builtin, node, name, False, pinned)
            elif bindings[-1].statement.index >= statement.index and not _is_one_module(bindings):
                raise self._refusal(module, name, trail, "it is bound again after this use")

        value = module.value(name) if reference is None else MISSING
        value = getattr(builtins, name, MISSING) if value is MISSING else value
        owner, last = module.name, name
        submodules = []
        chain = [] if module.source.is_rebound(name) else statement.names.chain(node)
        for link in chain:
            if not isinstance(value, ModuleType):
                break
            parent, owner, last = value, value.__name__, link.attr
            value = live.attribute(parent, last)
            if value is sys.modules.get(f"{owner}.{last}", None) and value is not None:
                submodules.append((owner, f"{owner}.{last}"))
            elif not pinned and self._may_replace(module, statement, link, owner):
                step = Step(ast.unparse(link), *trail[-1][1:])
                target = self._inside(owner, last, (*trail[:-1], step))
                if target and target.definition:
                    return Reference(target, link, "", use.deferred)

        if any(value is each for each in (*_LOOKUP_BUILTINS, sys.modules, vars(builtins))) or (
            callable(value) and getattr(value, "__name__", None) in _LOOKUP_NAMES
        ):
            raise refusal(trail, _LOOKUP)
        if reference:
            return reference
        found = self._live_import(module, name) if makes_logger(module, statement) else None
        if found and _is_from(found[0]) and callable(value):
            symbol = self._import(module.origin(found[0]), found[1].name, name, trail)
        else:
            symbol = self._resolve(module, name, trail)
        if symbol.definition is None:
            if symbol.module != "builtins" or chain:
                self._note_kept(value, owner if chain else symbol.module, last, trail)
            # Some other module may have been the one to load them.
            for parent_name, child in submodules:
                package = self.program.loaded(parent_name)
                loads = package.always_imports if package else []
                if not any(f"{each}.".startswith(f"{child}.") for each in loads):
                    symbol.submodules.add(child)
        return Reference(symbol, node, name, use.deferred, pinned)

    def _may_replace(
        self, module: Module, statement: Statement, link: ast.Attribute, origin: str
    ) -> bool:
        """Whether `module.name` can become the plain name of a copy."""
        owner = self.program.loaded(origin)
        if owner is None or not self.program.is_near(origin):
            return False
        # In a pattern, a plain name would capture.
        if any(isinstance(each, ast.pattern) for each, _ in statement.names.ancestors(link)):
            return False
        if not isinstance(link.ctx, ast.Load) or makes_logger(module, statement):
            return False
        return not any(
            each.binds and isinstance(each.node, ast.Attribute)
            for each in self.program.mentions(owner, link.attr)
        )

    def _note_kept(self, value: object, owner: str, name: str, trail: Trail) -> None:
        graph = self.graph
        graph.kept_variables.add((owner, name))
        graph.kept_origins.setdefault(owner, trail)
        if isinstance(value, ModuleType):
            graph.kept_modules.add(value.__name__)
            graph.kept_origins.setdefault(value.__name__, trail)
        elif callable(value) or (value is not MISSING and not live.is_stateless(value)):
            graph.kept_objects[id(value)] = value
            if callable(value):
                graph.kept_origins.setdefault(getattr(value, "__module__", None) or owner, trail)


def _is_from(node: ast.AST) -> TypeGuard[ast.ImportFrom]:
    return isinstance(node, ast.ImportFrom)


def _is_one_module(bindings: list[Binding]) -> bool:
    """`import a.b` and `import a.c` bind the same thing."""
    return all(
        isinstance(statement.node, ast.Import) and not getattr(use.node, "asname", None)
        for statement, use in bindings
    )


def _is_plain_assignment(node: ast.AST) -> bool:
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return False
    return not any(
        isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store)
        for part in ast.walk(node)
    )


def _is_alias(bindings: list[Binding]) -> bool:
    """Whether it is another name for a class or a module, and does not make one."""
    if len(bindings) != 1 or bindings[0].statement.conditional:
        return False
    node = bindings[0].statement.node
    return _is_plain_assignment(node) and isinstance(node.value, ast.Name | ast.Attribute)


def _is_inert(use: Use, module: Module, statement: Statement) -> bool:
    """Whether the copy works without the global that `use` names."""
    known = use.name in module.namespace or hasattr(builtins, use.name)
    if use.in_annotation and module.source.postpones_annotations:
        # Only a decorator would evaluate it.
        owners = statement.names.ancestors(use.node)
        decorated = any(getattr(owner, "decorator_list", None) for owner, _ in owners)
        return not (known and decorated)
    lazy = use.in_annotation and sys.version_info >= (3, 14)
    return not known and (lazy or (use.ambiguous and not module.source.is_rebound(use.name)))


def _is_spelled_out(module: Module, statement: Statement, node: ast.AST) -> bool:
    """Whether it is in `f"{name=}"`, or in an f-string whose places the parser reports wrongly."""
    text = module.source.text
    for parent, child in statement.names.ancestors(node):
        if isinstance(parent, ast.FormattedValue) and isinstance(node, ast.Name):
            try:
                start, end = module.source.span(node)
                after = module.source.span(child)[1]
            except IndexError:
                return True
            if text[start:end] != node.id or re.compile(r"[\s)]*=").match(text, after):
                return True
    return False
