"""Serve a model with transformers' OpenAI-compatible server."""

import argparse

from megaweave.cli._model_arguments import add_model_arguments, add_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_ranks(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the server checks no key (default: %(default)s)")
    add("--port", type=int, default=8000, help="(default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    from megaweave.cli import _job
    from megaweave.cli._serving.server import serve

    _job.check_alone()
    serve(arguments)
    return 0
