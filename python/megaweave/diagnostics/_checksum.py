"""The checksums of a dump's pieces, as src/diagnostics/checksum.h defines them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from megaweave.diagnostics._files import require

if TYPE_CHECKING:
    from numpy.typing import NDArray

PRIME = (1 << 61) - 1
_BASE = 0x13C6EF372FE94F83
_MIX = 0x9E3779B97F4A7C15


def moved(checksum: int, rows: int) -> int:
    """That of the same values, so many rows further down."""
    return checksum * pow(_BASE, rows, PRIME) % PRIME


def _weighted(values: NDArray[Any], first_column: int) -> Iterator[Any]:
    """The elements' bits, mixed and times their columns' weights, a few rows at a time."""
    numpy = require("numpy")
    weights = 2 * numpy.arange(first_column, first_column + values.shape[1], dtype="u8") + 1
    rows = max(1, (1 << 16) // values.shape[1])
    for row in range(0, len(values), rows):
        bits = values[row : row + rows].view(f"u{values.itemsize}").astype("u8")
        bits *= numpy.uint64(_MIX)
        yield (bits ^ bits >> numpy.uint64(32)) * weights


def of(values: NDArray[Any], origin: tuple[int, int]) -> int:
    u8 = require("numpy").uint64
    total, power = 0, moved(1, origin[0])
    for terms in _weighted(values, origin[1]):
        terms = (terms ^ terms >> u8(29)) * u8(_MIX)
        terms ^= terms >> u8(32)
        # A row's sum needs more than 64 bits.
        highs, lows = (terms >> u8(32)).sum(1), (terms & u8(0xFFFFFFFF)).sum(1)
        for high, low in zip(highs.tolist(), lows.tolist(), strict=True):
            total += ((high << 32) + low) * power
            power = power * _BASE % PRIME
    return total % PRIME


def of_version_1(values: NDArray[Any], origin: tuple[int, int]) -> int:
    """It ignores the order of rows, so it can only show that two tensors differ."""
    return sum(int(terms.sum()) for terms in _weighted(values, origin[1])) % (1 << 64)
