"""Runs `megaweave finetune` in this process, or on ranks."""

from safetensors.torch import load_file

from megaweave import cli
from support import ranks


def arguments_of(model, text, output, *others):
    usual = ("--output", output, "--sequence-length", 48, "--learning-rate", 0.01, "--threads", 1)
    return [*map(str, ("finetune", model, text, *usual, *others))]


def finetune(*arguments, size=1):
    if size > 1:
        assert (
            ranks.run(size, ranks.as_under_torchrun, cli.main, arguments_of(*arguments))
            == [0] * size
        )
    else:
        assert cli.main(arguments_of(*arguments)) == 0


def weights(output):
    return load_file(next(output.glob("latest/*model.safetensors")))
