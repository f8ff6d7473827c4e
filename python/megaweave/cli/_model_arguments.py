"""The arguments of the commands that load a model. Importing this is quick."""

import argparse

from megaweave._abi import PRECISIONS


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def add_model_arguments(
    parser: argparse.ArgumentParser, dtype: str | None = "auto", in_words: str = "auto"
) -> None:
    add = parser.add_argument
    add(
        "model",
        help="a name on the Hub, a folder, an adapter's, a GGUF file, or NAME:FILE.gguf on the Hub",
    )
    add(
        "--dtype",
        choices=["auto", "float32", "bfloat16"],
        default=dtype,
        help=f"of the weights; auto is the checkpoint's (default: {in_words})",
    )
    add("--quantize", choices=["q8_0", "q4_0", "mxfp4"], help="float weights, as they load")
    add(
        "--precision",
        choices=PRECISIONS[1:],
        help="of activations (default: int8 beside integer weights, and else fp32)",
    )
    add("--threads", type=positive, help="for each rank (default: its share of the cores)")


def add_ranks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=positive,
        help="processes, each with a slice of every matrix (default: one for each NUMA node)",
    )
