"""The three kinds of sharded model, each with the unsharded twin that it must match."""

import copy

import torch
import torch.distributed as dist

from hf.models import assert_close, small_model, tokens
from megaweave import ExpertShard, MegaMoe
from megaweave.codegen import generate_model, load_model
from megaweave.hf import data_parallel, shard_experts

KINDS = ("hook", "block", "generated")
EXPERTS = 5  # Uneven on two ranks and on three.


def stock_model(experts=EXPERTS):
    return small_model("qwen3_moe", "eager", num_experts=experts, num_hidden_layers=1).train()


def prepare(folder):
    """Writes what `sharded_model` needs for a generated model."""
    stock_model().save_pretrained(folder / "stock")
    generate_model(folder / "stock", folder / "fused")
    return folder


def sharded_model(kind, folder=None, group=None, experts=EXPERTS):
    group = group or dist.group.WORLD
    if kind == "generated":
        return load_model(folder / "fused", folder / "stock", group).train()
    model = stock_model(experts)
    if kind == "hook":
        return shard_experts(model, group)
    for layer in model.model.layers:
        layer.mlp = MegaMoe.from_module(layer.mlp, group)
    return model


def whole(state):
    """Collective."""
    return {
        key: value.full_tensor() if isinstance(value, ExpertShard) else copy.deepcopy(value)
        for key, value in state.items()
    }


def assert_same_state(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for key, value in whole(actual).items():
        assert_close(value, expected[key], tolerance, key)


def train(model, optimizer, steps, size, rank=None, step_with=None):
    """On `size` sequences a step: all of them, or with a `rank` its own."""
    parallel = model if rank is None else data_parallel(model)
    for step in steps:
        batch = tokens(size, 9, seed=step)
        batch = batch if rank is None else batch[rank, None]
        loss = parallel(batch, labels=batch, use_cache=False).loss
        if step_with:
            step_with(loss, step)
        else:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        optimizer.zero_grad()
