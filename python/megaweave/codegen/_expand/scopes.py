"""Finds the global names of one top-level statement, by Python's rules of scope."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef
AnyImport = ast.Import | ast.ImportFrom
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass(eq=False)
class Use:
    """One occurrence of a global name: a Name, a `global`, or another node that binds it."""

    name: str
    node: ast.AST
    binds: bool
    # In a function's body, so not evaluated with the statement itself.
    deferred: bool
    in_annotation: bool
    # A class body also binds the name, and reads the global only until it has.
    ambiguous: bool = False
    # Python prefixes the name with that of a class.
    mangled: bool = False


@dataclass(eq=False)
class _Scope:
    kind: str
    parent: "_Scope | None" = None
    bound: set[str] = field(default_factory=set)
    declared_global: set[str] = field(default_factory=set)
    declared_nonlocal: set[str] = field(default_factory=set)

    def chain(self) -> list["_Scope"]:
        return [self, *self.parent.chain()] if self.parent else [self]


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


class Names:
    """The names of a statement. A set's order must never reach the output."""

    def __init__(self, statement: ast.AST) -> None:
        self.uses: list[Use] = []
        self.locals: set[str] = set()
        self.local_imports: list[AnyImport] = []
        self.annotations: list[ast.expr] = []
        self.attributes: dict[str, list[ast.Attribute]] = {}
        self.parents: dict[ast.AST, ast.AST] = {}
        self._seen: list[tuple[str, ast.AST, bool, _Scope, bool]] = []
        self._in_annotation = False

        for node in ast.walk(statement):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.Attribute):
                self.attributes.setdefault(node.attr, []).append(node)
        self._visit(statement, _Scope("module"))
        for seen in self._seen:
            self._classify(*seen)
        self._seen.clear()

    def ancestors(self, node: ast.AST) -> Iterable[tuple[ast.AST, ast.AST]]:
        """Each parent, with its child on the way up from `node`."""
        while node in self.parents:
            yield self.parents[node], node
            node = self.parents[node]

    def chain(self, node: ast.AST) -> list[ast.Attribute]:
        """For `a` in `a.b.c`, the nodes of `a.b` and `a.b.c`."""
        found = []
        while isinstance(parent := self.parents.get(node), ast.Attribute):
            found.append(parent)
            node = parent
        return found

    def _classify(self, name: str, node: ast.AST, binds: bool, scope: _Scope, noted: bool) -> None:
        chain = scope.chain()
        use = Use(name, node, binds, any(each.kind == "function" for each in chain), noted)
        for each in chain[:-1]:
            if each.kind == "class" and each is not scope:
                if name == "__class__":
                    return
            elif name in each.declared_global:
                break
            elif name in each.declared_nonlocal:
                return
            elif name in each.bound:
                parent = self.parents.get(node)
                updates = isinstance(parent, ast.AugAssign) and parent.target is node
                if each.kind != "class" or (binds and not updates):
                    return
                use.ambiguous, use.binds = True, False
                break
        if scope.kind == "class" and name in ("__module__", "__qualname__"):
            return
        private = name.startswith("__") and not name.endswith("__")
        use.mangled = private and any(each.kind == "class" for each in chain)
        self.uses.append(use)

    def _note(self, name: str, node: ast.AST, scope: _Scope, binds: bool = True) -> None:
        if binds and scope.parent:
            scope.bound.add(name)
            self.locals.add(name)
        self._seen.append((name, node, binds, scope, self._in_annotation))

    def _all(self, nodes: Iterable[ast.AST | None], scope: _Scope) -> None:
        for node in nodes:
            if node is not None:
                self._visit(node, scope)

    def _annotation(self, node: ast.expr | None, scope: _Scope) -> None:
        if node is not None:
            self.annotations.append(node)
            before, self._in_annotation = self._in_annotation, True
            self._visit(node, scope)
            self._in_annotation = before

    def _type_parameters(self, node: ast.AST, scope: _Scope) -> _Scope:
        parameters = getattr(node, "type_params", ())
        if parameters:
            scope = _Scope("type parameters", scope)
        for parameter in parameters:
            self._note(parameter.name, parameter, scope)
            self._all(ast.iter_child_nodes(parameter), scope)
        return scope

    def _function(self, node: Function | ast.Lambda, scope: _Scope) -> None:
        given = node.args
        every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
        parameters = [parameter for parameter in every if parameter]
        self._all((*given.defaults, *given.kw_defaults), scope)
        if not isinstance(node, ast.Lambda):
            self._all(node.decorator_list, scope)
            self._note(node.name, node, scope)
            scope = self._type_parameters(node, scope)
            for annotation in (*(parameter.annotation for parameter in parameters), node.returns):
                self._annotation(annotation, scope)
        inner = _Scope("function", scope)
        for parameter in parameters:
            self._note(parameter.arg, parameter, inner)
        self._all([node.body] if isinstance(node, ast.Lambda) else node.body, inner)

    def _comprehension(self, node: _Comprehension, scope: _Scope) -> None:
        inner = _Scope("comprehension", scope)
        for index, generator in enumerate(node.generators):
            self._visit(generator.iter, inner if index else scope)
            self._all((generator.target, *generator.ifs), inner)
        self._all((node.key, node.value) if isinstance(node, ast.DictComp) else [node.elt], inner)

    def _visit(self, node: ast.AST, scope: _Scope) -> None:
        match node:
            case ast.Name():
                self._note(node.id, node, scope, not isinstance(node.ctx, ast.Load))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                self._function(node, scope)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                self._comprehension(node, scope)
            case ast.ClassDef():
                self._all(node.decorator_list, scope)
                self._note(node.name, node, scope)
                scope = self._type_parameters(node, scope)
                self._all((*node.bases, *node.keywords), scope)
                self._all(node.body, _Scope("class", scope))
            case ast.NamedExpr():
                self._visit(node.value, scope)
                owner = next(each for each in scope.chain() if each.kind != "comprehension")
                self._visit(node.target, owner)
            case ast.AnnAssign():
                if scope.kind != "function":
                    self._annotation(node.annotation, scope)
                if node.value or scope.parent:
                    self._all((node.value, node.target), scope)
            case ast.Global():
                scope.declared_global.update(node.names)
                for name in node.names:
                    self._note(name, node, scope, binds=False)
            case ast.Nonlocal():
                scope.declared_nonlocal.update(node.names)
            case ast.Import() | ast.ImportFrom():
                if scope.parent:
                    self.local_imports.append(node)
                for alias in node.names:
                    self._note(bound_name(alias), alias, scope)
            case _:
                if isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
                    self._note(node.name, node, scope)
                if isinstance(node, ast.MatchMapping) and node.rest:
                    self._note(node.rest, node, scope)
                self._all(ast.iter_child_nodes(node), scope)
