"""Text for terminals and pictures."""

import sys
from collections.abc import Iterable, Sequence


def plain(text: str) -> str:
    """Shows control characters as escapes, so that a name cannot act on what displays it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(text: str) -> None:
    """Prints it, with escapes for what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def table(head: Sequence[str], rows: Iterable[Sequence[object]], names: int) -> list[str]:
    """The first `names` columns are set to the left, and the rest to the right."""
    cells = [[plain(str(cell)) for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if i < names else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


def count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"
