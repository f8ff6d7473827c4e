"""Show a dump of tensors, or compare two."""

import argparse
from pathlib import Path

_DUMP = "a dump's folder, a window's folder, or a manifest"
_UNDECIDED = 3


def tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    about = "Print each tensor's statistics, and name the first stage with a NaN."
    show = actions.add_parser("show", help=about, description=about, allow_abbrev=False)
    show.add_argument("dump", type=Path, metavar="DUMP", help=_DUMP)
    about = (
        "Name the first stage, expert and element where two runs part. Exit with 1 if they do, "
        f"and with {_UNDECIDED} if they might, in something that could not be compared."
    )
    diff = actions.add_parser("diff", help=about, description=about, allow_abbrev=False)
    diff.add_argument("a", type=Path, metavar="A", help=_DUMP)
    diff.add_argument("b", type=Path, metavar="B", help="likewise, from any number of ranks")
    diff.add_argument("--rtol", type=tolerance, default=0.0, help="relative to B (default: 0)")
    diff.add_argument("--atol", type=tolerance, default=0.0, help="absolute (default: 0)")


def run(arguments: argparse.Namespace) -> int:
    from megaweave.diagnostics import _diff, _dumps, _show, _text

    if arguments.action == "show":
        _text.show(_show.describe(_dumps.read(arguments.dump)))
        return 0
    comparison = _diff.Comparison(arguments.rtol, arguments.atol)
    comparison.run(_dumps.read(arguments.a), _dumps.read(arguments.b))
    _text.show(comparison.describe())
    return 1 if comparison.findings else 0 if comparison.is_complete else _UNDECIDED
