"""Where two dumps part.

A tensor's valid rows on all ranks, one rank after the other, are the same array whatever the number
of ranks: tokens are in the order of the batch, and an expert's rows in that of their tokens.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from megaweave.diagnostics._dumps import Call, DumpedTensor, by_origin, place, require
from megaweave.diagnostics._text import count, plain

Pieces = list[DumpedTensor]


class _NotComparable(Exception):
    """Says why."""


class _Sheet:
    """The pieces of one tensor as one array."""

    def __init__(self, pieces: Pieces) -> None:
        self.pieces = sorted(pieces, key=lambda piece: (piece.rank, piece.origin))
        self.column = min(piece.origin[1] for piece in pieces)
        width = max(piece.origin[1] + piece.shape[1] for piece in pieces) - self.column
        self.rows = []  # The first of each piece. Rows that no piece covers drop out.
        height = 0
        for _, own in itertools.groupby(self.pieces, lambda piece: piece.rank):
            reached = 0
            for piece in own:
                self.rows.append(height - max(0, reached - piece.origin[0]))
                height = max(height, self.rows[-1] + piece.shape[0])
                reached = max(reached, piece.origin[0] + piece.shape[0])
        self.shape = height, width
        self.is_stored = all(piece._key for piece in pieces)

    def values(self) -> Any:
        numpy = require("numpy")
        arrays: list[Any] = [piece.values() for piece in self.pieces]
        whole = numpy.zeros(self.shape, arrays[0].dtype)
        for piece, row, array in zip(self.pieces, self.rows, arrays, strict=True):
            column = piece.origin[1] - self.column
            whole[row : row + piece.shape[0], column : column + piece.shape[1]] = array
        return whole

    def checksums(self) -> dict[str | None, int]:
        sums: dict[str | None, int] = defaultdict(int)
        for piece in self.pieces:
            sums[piece.owner] = (sums[piece.owner] + piece._checksum) % (1 << 64)
        return sums

    def piece_at(self, row: int) -> tuple[DumpedTensor, int]:
        """A piece that covers `row`, and the first row of its owner."""
        spans = list(zip(self.pieces, self.rows, strict=True))
        piece = next(p for p, first in spans if first <= row < first + p.shape[0])
        return piece, min(r for p, r in spans if (p.rank, p.owner) == (piece.rank, piece.owner))

    def one_copy(self) -> _Sheet | None:
        """The first rank's part, if every rank has the same."""
        ranks = [_Sheet(list(own)) for _, own in itertools.groupby(self.pieces, lambda p: p.rank)]
        alike = all(
            (r.shape, r.checksums()) == (ranks[0].shape, ranks[0].checksums()) for r in ranks
        )
        return ranks[0] if alike else None


@dataclass
class Comparison:
    rtol: float = 0
    atol: float = 0
    compared: int = 0
    passed_over: Counter[str] = field(default_factory=Counter)
    findings: list[str] = field(default_factory=list)

    def _by_checksum(self, a: _Sheet, b: _Sheet) -> str | None:
        if a.pieces[0].tile is not None:
            raise _NotComparable("over the size cap")
        ours, theirs = a.checksums(), b.checksums()
        if (sum(ours.values()) - sum(theirs.values())) % (1 << 64) == 0:
            return None
        if self.rtol or self.atol or a.pieces[0].dtype != b.pieces[0].dtype:
            raise _NotComparable("over the size cap")
        owner = next(o for o in [*ours, *theirs] if ours[o] != theirs[o])
        where = f", {owner}" if owner else ""
        return f"{where}: the checksums differ; raise max_tensor_bytes to see the element"

    def _by_value(self, a: _Sheet, b: _Sheet) -> str | None:
        numpy = require("numpy")
        ours, theirs = a.values(), b.values()
        with numpy.errstate(all="ignore"):
            differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))
            if self.rtol or self.atol:
                wide = ours.astype("f8"), theirs.astype("f8")
                differs &= ~numpy.isclose(*wide, self.rtol, self.atol)
            if not differs.any():
                return None
            most = abs(ours[differs].astype("f8") - theirs[differs]).max()
        row, column = divmod(int(differs.argmax()), a.shape[1])
        (piece, first), (other, _) = a.piece_at(row), b.piece_at(row)
        where = f"{piece.owner}, its row {row - first}" if piece.owner else f"row {row}"
        return (
            f", {where}, column {a.column + column}: {ours[row, column]!s} in A (rank "
            f"{piece.rank}), {theirs[row, column]!s} in B (rank {other.rank}); "
            f"{differs.sum()} of {differs.size} elements differ"
            + ("" if numpy.isnan(most) else f", by up to {most:.3g}")
        )

    def _tensor(self, a: _Sheet, b: _Sheet, same_ranks: bool) -> str | None:
        if a.shape != b.shape and not same_ranks:
            ours, theirs = a.one_copy(), b.one_copy()
            if ours and theirs and ours.shape == theirs.shape:
                a, b = ours, theirs
            elif a.pieces[0].io == "output":
                raise _NotComparable("shaped by the number of ranks")
        if a.shape != b.shape:
            return f": its shape is {a.shape} in A and {b.shape} in B"
        return self._by_value(a, b) if a.is_stored and b.is_stored else self._by_checksum(a, b)

    def _differences(self, a: Call, b: Call) -> Iterator[tuple[DumpedTensor, str]]:
        a, b = _comparable_ranks(a, b)
        if any(launch.outcome == "skipped" for launch in a + b):
            self.passed_over["skipped launches"] += 1
            return
        same_ranks = [launch.rank for launch in a] == [launch.rank for launch in b]
        ours, theirs = by_origin(a), by_origin(b)
        self.passed_over["tensors in one dump only"] += len(ours.keys() ^ theirs.keys())
        for key in filter(theirs.__contains__, ours):
            try:
                found = self._tensor(_Sheet(ours[key]), _Sheet(theirs[key]), same_ranks)
            except _NotComparable as reason:
                self.passed_over[f"tensors {reason}"] += 1
                continue
            self.compared += 1
            if found:
                tensor = ours[key][0]
                yield tensor, f"{a[0].title()}: {place(tensor)}{found}"
        for file in filter(None, (launch.file for launch in a + b)):
            file.forget()

    def run(self, a: list[Call], b: list[Call]) -> None:
        """Pairs the nth launch of a kernel with the nth. It stops at the first stage that parts."""
        if len(levels := {launch.level for call in a + b for launch in call}) > 1:
            raise ValueError(f"cannot compare dumps of {' and '.join(sorted(levels))} level")
        waiting: dict[tuple[str, str], list[Call]] = defaultdict(list)
        for call in reversed(b):
            waiting[call[0].kernel, call[0].direction].append(call)
        for call in a:
            if not (others := waiting[call[0].kernel, call[0].direction]):
                self.passed_over["launches in A only"] += 1
                continue
            for tensor, words in self._differences(call, others.pop()):
                if tensor.io == "output":
                    self.findings.append(f"First stage that differs: {words}")
                    return
                if not self.findings:
                    self.findings.append(f"First difference: {words}")
        self.passed_over["launches in B only"] += sum(map(len, waiting.values()))
        if not self.compared:
            raise ValueError(f"the dumps have nothing to compare. {self._omissions()}")

    def _omissions(self) -> str:
        items = [f"{what}: {number}" for what, number in self.passed_over.items() if number]
        return f"Not compared: {'; '.join(items)}." if items else ""

    def describe(self) -> str:
        verdict = self.findings or [f"The dumps agree in {count(self.compared, 'tensor')}."]
        return "\n".join(map(plain, filter(None, [*verdict, self._omissions()])))


def _comparable_ranks(a: Call, b: Call) -> tuple[Call, Call]:
    def is_whole(call: Call) -> bool:
        return call[-1].rank == len(call) - 1 and len(call) % call[0].group_size == 0

    if is_whole(a) and is_whole(b):
        return a, b
    common = {launch.rank for launch in a} & {launch.rank for launch in b}
    if not common or a[0].group_size != b[0].group_size:
        name, call = ("B", b) if is_whole(a) else ("A", a)
        raise ValueError(
            f"{name} holds {call[0].title()} only from ranks {[l.rank for l in call]} of "
            f"{call[0].group_size}, which is too few to compare it with the other's ranks"
        )
    return [l for l in a if l.rank in common], [l for l in b if l.rank in common]
