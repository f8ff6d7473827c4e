"""Merge, summarise or draw the profiler's traces."""

import argparse
import json
from pathlib import Path

_ACTIONS = {
    "merge": "Join ranks' traces, and torch.profiler's, on one time axis.",
    "summary": "Say where the time went.",
    "plot": "Draw a timeline as SVG. By default it shows the median launch of the slowest kernel.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, about in _ACTIONS.items():
        action = actions.add_parser(name, help=about, description=about, allow_abbrev=False)
        action.add_argument("traces", nargs="+", type=Path, metavar="TRACE", help="may be gzipped")
        if name != "summary":
            action.add_argument(
                "-o", "--output", type=Path, required=True, help="gzipped if it ends in .gz"
            )
        if name == "plot":
            which = action.add_mutually_exclusive_group()
            which.add_argument("--step", type=int, help="all launches of this step")
            which.add_argument("--invocation", type=int, help="this launch of the first rank")


def run(arguments: argparse.Namespace) -> int:
    from megaweave.diagnostics import _files, _merge, _plot, _summary, _text, _trace

    document = _merge.merge(arguments.traces)
    if arguments.action == "summary":
        _text.show(_summary.describe(_trace.parse(document)))
        return 0
    if arguments.output.exists() and any(map(arguments.output.samefile, arguments.traces)):
        raise ValueError(f"{arguments.output} is one of the traces; choose another output")
    # As after `-o traces/*.json`, with the output's name left out.
    if arguments.output.is_file() and _merge.is_missing_part(arguments.output, document):
        raise ValueError(f"{arguments.output} is a trace too; choose another output")
    if arguments.action == "merge":
        text = json.dumps(document, separators=(",", ":"))
    else:
        trace = _trace.parse(document)
        text = _plot.draw(_plot.choose(trace, arguments.step, arguments.invocation))
    _files.write(arguments.output, text.encode())
    return 0
