"""Writes the imports, and the definitions with their new names."""

import ast
from collections import Counter

from . import live
from .graph import Definition, Graph, Symbol
from .scopes import AnyImport, Function, Names, bound_name
from .source import Edit, Statement, apply_edits

# An innermost decorator, so that the others see a renamed function's first name. It uses no global.
_RESTORE_NAME = (
    '@lambda f: f.__setattr__("__name__", "{0}") or f.__setattr__("__qualname__", "{0}") or f\n'
)


def _decorator_sees_name(definition: Definition, node: Function) -> bool:
    value = definition.module.value(node.name)
    return bool(node.decorator_list) and not live.has_plain_decorators(value)


def _quoted(text: str) -> str:
    plain = text.isprintable() and not set(text) & set('"\\')
    return f'"{text}"' if plain else repr(text)


def imports(names: dict[Symbol, str]) -> tuple[str, ...]:
    lines = set()
    taken = set(names.values())
    for symbol, name in names.items():
        if symbol.definition:
            continue
        module, attribute = symbol.module, symbol.attribute
        natural = attribute is None and name == module
        for submodule in sorted(symbol.submodules):
            if natural and live.package_of(submodule) == name:
                lines.add(f"import {submodule}")
            else:
                unused = "_" + submodule.replace(".", "_")
                while unused in taken:
                    unused += "_"
                lines.add(f"import {submodule} as {unused}")
        if attribute is None:
            if not (natural and any(live.package_of(each) == name for each in symbol.submodules)):
                lines.add(f"import {module}" + ("" if natural else f" as {name}"))
        elif (module, attribute) != ("builtins", name):
            lines.add(f"from {module} import {attribute}" + f" as {name}" * (name != attribute))
    return tuple(sorted(lines))


def _local_import(definition: Definition, node: AnyImport, copies: dict[ast.AST, str]) -> str:
    """An absolute import of what stays outside, and assignments from what was copied."""
    assert isinstance(node, ast.ImportFrom)
    kept = [ast.unparse(alias) for alias in node.names if alias not in copies]
    parts = [f"from {definition.module.origin(node)} import {', '.join(kept)}"] if kept else []
    parts += [f"{bound_name(alias)} = {copies[alias]}" for alias in node.names if alias in copies]
    return "; ".join(parts)


def _edits(definition: Definition, statement: Statement, names: dict[Symbol, str]) -> list[Edit]:
    source = definition.module.source
    edits = []
    declared: dict[ast.Global, dict[str, str]] = {}
    copies: dict[ast.AST, str] = {}
    for symbol, node, spelling, *_ in definition.references:
        name = names[symbol]
        if name == spelling:
            continue
        if isinstance(node, ast.Global):
            declared.setdefault(node, {})[spelling] = name
        elif isinstance(node, ast.alias):
            copies[node] = name
        elif isinstance(node, Function):
            start = source.text.index(spelling, source.text.index("def", source.span(node)[0]) + 3)
            edits.append(Edit(start, start + len(spelling), name))
            if _decorator_sees_name(definition, node):
                place = source.span(node)[0]
                edits.append(Edit(place, place, _RESTORE_NAME.format(spelling)))
        else:
            edits.append(Edit(*source.span(node), name))
    for node, renamed in declared.items():
        listed = ", ".join(renamed.get(name, name) for name in node.names)
        edits.append(Edit(*source.span(node), f"global {listed}"))
    for local in statement.names.local_imports:
        if getattr(local, "level", 0) or any(alias in copies for alias in local.names):
            edits.append(Edit(*source.span(local), _local_import(definition, local, copies)))
    if source.postpones_annotations:
        # Strings are what the future import makes of them, and it would bind the whole file.
        for annotation in statement.names.annotations:
            start, end = source.span(annotation)
            written = apply_edits(source.text, edits, start, end)
            parsed = ast.parse(f"[{written}\n]", mode="eval").body
            text = _quoted(ast.unparse(next(ast.iter_child_nodes(parsed))))
            edits = [each for each in edits if (each.start, each.end) != (start, end)]
            edits.append(Edit(start, end, text))
    return edits


def _fixed_text(node: ast.AST) -> list[str]:
    return sorted(
        repr(part.value)
        for each in ast.walk(node)
        if isinstance(each, ast.JoinedStr)
        for part in each.values
        if isinstance(part, ast.Constant)
    )


def _verify(
    definition: Definition, statement: Statement, text: str, names: dict[Symbol, str]
) -> None:
    """Reads the copy back, so that an edit gone wrong is a refusal and not a wrong program."""
    postponed = definition.module.source.postpones_annotations
    edited = {reference.node: reference for reference in definition.references}
    expected: Counter[str] = Counter()
    for use in statement.names.uses:
        if not (postponed and use.in_annotation) and not isinstance(use.node, ast.Global):
            nodes = (use.node, *statement.names.chain(use.node))
            reference = next((edited[node] for node in nodes if node in edited), None)
            expected[names[reference.symbol] if reference else use.name] += 1
    expected.update(
        names[each.symbol] for each in edited.values() if isinstance(each.node, ast.alias)
    )
    try:
        (copy,) = ast.parse(text).body
        uses = Names(copy).uses
        found = Counter(use.name for use in uses if not isinstance(use.node, ast.Global))
        if found == expected and _fixed_text(copy) == _fixed_text(statement.node):
            return
    except (SyntaxError, ValueError):
        pass
    raise definition.refusal("its names cannot be rewritten without changing its meaning")


def _shows_name(graph: Graph, symbol: Symbol) -> bool:
    """Whether the function is used in any way but by calling it."""
    return any(
        isinstance(each.node, ast.expr | ast.alias)
        and getattr(user.statement.names.parents.get(each.node), "func", None) is not each.node
        for user in graph.definitions
        if user.statement
        for each in user.references
        if each.symbol is symbol
    )


def _text(graph: Graph, definition: Definition, names: dict[Symbol, str]) -> str:
    statement, value, symbol = definition.statement, definition.value, definition.symbols[0]
    if statement is None:
        if value is None or symbol not in names:
            return ""
        return f"{names[symbol]} = {_quoted(value) if isinstance(value, str) else names[value]}"
    text = definition.module.source.extract(statement, _edits(definition, statement, names))
    _verify(definition, statement, text, names)
    renamed = isinstance(statement.node, Function) and names[symbol] != symbol.name
    if (
        renamed
        and not _decorator_sees_name(definition, statement.node)
        and _shows_name(graph, symbol)
    ):
        text += f'\n\n\n{names[symbol]}.__name__ = "{symbol.name}"'
    return text


def source(graph: Graph, order: list[Definition], names: dict[Symbol, str]) -> str:
    result = ""
    was_function = False
    for definition in order:
        if text := _text(graph, definition, names):
            statement = definition.statement
            is_function = statement is not None and isinstance(statement.node, Function)
            result += ("\n\n" if result and (is_function or was_function) else "") + text + "\n"
            was_function = is_function
    return result
