"""A whole model at ten times the context, layers and batch, against the growth of the work."""

from __future__ import annotations

import time
from argparse import Namespace
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import megaweave.experts
import megaweave.hf
from sampling import Table, median_ratio, milliseconds, verdict
from scaling_table import FACTOR, SLACK

HIDDEN, INNER, TOP_K = 512, 256, 4
USUAL = {"context": 512, "layers": 2, "batch": 1}


def _case(context: int, layers: int, batch: int) -> tuple[Any, torch.Tensor, int]:
    """A model, its prompts, and their multiply-adds."""
    config = Qwen3MoeConfig(
        vocab_size=1000,
        hidden_size=HIDDEN,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=8,
        moe_intermediate_size=INNER,
        num_experts=16,
        num_experts_per_tok=TOP_K,
    )
    model = megaweave.hf.fuse(AutoModelForCausalLM.from_config(config).eval())
    # Of the last layer, only the last token needs what follows attention.
    early, late = 3 * HIDDEN + context, HIDDEN + 3 * INNER * TOP_K
    work = batch * context * HIDDEN * (layers * early + (layers - 1) * late)
    return model, torch.randint(1000, (batch, context)), work


def _prefill(model: Any, ids: torch.Tensor) -> tuple[float, int]:
    """Its seconds, and the bytes of its workspace and its cache."""
    start = time.perf_counter()
    cache = model(ids, logits_to_keep=1).past_key_values
    seconds = time.perf_counter() - start
    workspace = megaweave.MegaMoeExperts(1, 1, 1, 1).workspace_stats()["private_bytes"]
    return seconds, workspace + sum(layer.pages.nbytes for layer in cache.layers)


@torch.no_grad()
def growth(options: Namespace) -> None:
    table = Table(
        "A prefill of a small model", "Ten times the", "Work", "ms".ljust(14), "Memory", "Target"
    )
    cases = [_case(**USUAL), *(_case(**USUAL | {key: FACTOR * n}) for key, n in USUAL.items())]
    memory = []
    for model, ids, _ in cases:
        megaweave.experts.reset()
        memory.append(_prefill(model, ids)[1])
    rounds = [[_prefill(model, ids)[0] for model, ids, _ in cases] for _ in range(options.rounds)]
    usual, *others = zip(*rounds, strict=True)
    for name, seconds, case, held in zip(USUAL, others, cases[1:], memory[1:], strict=True):
        work, slower, larger = case[2] / cases[0][2], median_ratio(seconds, usual), held / memory[0]
        cells = f"{work:.1f}x", f"{milliseconds(median(seconds))} ({slower:.1f}x)", f"{larger:.1f}x"
        table.row(name, *cells, verdict(slower <= work * SLACK and larger <= FACTOR))
