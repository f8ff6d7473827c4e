"""LoRA of rank 8 on attention and experts: a training step, and decoding with the adapter."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import llama_peer
import megaweave.hf
from llama_tables import random_ids, time_generate
from sampling import Table, median_ratio, milliseconds, verdict

TOKENS = 256


def _adapt(model: Any, has_experts: bool = True) -> Any:
    torch.manual_seed(0)
    config = LoraConfig(
        r=8,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] if has_experts else None,
    )
    return get_peft_model(model, config)


def _stepper(model: Any, ids: torch.Tensor) -> Callable[[], tuple[float, float]]:
    # A rate of zero costs the same, and keeps the steps comparable.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0, fused=True)

    def step() -> tuple[float, float]:
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start, loss.item()

    return step


def _training(options: Namespace, table: Table) -> None:
    ids, size = random_ids(1, TOKENS), {"num_hidden_layers": options.layers}

    def ours(has_experts: bool = True, **how: Any) -> Any:
        return _adapt(megaweave.hf.load(options.model, **size, **how), has_experts)

    models = {
        "": ours(dtype="bfloat16"),
        "stock PEFT": _adapt(AutoModelForCausalLM.from_pretrained(options.model, **size)),
        "frozen experts": ours(False, dtype="bfloat16"),
        "fp32": ours(dtype="float32"),
    }
    steps = {name: _stepper(model.train(), ids) for name, model in models.items()}
    losses = [step()[1] for step in steps.values()]
    if max(losses) > 1.02 * min(losses):
        raise SystemExit(f"wrong result: the losses are {losses}")
    rounds = [{name: step()[0] for name, step in steps.items()} for _ in range(options.rounds)]
    times = {name: [each[name] for each in rounds] for name in steps}
    for name, most in (("stock PEFT", 1 / 5), ("frozen experts", 1.2), ("fp32", 1.05)):
        _row(table, f"a bf16 step, beside {name}", times[""], times[name], most)


def _row(table: Table, job: str, ours: list[float], other: list[float], most: float) -> None:
    ratio, cells = median_ratio(ours, other), (milliseconds(median(t)) for t in (ours, other))
    table.row(job, *cells, f"{ratio:.2f}", f"{most:.2f} {verdict(ratio <= most)}")


def lora(options: Namespace) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    columns = "Job".ljust(37), "Megaweave", "Other", "Ratio", "Target"
    table = Table(f"LoRA on {options.model}, in ms", *columns)
    _training(options, table)
    path = llama_peer.file_of(options.model, "q4_k_m")
    models = _adapt(megaweave.hf.load(path)).eval(), megaweave.hf.load(path)
    rounds = [
        [1 / time_generate(model, random_ids(1, 1), 16)[1] for model in models]
        for _ in range(1 + options.rounds)
    ]
    _row(table, "a Q4_K_M token, beside no adapter", *map(list, zip(*rounds[1:], strict=True)), 1.2)
