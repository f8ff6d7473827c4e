"""Gives each symbol a name that means only it, wherever it is used."""

import itertools
import re
from collections.abc import Iterator

from .graph import Definition, Graph, Reference, Symbol, refusal


def _candidates(symbol: Symbol) -> Iterator[str]:
    yield symbol.name
    parts = [re.sub(r"\W|^(?=\d)", "_", part).strip("_") for part in symbol.module.split(".")]
    stem = symbol.name.lstrip("_")
    private = "_" if stem != symbol.name else ""
    name = stem
    for part in reversed(parts):
        if part != stem and part.isidentifier():
            name = f"{part.upper() if stem.isupper() else part}_{name}"
            yield private + name
    for number in itertools.count(2):
        yield f"{private}{name}_{number}"


def choose_names(graph: Graph, reserved: frozenset[str]) -> dict[Symbol, str]:
    """Only for symbols that are used. No copy gets a name in `reserved`, except the function."""
    root = graph.symbols[0]
    uses: dict[Symbol, list[tuple[Definition, Reference]]] = {root: []}
    for definition in graph.definitions:
        if isinstance(definition.value, Symbol):
            uses.setdefault(definition.value, [])
        for reference in definition.references:
            uses.setdefault(reference.symbol, []).append((definition, reference))

    def fixed(symbol: Symbol) -> list[str]:
        names = {reference.spelling for _, reference in uses[symbol] if reference.pinned}
        if symbol is root:
            names.add(symbol.name)
        return sorted(names)

    def is_captured(symbol: Symbol, name: str) -> bool:
        return any(
            reference.spelling != name
            and definition.statement
            and (name in definition.statement.names.locals or name.startswith("__"))
            for definition, reference in uses[symbol]
        )

    def rank(symbol: Symbol) -> tuple[bool, bool, bool, bool]:
        imported = symbol.definition is None
        return symbol is not root, not fixed(symbol), symbol.module != "builtins", not imported

    chosen: dict[Symbol, str] = {}
    taken: set[str] = set()
    # A longer name must not be one that another symbol has by right.
    wanted = {symbol.name for symbol in uses}
    for symbol in sorted((each for each in graph.symbols if each in uses), key=rank):
        required = fixed(symbol)
        for name in required or _candidates(symbol):
            clashes = name in taken or (name in wanted and name != symbol.name and not required)
            if symbol.definition and symbol is not root:
                clashes = clashes or name in reserved
            if not clashes and len(required) < 2 and not is_captured(symbol, name):
                chosen[symbol] = name
                taken.add(name)
                break
        else:
            reason = (
                "it needs another name, and cannot have one: it is the expanded function, or its "
                "name is seen by an f-string or a class body"
            )
            raise (
                symbol.definition.refusal(reason)
                if symbol.definition
                else refusal(symbol.trail, reason)
            )
    return chosen
