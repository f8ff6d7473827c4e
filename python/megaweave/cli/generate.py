"""Generate text greedily. Under torchrun, the ranks share the experts and the prompts."""

import argparse

from megaweave.cli._model_arguments import add_model_arguments, add_ranks, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_ranks(parser)
    add = parser.add_argument
    add("prompts", nargs="+", metavar="prompt")
    add("--max-new-tokens", type=positive, default=64, help="(default: %(default)s)")
    add("--raw", action="store_true", help="do not apply the chat template")
    add("--stock", action="store_true", help="use transformers without Megaweave, to compare")


def run(arguments: argparse.Namespace) -> int:
    from megaweave.cli import _job, _text_generation

    is_gguf = arguments.model.lower().endswith(".gguf")
    if arguments.stock and (
        arguments.quantize or arguments.precision or arguments.ranks or is_gguf
    ):
        raise ValueError("--stock takes no --quantize, --precision, --ranks or GGUF file")
    if arguments.ranks:
        _job.check_alone()
    return _job.run(_text_generation.generate, arguments)
