"""Passes of an MoE layer for the tools to capture."""

import functools

import torch.distributed as dist

from megaweave.diagnostics import dumper, profiler
from support import layers

LAYER = layers.Layer()
ODD_NAME = '=<b a="1">&,\\\x1b[2J\N{SNOWMAN}/../'


def forward(layer=LAYER, **options):
    return functools.partial(layers.call, layer.module(**options), layer.inputs())


def on_rank(rank, size, layer, tensors):
    """A function that makes both passes with this rank's share."""
    module = layer.module(ep_group=dist.group.WORLD if size > 1 else None, name="layer")
    tokens = slice(rank * layer.tokens // size, (rank + 1) * layer.tokens // size)
    return functools.partial(
        layers.results, module, layers.share(tensors, tokens, module.local_experts)
    )


def profile_rank(rank, size, folder, layer, tensors):
    passes = on_rank(rank, size, layer, tensors)
    wanted = passes()
    with profiler.profile() as capture:
        layers.assert_same(passes(), wanted)
    capture.export_chrome_trace(folder / f"rank{rank}.json")


def dump_rank(rank, size, config, layer, tensors):
    passes = on_rank(rank, size, layer, tensors)
    with dumper.dump(config):
        passes()
