"""Hold a conversation with a model in the terminal."""

import argparse

from megaweave.cli._model_arguments import add_model_arguments, add_ranks, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_ranks(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", type=positive, default=2048, help="in a reply (default: %(default)s)")
    add("--temperature", type=float, help="0 is greedy (default: the model's own)")


def run(arguments: argparse.Namespace) -> int:
    from megaweave.cli import _job, _text_generation

    if arguments.temperature is not None and not 0 <= arguments.temperature < 1e6:
        raise ValueError(f"--temperature is {arguments.temperature}; it must be 0 or more")
    _job.check_alone()
    return _job.run(_text_generation.chat, arguments)
