"""Fine-tune a model on a text, or on chats in JSON Lines. The same command resumes a run."""

import argparse
import math
import re
from pathlib import Path

from megaweave.cli._model_arguments import add_model_arguments, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, None, "float32, or auto with --lora")
    add = parser.add_argument
    add("data", type=Path, help='a text, or lines such as {"messages": [...]}')
    add("--output", type=Path, required=True, help="the folder for checkpoints")
    add("--lora", type=positive, metavar="RANK", help="train an adapter of attention and experts")
    add("--learning-rate", type=float, help="AdamW's (default: 1e-5, or 2e-4 with --lora)")
    add("--held-out", type=float, metavar="SHARE", help="of the data, to evaluate (default: 0.05)")
    add("--recompute", action="store_true", help="gradient checkpointing: less memory, more time")
    add("--keep-checkpoints", action="store_true", help="all of them (default: only the newest)")
    for flag, kind, default, meaning in (
        ("--steps", positive, 100, "in all, with those of the run that is resumed"),
        ("--save-every", positive, 50, "steps between checkpoints"),
        ("--batch-size", positive, 1, "sequences for each rank and step"),
        ("--sequence-length", positive, 256, "tokens"),
        ("--max-norm", float, 1.0, "of the gradient over all ranks"),
        ("--only", str, ".", "train only the parameters whose names match this regular expression"),
        ("--encoding", str, "utf-8", "of the data"),
        ("--seed", int, 0, "for shuffling and dropout"),
    ):
        add(flag, type=kind, default=default, help=f"{meaning} (default: {default})")


def _complete(options: argparse.Namespace) -> None:
    options.dtype = options.dtype or ("auto" if options.lora else "float32")
    if options.learning_rate is None:
        options.learning_rate = 2e-4 if options.lora else 1e-5
    if options.sequence_length < 2:
        raise ValueError("--sequence-length must be at least 2")
    if not (0 < options.learning_rate < math.inf and options.max_norm > 0):
        raise ValueError("--learning-rate and --max-norm must be positive")
    if not 0 <= (options.held_out or 0) < 1:
        raise ValueError("--held-out must be at least 0, and less than 1")
    try:
        re.compile(options.only)
    except re.error as error:
        raise ValueError(f"--only {options.only!r}: {error}") from None


def run(arguments: argparse.Namespace) -> int:
    _complete(arguments)
    from megaweave.cli import _job
    from megaweave.cli._tuning.loop import finetune

    return _job.run(finetune, arguments)
