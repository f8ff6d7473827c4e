"""Whole models through `generate`, beside llama.cpp on the same files and threads."""

from __future__ import annotations

import multiprocessing
import re
import time
from argparse import Namespace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils import logging

import llama_peer
import megaweave.hf
import qwen_file
from floor import Limits
from megaweave.cli._text_generation import Stopwatch
from sampling import Table, median_ratio, verdict

PROMPT, NEW, DEPTH, SEQUENCES, ROUNDS = 512, 48, 4096, 8, 3
# Of decoding, the share of the floor; of a prefill, the multiple of llama.cpp.
TARGETS = {"q4_k_m": (0.65, 3), "q8_0": (0.65, 1), "bf16": (0.75, 4)}


def random_ids(sequences: int, length: int) -> Tensor:
    """Random ones, as llama.cpp's benchmarks draw."""
    return torch.randint(100, 30000, (sequences, length))


def time_generate(model: Any, ids: Tensor, new: int, **options: Any) -> tuple[float, float]:
    """Tokens a second, up to the first new one and from there on."""
    watch = Stopwatch()
    options |= {"attention_mask": torch.ones_like(ids), "eos_token_id": None, "do_sample": False}
    model.generate(ids, max_new_tokens=new + 1, streamer=watch, **options)
    assert megaweave.hf.path_of(model).is_fused and len(watch.times) == new + 2
    start, first, *_, last = watch.times
    return ids.numel() / (first - start), len(ids) * new / (last - first)


def _bytes_a_token(model: Any) -> float:
    total = 0.0
    for name, each in model.named_parameters():
        if each.dim() == 3:
            total += each.nbytes * model.config.num_experts_per_tok / len(each)
        elif "embed_tokens" not in name or model.config.tie_word_embeddings:
            total += each.nbytes
    return total


def _decode(model: Any, limits: Limits) -> tuple[float, float]:
    """Its rate and its share of the floor, in short turns with the bandwidth's measurements."""
    rates, bandwidths = [], []
    for _ in range(6):
        bandwidths.append(limits.measure()[1])
        rates.append(time_generate(model, random_ids(1, 1), NEW // 3)[1])
    return median(rates), _bytes_a_token(model) * median_ratio(rates, bandwidths)


class _Rows:
    def __init__(self, table: Table, *names: str) -> None:
        self.table, self.names = table, names

    def add(self, job: str, ours: Any, theirs: Any, least: float, floor: Any = None) -> None:
        ratio, share = median_ratio(ours, theirs), f"{floor[0]:.0%}" if floor else "-"
        is_met = ratio >= least and (not floor or floor[0] >= floor[1])
        figures = f"{median(ours):.1f}", f"{median(theirs):.1f}", f"{ratio:.2f}", share
        self.table.row(*self.names, job, *figures, verdict(is_met))


def _short(rows: _Rows, model: Any, path: Path, limits: Limits, form: str) -> None:
    time_generate(model, random_ids(1, PROMPT), 2)
    ours, shares, theirs = [], [], []
    for _ in range(ROUNDS):
        rate, share = _decode(model, limits)
        ours.append((time_generate(model, random_ids(1, PROMPT), 1)[0], rate))
        shares.append(share)
        theirs.append([each[0] for each in llama_peer.rates(path, PROMPT, NEW)])
    prefill, decode = zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
    rows.add(f"prefill of {PROMPT}", *prefill, TARGETS[form][1])
    rows.add("decode", *decode, 1.2, (median(shares), TARGETS[form][0]))


def _rounded(rows: _Rows, model: Any, path: Path) -> None:
    """With activations in bf16, as llama.cpp has them beside bf16 weights."""
    time_generate(model, random_ids(1, PROMPT), 1)
    theirs = llama_peer.rates(path, PROMPT, 0, repeats=ROUNDS)[0]
    ours = [time_generate(model, random_ids(1, PROMPT), 1)[0] for _ in range(ROUNDS)]
    rows.add('prefill, precision="bf16"', ours, theirs, TARGETS["bf16"][1])


@torch.no_grad()
def _long(rows: _Rows, model: Any, path: Path) -> None:
    ids, cache, ours = random_ids(1, DEPTH + 1), DynamicCache(), []
    model(ids[:, :-1], cache=cache, logits_to_keep=1)
    theirs = llama_peer.rates(path, 0, NEW, DEPTH, ROUNDS)[0]
    for _ in range(ROUNDS):
        ours.append(time_generate(model, ids, NEW, cache=cache)[1])
        cache.crop(DEPTH - cache.get_seq_length())
    rows.add(f"decode after {DEPTH}", ours, theirs, 1.3)
    rounds = [
        (
            time_generate(model, random_ids(SEQUENCES, 8), NEW)[1],
            llama_peer.batch_rate(path, SEQUENCES, 8, NEW),
        )
        for _ in range(ROUNDS)
    ]
    rows.add(f"decode of {SEQUENCES} at once", *zip(*rounds, strict=True), 1.3)


def _anonymous_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _load_and_fill(path: Path, threads: int) -> tuple[float, int]:
    """In a process of its own: the seconds to load, and the memory beside the file."""
    torch.set_num_threads(threads)
    logging.disable_progress_bar()
    before, start = _anonymous_bytes(), time.perf_counter()
    model = megaweave.hf.load(path)
    megaweave.hf.path_of(model)
    seconds, cache = time.perf_counter() - start, DynamicCache()
    time_generate(model, random_ids(1, DEPTH), 4, cache=cache)
    return seconds, _anonymous_bytes() - before


def llama(options: Namespace) -> None:
    logging.disable_progress_bar()
    limits = Limits(options.build)
    columns = "Weights", "Job".ljust(25), "Megaweave", "llama.cpp", "Ratio", "Of floor"
    table = Table(f"{options.model}, in tokens a second", *columns, "Targets")
    for form in options.format or TARGETS:
        path = llama_peer.file_of(options.model, form)
        model = megaweave.hf.load(path)
        rows = _Rows(table, form)
        _short(rows, model, path, limits, form)
        if form == "q4_k_m":
            _long(rows, model, path)
        if form == "bf16":
            _rounded(rows, megaweave.hf.load(path, precision="bf16"), path)


def large(options: Namespace) -> None:
    logging.disable_progress_bar()
    path = llama_peer.FOLDER / "qwen3-30b-a3b-12-layers.gguf"
    if not path.exists():
        qwen_file.write(path)
    columns = "Job".ljust(14), "Megaweave", "llama.cpp", "Ratio", "Of floor", "Targets"
    table = Table("Twelve layers of Qwen3-30B-A3B's shape in Q4_K_M, in tokens a second", *columns)
    _short(_Rows(table), megaweave.hf.load(path), path, Limits(options.build), "q4_k_m")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seconds, size = pool.apply(_load_and_fill, (path, options.threads))
    print(
        f"\nIt loads in {seconds:.1f} s, and takes {size / 1e9:.2f} GB beside the file at {DEPTH} "
        f"tokens: {verdict(seconds < 5 and size < 1e9)}"
    )


@torch.no_grad()
def divergence(options: Namespace) -> None:
    logging.disable_progress_bar()
    text = Path(__file__).parents[1] / "docs/architecture.md"
    columns = "Weights", "Megaweave", "llama.cpp", "Ratio", "Target"
    table = Table("KL divergence from stock transformers in fp32, a token", *columns)

    def predict(model: Any, ids: Tensor) -> Tensor:
        """With the floor that llama.cpp puts under those that it saves."""
        values = model(ids, logits_to_keep=PROMPT // 2).logits[:, :-1].log_softmax(-1)
        return values.clamp(min=values.amax(-1, keepdim=True) - 16)

    exact = None
    for form in ("q4_k_m", "q8_0"):
        path = llama_peer.file_of(options.model, form)
        ids, theirs = llama_peer.log_probabilities(path, text, 6, PROMPT)
        if exact is None:
            exact = predict(
                AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"), ids
            )
        both = predict(megaweave.hf.load(path), ids), theirs
        a, b = (float((exact.exp() * (exact - each)).sum(-1).mean()) for each in both)
        table.row(form, f"{a:.4f}", f"{b:.4f}", f"{a / b:.2f}", verdict(a <= 1.1 * b))
