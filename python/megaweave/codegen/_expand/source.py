"""A module's source file: its text, and its top-level statements with what they bind."""

import ast
import functools
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from types import CodeType
from typing import Any, NamedTuple

from .scopes import Function, Names, Use

_FILE_DIRECTIVE = re.compile(r"#!|#.*coding[:=]")
_NEVER_AT_IMPORT = re.compile(r"(\w+\.)?TYPE_CHECKING|__name__ == '__main__'|False")


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def apply_edits(text: str, edits: Iterable[Edit], start: int, end: int) -> str:
    """`text[start:end]` with the edits in it. An edit inside another one is dropped."""
    parts = []
    for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
        if start <= edit.start and edit.end <= end:
            parts += [text[start : edit.start], edit.text]
            start = edit.end
    return "".join((*parts, text[start:end]))


@dataclass(eq=False)
class Statement:
    """A statement that runs at import. The parts of an `if` or a `try` count one by one."""

    node: Any
    index: int
    conditional: bool
    names: Names
    line_before: int

    @property
    def defined(self) -> list[str]:
        return [use.name for use in self.names.uses if use.binds and not use.deferred]


class Binding(NamedTuple):
    statement: Statement
    use: Use


class Source:
    """`text` has been decoded, and its lines end in a line feed alone."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._lines = text.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self._lines)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.tree = ast.parse(text)
        self.postpones_annotations = any(
            isinstance(node, ast.ImportFrom)
            and node.module == "__future__"
            and any(alias.name == "annotations" for alias in node.names)
            for node in self.tree.body
        )

    @functools.cached_property
    def statements(self) -> list[Statement]:
        found: list[Statement] = []

        def add(nodes: Iterable[Any], conditional: bool, before: int) -> None:
            for node in nodes:
                if isinstance(node, ast.If):
                    add([node.test], True, before)
                    if not _NEVER_AT_IMPORT.fullmatch(ast.unparse(node.test)):
                        add(node.body, True, node.lineno)
                    add(node.orelse, True, node.body[-1].end_lineno or 0)
                elif isinstance(node, ast.Try):
                    handlers = [part for handler in node.handlers for part in handler.body]
                    add((*node.body, *handlers, *node.orelse, *node.finalbody), True, node.lineno)
                else:
                    found.append(Statement(node, len(found), conditional, Names(node), before))
                before = node.end_lineno

        add(self.tree.body, False, 0)
        return found

    @functools.cached_property
    def _uses(self) -> dict[str, list[Binding]]:
        found: dict[str, list[Binding]] = {}
        for statement in self.statements:
            for use in statement.names.uses:
                found.setdefault(use.name, []).append(Binding(statement, use))
        return found

    def uses(self, name: str) -> list[Binding]:
        return self._uses.get(name, [])

    def bindings(self, name: str) -> list[Binding]:
        """Where the module binds `name` as it is imported."""
        return [each for each in self.uses(name) if each.use.binds and not each.use.deferred]

    def is_rebound(self, name: str) -> bool:
        """Whether a function assigns it through `global`."""
        return any(each.use.binds and each.use.deferred for each in self.uses(name))

    @functools.cached_property
    def compiled(self) -> CodeType:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return compile(self.text, "<source>", "exec", dont_inherit=True)

    def _offset(self, line: int, column: int) -> int:
        # The parser counts columns in bytes of UTF-8.
        head = self._lines[line - 1].encode()[:column]
        return self._starts[line - 1] + len(head.decode(errors="ignore"))

    def span(self, node: Any) -> tuple[int, int]:
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno, node.end_col_offset)

    def first_line(self, node: Any) -> int:
        """The line of a definition's first `@`, if it has one."""
        decorators = getattr(node, "decorator_list", None)
        line: int = (decorators[0] if decorators else node).lineno
        while decorators and not self._lines[line - 1].lstrip().startswith("@"):
            line -= 1
        return line

    def _is_comment(self, line: int) -> bool:
        text = self._lines[line - 1].lstrip()
        return text.startswith("#") and not (line <= 2 and _FILE_DIRECTIVE.match(text))

    def extract(self, statement: Statement, edits: list[Edit]) -> str:
        """The edited statement with its comments, moved to the left margin."""
        node = statement.node
        start, end = self.span(node)
        first, last = self.first_line(node), node.end_lineno
        indent = self.text[self._starts[node.lineno - 1] : start]
        if indent.strip():
            indent = ""
        else:
            while first - 1 > statement.line_before and self._is_comment(first - 1):
                first -= 1
            start = self._starts[first - 1]
        if self.text[end : self._starts[last]].lstrip().startswith("#"):
            end = self._starts[last] - 1
        if isinstance(node, Function):
            for line in range(last + 1, len(self._lines) + 1):
                text = self._lines[line - 1]
                if re.match(re.escape(indent) + r"[ \t]+#", text):
                    last, end = line, self._starts[line] - 1
                elif text.strip():
                    break
        if indent:
            in_strings = {
                line
                for part in ast.walk(node)
                if isinstance(part, ast.Constant | ast.JoinedStr)
                for line in range(part.lineno + 1, (part.end_lineno or 0) + 1)
            }
            edits = edits + [
                Edit(self._starts[line - 1], self._starts[line - 1] + len(indent), "")
                for line in range(first, last + 1)
                if line not in in_strings and self._lines[line - 1].startswith(indent)
            ]
        return apply_edits(self.text, edits, start, end)


@functools.lru_cache(maxsize=128)
def parse(text: str) -> Source:
    return Source(text)
