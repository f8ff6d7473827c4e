"""A whole transformers model on one set of weights, with its default experts and with ours."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import megaweave.hf  # noqa: F401 (registers the implementation)
from sampling import Table, beside, median_ratio, milliseconds, verdict
from workload import DTYPES

PROMPT_TOKENS = 128
DECODE_TOKENS = 8

# Rounds end once they have taken this long.
ROW_SECONDS = 8

# bf16 rounding flips some choices of experts, so whole models agree only loosely.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.2}


def _load(options: Namespace, dtype: str, layers: int | None = None) -> tuple[Any, Tensor]:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(options.model)
        config.num_hidden_layers = min(layers or config.num_hidden_layers, config.num_hidden_layers)
        model = AutoModelForCausalLM.from_pretrained(
            options.model, config=config, dtype=DTYPES[dtype]
        )
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except OSError as error:
        raise SystemExit(
            f"cannot load {options.model}; name another with --model: {error}"
        ) from None
    text = (Path(__file__).parent / "prompt.txt").read_text()
    return model, tokenizer(text, return_tensors="pt").input_ids


def _compare(
    model: Any,
    dtype: str,
    rounds: int,
    run: Callable[[], Tensor],
    prepare: Callable[[], object] = lambda: None,
) -> tuple[list[float], list[float]]:
    """Seconds of `run` with Megaweave and with the default. Its results must agree."""
    default = model.config._experts_implementation
    seconds: dict[str, list[float]] = {"megaweave": [], default: []}

    def sample(name: str) -> tuple[float, Tensor]:
        model.set_experts_implementation(name)
        prepare()
        start = time.perf_counter()
        result = run()
        return time.perf_counter() - start, result.float()

    sample("megaweave")  # Touches the weights and whatever else both reuse.
    while len(seconds[default]) < rounds and sum(map(sum, seconds.values())) < ROW_SECONDS:
        results = []
        for name, samples in seconds.items():
            taken, result = sample(name)
            samples.append(taken)
            results.append(result)
        error = float((results[0] - results[1]).norm() / results[1].norm())
        if not error <= TOLERANCES[dtype]:
            raise SystemExit(f"wrong result: the models differ by {error:.1e}")
    return seconds["megaweave"], seconds[default]


def _cells(ours: list[float], stock: list[float]) -> list[str]:
    return [milliseconds(median(ours)), beside(stock, ours), verdict(median_ratio(stock, ours) > 1)]


@torch.no_grad()
def _infer(options: Namespace, dtype: str, table: Table) -> None:
    model, ids = _load(options, dtype)
    prompt, rest = ids[:, :PROMPT_TOKENS], ids[:, PROMPT_TOKENS : PROMPT_TOKENS + DECODE_TOKENS]
    cache: Any = None

    def prefill() -> Tensor:
        nonlocal cache
        output = model(prompt, logits_to_keep=1, use_cache=True)
        cache = output.past_key_values
        return output.logits

    def rewind() -> None:
        if extra := cache.get_seq_length() - PROMPT_TOKENS:
            cache.crop(-extra)

    def decode() -> Tensor:
        return torch.cat([model(token, cache=cache).logits for token in rest.split(1, 1)])

    table.row(
        dtype,
        f"prefill of {PROMPT_TOKENS}",
        *_cells(*_compare(model, dtype, options.rounds, prefill)),
    )
    both = _compare(model, dtype, options.rounds, decode, rewind)
    table.row(
        dtype, "decode, a token", *_cells(*([s / DECODE_TOKENS for s in one] for one in both))
    )


def model(options: Namespace) -> None:
    table = Table(
        f"{options.model}, in ms",
        "Weights",
        "Job".ljust(15),
        "Megaweave",
        "transformers".ljust(14),
        "Target",
    )
    for dtype in options.dtype:
        _infer(options, dtype, table)


def _train(options: Namespace, dtype: str, table: Table) -> None:
    model, ids = _load(options, dtype, options.layers)
    model.train()
    batch = ids[:, :PROMPT_TOKENS]
    # A rate of zero costs the same, and keeps the steps comparable.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    first = next(p for name, p in model.named_parameters() if "experts" in name)

    def train() -> Tensor:
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        gradient = first.grad.flatten()[::97].clone()
        optimizer.zero_grad()
        return gradient

    table.row(dtype, *_cells(*_compare(model, dtype, options.rounds, train)))


def step(options: Namespace) -> None:
    table = Table(
        f"An AdamW step on {PROMPT_TOKENS} tokens and the first {options.layers} layers "
        f"of {options.model}, in ms",
        "Weights",
        "Megaweave",
        "transformers".ljust(14),
        "Target",
    )
    for dtype in options.dtype:
        _train(options, dtype, table)
