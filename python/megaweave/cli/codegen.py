"""Write a transformers MoE model's modeling file with fused experts, a diff and a signature."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a name; no weights are read")
    parser.add_argument("--out", metavar="FOLDER", type=Path, required=True, help="where to write")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="only say what is stale or was edited")
    mode.add_argument("--force", action="store_true", help="overwrite files that were edited")


def run(arguments: argparse.Namespace) -> int:
    from megaweave.codegen import _folder, _models

    try:
        draft = _models.draft(arguments.model)
    except ModuleNotFoundError as error:
        print(f"megaweave codegen: {error}", file=sys.stderr)
        return 1
    folder = arguments.out
    if arguments.check:
        with _folder.locked(folder.resolve()):
            problems = _folder.problems(folder, draft)
        print("\n".join(problems) or f"{folder} is up to date")
        return 1 if problems else 0
    wrote = _folder.publish(folder, draft, arguments.force)
    print(f"wrote {folder / draft.module}.py" if wrote else f"{folder} is up to date")
    return 0
