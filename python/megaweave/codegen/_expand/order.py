"""Puts definitions after those that they use."""

from itertools import pairwise

from .graph import Definition
from .scopes import Function
from .state import runs_at_import

_Edges = dict[Definition, list[Definition]]


def _after_needs(
    starts: list[Definition], edges: _Edges, seen: set[Definition]
) -> list[Definition]:
    """Depth first, with a stack of its own because a chain of helpers may be long."""
    order = []
    stack: list[tuple[Definition, bool]] = [(each, False) for each in reversed(starts)]
    while stack:
        definition, finished = stack.pop()
        if finished:
            order.append(definition)
        elif definition not in seen:
            seen.add(definition)
            stack.append((definition, True))
            stack += [(each, False) for each in reversed(edges[definition])]
    return order


def _cycles(definitions: list[Definition], edges: _Edges) -> list[list[Definition]]:
    """The strongly connected components, each after those that it needs."""
    users: _Edges = {definition: [] for definition in definitions}
    for definition, needed in edges.items():
        for each in needed:
            users[each].append(definition)
    seen: set[Definition] = set()
    finished = _after_needs(definitions, edges, set())
    groups = [_after_needs([definition], users, seen) for definition in reversed(finished)]
    return [group for group in reversed(groups) if group]


def _is_computed(definition: Definition) -> bool:
    statement = definition.statement
    if statement is None or isinstance(statement.node, Function):
        return False
    return any(
        runs_at_import(statement, each.node, each.deferred) for each in definition.references
    )


def _calls_into(definition: Definition, group: list[Definition]) -> bool:
    statement = definition.statement
    return statement is not None and any(
        each.symbol.definition in group and runs_at_import(statement, each.node, each.deferred)
        for each in definition.references
    )


def ordered(definitions: list[Definition]) -> list[Definition]:
    edges = {definition: definition.needs() for definition in definitions}
    # Initialisers that call something keep their module's order: the callee may count.
    by_place = sorted(definitions, key=_place)
    computed = list(filter(_is_computed, by_place))
    for before, after in pairwise(computed):
        if before.module is after.module:
            edges[after].append(before)

    result = []
    for group in _cycles(definitions, edges):
        # In a cycle, a module's own order is known to work.
        group.sort(key=_place)
        if any(each.module is not group[0].module for each in group):
            for each in group:
                if _calls_into(each, group):
                    raise each.refusal("it runs at import, inside a cycle of uses across modules")
        needs = {each: [n for n in each.needs(at_once=True) if n in group] for each in group}
        result += _after_needs(group, needs, set())
    return result


def _place(definition: Definition) -> tuple[str, int, int]:
    index = definition.statement.index if definition.statement else 0
    return definition.module.name, definition.line, index
