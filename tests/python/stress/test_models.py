"""Whole models: long use, ranks that die or stop, and growth."""

import ctypes
import gc
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import DynamicCache

import megaweave
import megaweave.experts
from fused.subjects import fused, stock
from hf.models import tokens
from megaweave.hf import load
from stress.modules import quick_or_full
from stress.test_memory import LIBC, PR_SET_THP_DISABLE, footprint
from support import ranks

LONG = {"max_position_embeddings": 1 << 16}


def converse(rank, size, count):
    LIBC.prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    model, choices = fused("qwen3_moe", **LONG), random.Random(0)
    how = {"do_sample": True, "eos_token_id": None}

    def talk(turns, longest):
        ids, cache, made = tokens(1, 1), DynamicCache(), 0
        for _ in range(turns):
            ids = torch.cat([ids, tokens(1, choices.randint(1, longest))], 1)
            made += (new := choices.randint(1, longest))
            mask = torch.ones_like(ids)
            ids = model.generate(
                ids, attention_mask=mask, past_key_values=cache, max_new_tokens=new, **how
            )
        return made

    def run(left):
        while left > 0:
            left -= talk(choices.randint(1, 6), choices.choice((4, 40, 200)))
        # The same last conversation leaves the same buffers.
        model.generate(tokens(1, 200), max_new_tokens=1)
        return footprint()

    talk(2, 4)
    gc.collect()
    gc.freeze()
    return run(count // 5), run(count - count // 5)


def test_conversations_of_changing_lengths_leave_nothing_behind():
    with ranks.Ranks(1) as fresh:
        [(first, last)] = fresh.run(converse, quick_or_full(2000, 100_000), timeout=1800)
    print(f"\nafter a fifth: {first}\nat the end:    {last}")
    slack = {"descriptors": 0, "threads": 0, "objects": 100, "malloc KiB": 256}
    assert all(last[name] <= first[name] + each for name, each in slack.items())
    assert last["resident KiB"] <= first["resident KiB"] + 4096


@torch.no_grad()
def prefill_forever(rank, size, folder, placement):
    model = load(folder, dist.group.WORLD, placement=placement)
    while True:
        model(tokens(1, 1000), logits_to_keep=1)
        (folder / f"{rank} runs").touch()


@pytest.mark.parametrize("placement", ["experts", "slices"])
@pytest.mark.parametrize("what", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_dies_or_stops_in_a_launch_is_named(placement, what, tmp_path):
    stock("mixtral", num_hidden_layers=8, sliding_window=None, **LONG).save_pretrained(tmp_path)
    for trial in range(quick_or_full(1, 8)):
        marks = [tmp_path / f"{rank} runs" for rank in range(3)]
        with ranks.Ranks(3, MEGAWEAVE_TIMEOUT="3") as fresh:
            fresh.start(prefill_forever, tmp_path, placement)
            deadline = time.monotonic() + 100
            while not all(map(Path.exists, marks)):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            time.sleep(random.Random(trial).uniform(0, 0.1))
            os.kill(fresh.pids[victim := (trial + 1) % 3], what)
            outcomes = fresh.collect(30, without=victim)
        for outcome in outcomes[:victim] + outcomes[victim + 1 :]:
            assert isinstance(outcome, megaweave.Error) and f"rank {victim}" in str(outcome), (
                outcome
            )
        for mark in marks:
            mark.unlink()


@torch.no_grad()
def memory_of(layers=2, batch=1, context=200):
    """The bytes of the workspace and of the cache."""
    megaweave.experts.reset()
    model = fused("qwen3_moe", num_hidden_layers=layers, **LONG)
    cache = model(tokens(batch, context), logits_to_keep=1).past_key_values
    workspace = megaweave.MegaMoeExperts(1, 1, 1, 1).workspace_stats()["private_bytes"]
    return workspace, sum(layer.pages.nbytes for layer in cache.layers)


def test_ten_times_the_context_batch_or_layers_take_at_most_ten_times_the_memory():
    workspace, cache = memory_of()
    for larger in ({"context": 2000}, {"batch": 10}, {"layers": 20}):
        found = memory_of(**larger)
        assert cache < found[1] <= 10 * cache
        assert found[0] <= (1.1 if "layers" in larger else 5) * workspace
