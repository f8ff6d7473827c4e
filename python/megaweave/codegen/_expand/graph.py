"""What an expansion consists of: symbols, and the definitions that are copied for them."""

import ast
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from .program import Module
from .source import Statement


class Step(NamedTuple):
    name: str
    path: str
    line: int


# From the expanded function to a symbol: each name, with the place where it is used.
Trail = tuple[Step, ...]


def refusal(trail: Trail, reason: str, place: tuple[str, int] | None = None) -> ValueError:
    """`place` is where the symbol is defined, if it is."""
    path, line = place or trail[-1][1:]
    chain = " -> ".join(step.name for step in trail)
    lines = [f"cannot expand {trail[-1].name} ({path}:{line}): {reason}. Uses: {chain}"]
    lines += [f"{a.name} uses {b.name} at {b.path}:{b.line}" for a, b in pairwise(trail)]
    return ValueError("\n  ".join(lines))


@dataclass(eq=False)
class Symbol:
    """One global variable of the expansion."""

    # The name that it would like, and the module from which a longer one is made.
    name: str
    module: str
    trail: Trail
    # For an import: what is taken from `module`, or nothing for the module itself.
    attribute: str | None = None
    submodules: set[str] = field(default_factory=set)
    definition: "Definition | None" = None


class Reference(NamedTuple):
    symbol: Symbol
    # A Name, a dotted name, a `global`, the `def` itself, or an alias of an import in a body.
    node: ast.AST
    spelling: str
    deferred: bool
    # The spelling cannot change here.
    pinned: bool = False


@dataclass(eq=False)
class Definition:
    """A copied statement. Without one, it assigns `value`, if there is one."""

    module: Module
    trail: Trail
    line: int
    statement: Statement | None = None
    value: Symbol | str | None = None
    symbols: list[Symbol] = field(default_factory=list)
    references: list[Reference] = field(default_factory=list)

    def refusal(self, reason: str) -> ValueError:
        return refusal(self.trail, reason, (self.module.path, self.line))

    def needs(self, *, at_once: bool = False) -> list["Definition"]:
        """The definitions that it uses, or only those that it uses as it is executed."""
        symbols = [each.symbol for each in self.references if not (at_once and each.deferred)]
        if isinstance(self.value, Symbol):
            symbols.append(self.value)
        found = dict.fromkeys(symbol.definition for symbol in symbols)
        return [each for each in found if each and each is not self]


@dataclass
class Graph:
    """Both lists are in the order of discovery, with the expanded function first."""

    symbols: list[Symbol] = field(default_factory=list)
    definitions: list[Definition] = field(default_factory=list)
    # What stays in the original program and is used there: objects by id, variables by module
    # and name, and modules that are used as a whole.
    kept_objects: dict[int, object] = field(default_factory=dict)
    kept_variables: set[tuple[str, str]] = field(default_factory=set)
    kept_modules: set[str] = field(default_factory=set)
    # The modules that these come from, each with the first use that led to it.
    kept_origins: dict[str, Trail] = field(default_factory=dict)
