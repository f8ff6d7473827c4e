"""The pieces of one tensor as one array.

A tensor's valid rows on all ranks, one rank after the other, are the same array whatever the number
of ranks: tokens are in the order of the batch, and an expert's rows in that of their tokens.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

from megaweave import _memory
from megaweave.diagnostics import _checksum
from megaweave.diagnostics._dumps import DumpedTensor, place
from megaweave.diagnostics._files import require

# What comparing takes for each element of a sheet, with its copies in float64.
_COMPARING_BYTES = 48


class NotComparable(Exception):
    """Says why."""


class Sheet:
    def __init__(self, pieces: list[DumpedTensor]) -> None:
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
        self.dtypes = {piece.dtype for piece in pieces}

    def values(self) -> Any:
        numpy = require("numpy")
        _memory.check(self.shape[0] * self.shape[1] * _COMPARING_BYTES, place(self.pieces[0]))
        arrays: list[Any] = [piece.values() for piece in self.pieces]
        whole = numpy.zeros(self.shape, numpy.result_type(*{array.dtype for array in arrays}))
        parts = [
            whole[row : row + piece.shape[0], piece.origin[1] - self.column :][:, : piece.shape[1]]
            for piece, row in zip(self.pieces, self.rows, strict=True)
        ]
        for part, array in zip(parts, arrays, strict=True):
            part[...] = array
        for part, array in zip(parts, arrays, strict=True):
            if part.tobytes() != array.astype(whole.dtype, copy=False).tobytes():
                raise NotComparable("whose tiles overwrite each other")
        return whole

    def checksums(self, version: int = 2) -> dict[str | None, int] | None:
        """By owner. None if a piece has neither values nor a checksum of that version. A tile that
        several tasks read counts once."""
        sums: dict[str | None, int] = defaultdict(int)
        seen = set()
        for piece, row in zip(self.pieces, self.rows, strict=True):
            checksum = piece._checksum_of(version)
            if checksum is None:
                return None
            if (key := (piece.rank, piece.origin, piece.shape, checksum)) in seen:
                continue
            seen.add(key)
            if version > 1:
                checksum = _checksum.moved(checksum, row - piece.origin[0])
            sums[piece.owner] = (sums[piece.owner] + checksum) % modulus(version)
        return sums

    def layout(self) -> list[tuple[int, int, tuple[int, int]]]:
        """Where the pieces lie."""
        spans = zip(self.pieces, self.rows, strict=True)
        return [(row, piece.origin[1], piece.shape) for piece, row in spans]

    def overlaps(self) -> bool:
        """Whether tiles of different extents have an element in common."""
        above: list[tuple[int, int, int]] = []
        for row, column, (rows, columns) in sorted(set(self.layout())):
            above = [each for each in above if each[0] > row]
            if any(left < column + columns and column < right for _, left, right in above):
                return True
            above.append((row + rows, column, column + columns))
        return False

    def piece_at(self, row: int) -> tuple[DumpedTensor, int]:
        """A piece that covers `row`, and the first row of its owner."""
        spans = list(zip(self.pieces, self.rows, strict=True))
        piece = next(p for p, first in spans if first <= row < first + p.shape[0])
        return piece, min(r for p, r in spans if (p.rank, p.owner) == (piece.rank, piece.owner))

    def by_rank(self) -> list[Sheet]:
        return [Sheet(list(own)) for _, own in itertools.groupby(self.pieces, lambda p: p.rank)]


def modulus(version: int) -> int:
    return _checksum.PRIME if version > 1 else 1 << 64
