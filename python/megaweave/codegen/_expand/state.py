"""Refuses state that a copy would split in two, or would start from another value."""

import ast
import builtins
import enum
from collections.abc import Iterator
from types import ModuleType

from . import live
from .graph import Definition, Graph, refusal
from .program import Mention, Module, Program, makes_logger
from .scopes import Function
from .source import Statement


class Effect(enum.Enum):
    READS = enum.auto()
    # Hands the object, or a part of it, to code that might change it or compare its identity.
    EXPOSES = enum.auto()
    # Iterates it, indexes it or the like, which may run code that changes it then and there.
    OPERATES = enum.auto()
    WRITES = enum.auto()


_READING_METHODS = {"get", "items", "keys", "values", "index", "count", "copy", "union"}
_WRITING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("popleft", "register", "remove", "reverse", "setdefault", "sort", "update"),
}
_LOGGING_METHODS = {"debug", "info", "warning", "error", "exception", "critical", "log"}
_READING_CALLS = {
    *("all", "any", "dict", "enumerate", "frozenset", "join", "list", "max", "min", "repr"),
    *("reversed", "set", "sorted", "str", "sum", "tuple", "zip"),
}
_HOLDING_CALLS = {"partial", "staticmethod", "property", "wraps"}
_ANNOTATED_VALUES = ("bool", "int", "float", "str")


def _called(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _only_holds(statement: Statement, node: ast.AST) -> bool:
    """Whether the expression around `node` takes the object as it is, without looking inside."""
    for parent, child in statement.names.ancestors(node):
        match parent:
            case ast.List() | ast.Tuple() | ast.Set():
                continue
            case ast.Dict() if (None, child) not in [*zip(parent.keys, parent.values, strict=True)]:
                continue
            case ast.Assign():
                return not any(isinstance(each, ast.List | ast.Tuple) for each in parent.targets)
            case ast.Compare():
                return all(isinstance(each, ast.Is | ast.IsNot) for each in parent.ops)
            case ast.Call():
                return _called(parent) not in ("len", "bool")
            case ast.keyword():
                return parent.arg is not None
        return isinstance(parent, ast.AnnAssign | ast.Return | ast.arguments | Function)
    return True


def _effect(statement: Statement, node: ast.AST, value: object) -> Effect:
    """What the expression around `node` may do to the object `value`."""
    parents = statement.names.parents
    top = node
    while isinstance(up := parents.get(top), ast.Attribute | ast.Subscript) and up.value is top:
        top = up
        if not isinstance(up.ctx, ast.Load):
            return Effect.WRITES
    flat, stateless = live.is_flat(value), live.is_stateless(value)
    if isinstance(top, ast.Attribute) and top is not node and getattr(up, "func", None) is top:
        if (flat and top.attr in _READING_METHODS) or top.attr in _LOGGING_METHODS:
            return Effect.READS
        discarded = up is not None and isinstance(parents.get(up), ast.Expr)
        if discarded or top.attr in _WRITING_METHODS:
            return Effect.WRITES
        return Effect.READS if stateless else Effect.EXPOSES
    if not (flat or stateless):
        # A comprehension's body gets the elements, as a called function would.
        is_walked = any(
            isinstance(parent, ast.comprehension) and child is parent.iter
            for parent, child in statement.names.ancestors(node)
        )
        if is_walked or (not _only_holds(statement, node) and live.reacts(value)):
            return Effect.OPERATES
    match up:
        case _ if stateless:
            reads = True
        case ast.Compare():
            others = [up.left, *up.comparators]
            with_none = any(live.literal(each) is None for each in others)
            membership = top is not up.left and isinstance(up.ops[0], ast.In | ast.NotIn)
            reads = with_none or membership or flat
        case ast.If() | ast.While() | ast.UnaryOp() | ast.FormattedValue():
            reads = True
        case ast.Call() if _called(up) in ("len", "bool", "isinstance"):
            reads = True
        case _ if top is not node:
            reads = flat and isinstance(parents[node], ast.Subscript)
        case ast.Call():
            reads = flat and _called(up) in _READING_CALLS
        case ast.For() | ast.comprehension() | ast.Starred() | ast.keyword(arg=None):
            reads = flat
        case ast.Dict():
            unpacked = [each for key, each in zip(up.keys, up.values, strict=True) if key is None]
            reads = flat and top in unpacked
        case ast.BinOp():
            reads = flat or not isinstance(value, list | tuple | dict)
        case _:
            reads = False
    return Effect.READS if reads else Effect.EXPOSES


def runs_at_import(statement: Statement, node: ast.AST, deferred: bool) -> bool:
    """Whether importing may call what `node` names, or hand it to code that uses it."""
    if deferred and isinstance(statement.node, Function | ast.ClassDef):
        return False
    for parent, child in statement.names.ancestors(node):
        if isinstance(parent, ast.Call):
            if _called(parent) == "expand_function":
                return False
            if child is parent.func or _called(parent) not in _HOLDING_CALLS:
                return not deferred or child is parent.func or _called(parent) != "defaultdict"
        elif child in (*getattr(parent, "decorator_list", ()), *getattr(parent, "bases", ())):
            return True
    return False


def _runs(mention: Mention) -> bool:
    return runs_at_import(mention.statement, mention.node, mention.deferred)


def _reach(module: Module, statement: Statement, names: list[str]) -> Iterator[Statement]:
    """The definitions in `module` that calling `names` from `statement` may lead to."""
    seen = [statement]
    pending = list(names)
    for name in pending:
        for found, _ in module.source.bindings(name):
            if found not in seen:
                seen.append(found)
                pending += [use.name for use in found.names.uses]
                yield found


class _Checker:
    def __init__(self, program: Program, graph: Graph) -> None:
        self.program = program
        self.graph = graph
        self.copied = {(each.module, each.statement) for each in graph.definitions}

    def callers(self, module: Module, statement: Statement) -> Iterator[Mention]:
        """The mentions of what `statement` defines, of what those define, and so on."""
        pending = [(module, statement)]
        seen = set(pending)
        for owner, current in pending:
            for name in current.defined:
                for mention in self.program.mentions(owner, name):
                    if not mention.binds:
                        yield mention
                        if (key := (mention.module, mention.statement)) not in seen:
                            seen.add(key)
                            pending.append(key)

    def is_kept(self, module: Module, names: list[str]) -> bool:
        """Whether the expansion uses the original of one of these variables."""
        graph = self.graph
        return any(f"{module.name}.".startswith(f"{each}.") for each in graph.kept_modules) or any(
            (module.name, name) in graph.kept_variables
            or id(module.value(name)) in graph.kept_objects
            for name in names
        )

    def kept_user(self, mention: Mention) -> Mention | None:
        """Imported code through which the expansion may reach `mention` in the original."""
        if self.is_kept(mention.module, mention.statement.defined):
            return mention
        if not (self.graph.kept_objects or self.graph.kept_modules):
            return None
        for caller in self.callers(mention.module, mention.statement):
            if self.is_kept(caller.module, caller.statement.defined):
                return caller
        return None

    def touches(self, module: Module, name: str) -> list[tuple[Mention, Effect]]:
        """All uses of a variable, and of the variables that were assigned its object or a part."""
        found = []
        pending = [(module, name)]
        for owner, alias in pending:
            value = owner.value(alias)
            for mention in self.program.mentions(owner, alias):
                statement = mention.statement
                is_alias = (owner, alias) != (module, name)
                if mention.binds:
                    updates = isinstance(statement.names.parents.get(mention.node), ast.AugAssign)
                    # Which of a module's own bindings holds was settled when it was collected.
                    settled = mention.module is module and not mention.deferred
                    if updates or not (settled or is_alias):
                        found.append((mention, Effect.WRITES))
                    continue
                effect = _effect(statement, mention.node, value)
                if effect is Effect.READS and mention.copied and live.is_stateless(value):
                    continue
                assigns = isinstance(statement.node, ast.Assign | ast.AnnAssign)
                if effect is Effect.EXPOSES and assigns and not mention.deferred:
                    targets = [(mention.module, each) for each in statement.defined]
                    pending += [each for each in targets if each not in pending]
                    if targets and not _runs(mention):
                        effect = Effect.READS
                found.append((mention, effect))
        return found

    def check_variable(self, definition: Definition, name: str) -> None:
        module, own = definition.module, definition.statement
        value = module.value(name)
        touches = self.touches(module, name)
        if own and isinstance(own.node, Function):
            # A call changes a function's own state, if it has any.
            harmless = Effect.EXPOSES if _has_state(own.node, value) else Effect.READS
            touches = [(each, e if e is Effect.WRITES else harmless) for each, e in touches]
        changes = [(mention, effect) for mention, effect in touches if effect is not Effect.READS]
        written = live.literal(getattr(own.node, "value", None)) if own else live.MISSING
        intact = live.equals_literal(value, written)
        for mention, effect in changes:
            for runner in self._runners(mention, effect):
                replayed = (runner.module, runner.statement) in self.copied
                harmless_call = callable(value) and replayed and live.is_cache(value)
                unchanged = intact and (replayed or mention.deferred or effect is Effect.OPERATES)
                if effect is Effect.WRITES or not (unchanged or harmless_call):
                    verb = "changes" if effect is Effect.WRITES else "may change"
                    raise definition.refusal(f"{runner.place} {verb} {name} at import")

        rebound = any(mention.binds for mention, _ in changes)
        if not changes or (live.is_shared_logger(value) and not rebound):
            return
        if self.is_kept(module, [name]):
            raise definition.refusal(f"{name} is state, and is also reached through an import")
        for mention, _ in touches:
            is_class = isinstance(mention.statement.node, ast.ClassDef)
            stays = is_class or not self.program.is_inlined(mention.module.name)
            direct = stays and not callable(value) and (mention.deferred or is_class)
            if user := mention if direct else self.kept_user(mention):
                who = ", ".join(user.statement.defined) or user.module.name
                raise definition.refusal(
                    f"{name} is state that it shares with {who} ({user.place}), which is not copied"
                )

    def _runners(self, mention: Mention, effect: Effect) -> Iterator[Mention]:
        """The places from which importing may get to `mention`."""
        module, statement = mention.module, mention.statement
        holds = isinstance(statement.node, Function | ast.ClassDef | ast.Assign | ast.AnnAssign)
        if _runs(mention) or not (mention.deferred or (holds and effect is Effect.EXPOSES)):
            yield mention
            return
        if isinstance(node := statement.node, Function) and node.decorator_list:
            inner = live.functions_in(module.value(node.name))
            if not any(function.__code__.co_name == node.name for function in inner):
                yield mention
        yield from filter(_runs, self.callers(module, statement))

    def check_order(self, definition: Definition, statement: Statement) -> None:
        """Code that an initialiser calls must have seen the bindings that are now in force."""
        module = definition.module
        uses = statement.names.uses
        called = [use.name for use in uses if runs_at_import(statement, use.node, use.deferred)]
        for reached in _reach(module, statement, called):
            for use in reached.names.uses:
                places = [each.statement.index for each in module.source.bindings(use.name)]
                earlier = len(places) > 1 or hasattr(builtins, use.name)
                if places and earlier and places[-1] > statement.index > reached.index:
                    raise definition.refusal(
                        f"it runs code that uses {use.name}, which is bound later"
                    )

    def check_imported_state(self, module: Module, contributes: bool) -> None:
        """What importing `module` does to other modules does not happen in the expansion."""
        origins = self.graph.kept_origins
        for statement in module.source.statements:
            replayed = (module, statement) in self.copied
            # If the expansion imports the module, only what then happens twice matters.
            if module.name in origins and not replayed:
                continue
            uses = statement.names.uses
            run = [use.name for use in uses if runs_at_import(statement, use.node, use.deferred)]
            if makes_logger(module, statement):
                continue
            for part in (statement, *_reach(module, statement, run)):
                if isinstance(part.node, ast.ClassDef) and part is not statement:
                    continue
                for use in part.names.uses:
                    if use.deferred == (part is statement) or use.binds:
                        continue
                    target = self._changed_module(module, part, use.node, replayed)
                    if target in origins and (contributes or self.program.is_near(target)):
                        place = f"{module.path}:{statement.node.lineno}"
                        reason = f"{place} changes the state of {target} at import"
                        raise refusal(origins[target], reason)

    def _changed_module(
        self, module: Module, statement: Statement, node: ast.AST, replayed: bool
    ) -> str:
        """The other module whose state the expression that starts with `node` changes, if any."""
        if not isinstance(node, ast.Name):
            return ""
        imports = [
            each.statement.node
            for each in module.source.bindings(node.id)
            if isinstance(each.statement.node, ast.Import | ast.ImportFrom)
        ]
        if not imports:
            return ""
        owner = module.origin(imports[-1]) if isinstance(imports[-1], ast.ImportFrom) else ""
        value = module.value(node.id)
        for link in statement.names.chain(node):
            if not isinstance(value, ModuleType):
                break
            owner, node, value = value.__name__, link, live.attribute(value, link.attr)
            if not isinstance(link.ctx, ast.Load):
                return owner
        parent = statement.names.parents.get(node)
        calls = getattr(parent, "func", None) is node
        if calls or node in getattr(parent, "decorator_list", ()):
            home = live.home_of(value)
            callee = self.program.module(home[0]) if home else None
            if home and callee and self.program.is_near(callee.name):
                return callee.name if _writes_globals(callee, home[1]) else ""
            discarded = parent and isinstance(statement.names.parents.get(parent), ast.Expr)
            return owner if discarded and not replayed else ""
        effect = _effect(statement, node, value)
        operates = effect is Effect.OPERATES and self.program.is_near(owner) and live.reacts(value)
        return owner if effect is Effect.WRITES or operates else ""


def _writes_globals(module: Module, name: str) -> bool:
    for start, _ in module.source.bindings(name):
        for statement in (start, *_reach(module, start, [use.name for use in start.names.uses])):
            for use in statement.names.uses:
                value = module.value(use.name)
                is_state = value is not live.MISSING and not live.is_stateless(value)
                if use.deferred and (
                    use.binds
                    or (is_state and _effect(statement, use.node, value) is not Effect.READS)
                ):
                    return True
    return False


def _has_state(node: Function, value: object) -> bool:
    if not node.decorator_list or not live.has_plain_decorators(value):
        return not live.is_stateless(value)
    returns = ast.unparse(node.returns) if node.returns else ""
    return live.is_cache(value) and returns not in _ANNOTATED_VALUES


def check(program: Program, graph: Graph) -> None:
    checker = _Checker(program, graph)
    for definition in graph.definitions:
        if not isinstance(definition.value, str):
            for symbol in definition.symbols:
                checker.check_variable(definition, symbol.name)
        if definition.statement:
            checker.check_order(definition, definition.statement)
    contributors = dict.fromkeys(definition.module for definition in graph.definitions)
    for module in contributors:
        checker.check_imported_state(module, contributes=True)
    if any(map(program.is_near, graph.kept_origins)):
        for module in contributors:
            parts = module.name.split(".")
            packages = [".".join(parts[:count]) for count in range(1, len(parts))]
            for name in filter(program.is_inlined, (*packages, *module.always_imports)):
                if (other := program.loaded(name)) and other not in contributors:
                    checker.check_imported_state(other, contributes=False)
