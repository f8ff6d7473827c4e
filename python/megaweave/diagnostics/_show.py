"""A dump's statistics, and its first NaN. All of it comes from the manifests."""

from __future__ import annotations

from collections.abc import Iterator

from megaweave.diagnostics._dumps import Call, DumpedTensor, by_operand, by_origin, place
from megaweave.diagnostics._text import count, plain, table


def _shape(pieces: list[DumpedTensor]) -> str:
    widths = {piece.shape[1] for piece in pieces}
    if pieces[0].tile is None and len(widths) == 1:
        return f"{sum(piece.shape[0] for piece in pieces)} x {widths.pop()}"
    return count(len(pieces), "piece" if pieces[0].tile is None else "tile")


def _row(pieces: list[DumpedTensor]) -> tuple[object, ...]:
    first, finite = pieces[0], sum(piece.finite for piece in pieces)
    numbers = ["-"] * 3
    if finite > 0:
        least = min(piece.min for piece in pieces if piece.min is not None)
        most = max(piece.max for piece in pieces if piece.max is not None)
        mean = sum((piece.mean or 0) * piece.finite for piece in pieces) / finite
        numbers = [f"{number:.4g}" for number in (least, most, mean)]
    name = first.name + ("" if all(piece._key for piece in pieces) else " (statistics only)")
    unfit = sum(piece.nan + piece.inf for piece in pieces)
    return first.stage or "", first.io, name, first.dtype, _shape(pieces), *numbers, unfit


def _statistics(call: Call) -> Iterator[str]:
    ranks = ", ".join(str(launch.rank) for launch in call)
    yield plain(f"{call[0].title()}, on rank{'s' * (len(call) > 1)} {ranks}")
    yield from (f"{l.outcome} on rank {l.rank}" for l in call if l.outcome in ("skipped", "failed"))
    head = ("stage", "io", "tensor", "dtype", "shape", "min", "max", "mean", "non-finite")
    if operands := by_operand(call):
        yield from table(head, map(_row, operands.values()), 4)
    yield ""


def _first(calls: list[Call], kind: str, outputs_only: bool) -> tuple[tuple[int, ...], str] | None:
    """Where in the run it is, and its description."""
    for index, call in enumerate(calls):
        for position, pieces in enumerate(by_origin(call).values()):
            found = [piece for piece in pieces if kind in piece._firsts]
            if not found or (outputs_only and found[0].io == "input"):
                continue
            piece = min(found, key=lambda piece: (piece.rank, piece._firsts[kind]))
            row, column = piece._firsts[kind]
            owner = ""
            if piece.owner:
                own = [p for p in pieces if (p.rank, p.owner) == (piece.rank, piece.owner)]
                owner, row = f"{piece.owner}, its ", row - min(p.origin[0] for p in own)
            where = f"{place(piece)} on rank {piece.rank}, {owner}row {row}, column {column}"
            total = sum(getattr(each, kind) for each in found)
            return (index, position), plain(f"{call[0].title()}: {where} ({total} in all)")
    return None


def _verdict(calls: list[Call]) -> Iterator[str]:
    nan, infinity = _first(calls, "nan", False), _first(calls, "inf", False)
    if infinity and (not nan or infinity[0] <= nan[0]):
        yield f"First infinity: {infinity[1]}"
    if not nan:
        skipped = sum(launch.outcome == "skipped" for call in calls for launch in call)
        yield f"No NaN, but {skipped} of the launches were skipped." if skipped else "No NaN."
        return
    written = _first(calls, "nan", True)
    if written != nan:
        yield f"First NaN: {nan[1]}"
    if written:
        yield f"First stage with a NaN: {written[1]}"


def describe(calls: list[Call]) -> str:
    return "\n".join([*(line for call in calls for line in _statistics(call)), *_verdict(calls)])
