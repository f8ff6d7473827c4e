"""One sequence on two ranks of this host, beside one rank with all their workers."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from transformers.utils import logging

import llama_peer
import megaweave.hf
from llama_tables import PROMPT, random_ids, time_generate
from megaweave.cli import _topology
from sampling import Table, beside, median_ratio, milliseconds, verdict

RANKS, NEW = 2, 24


def _seconds(model: Any, cpus: set[int], threads: int, seed: int) -> tuple[float, float]:
    """For a prompt, and for a token."""
    _topology.move_to(cpus)
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    prefill = PROMPT / time_generate(model, random_ids(1, PROMPT), 1)[0]
    return prefill, 1 / time_generate(model, random_ids(1, 1), NEW)[1]


def _rank(rank: int, store: str, options: Namespace, sources: dict[str, Any]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    everywhere, own = os.sched_getaffinity(0), _topology.cpus_of(rank, RANKS)
    workers, title = max(1, options.threads // RANKS), f"{options.model} on {RANKS} ranks, in ms"
    columns = "Weights", "Job".ljust(14), "Slices", "One rank", "Whole experts", "Held", "Targets"
    table = Table(title, *columns) if rank == 0 else None
    for form, source in sources.items():
        shared = [
            megaweave.hf.load(source, dist.group.WORLD, placement=each)
            for each in ("slices", "experts")
        ]
        alone, rounds = megaweave.hf.load(source) if table else None, []
        for seed in range(1 + min(options.rounds, 5)):
            rounds.append([_seconds(model, own, workers, seed) for model in shared])
            if table:
                rounds[-1].insert(1, _seconds(alone, everywhere, RANKS * workers, seed))
            dist.barrier()
        if not table:
            continue
        held, total = (sum(p.nbytes for p in model.parameters()) for model in (shared[0], alone))
        for index, job in enumerate((f"prefill of {PROMPT}", "a token")):
            ours, one, experts = ([each[who][index] for each in rounds[1:]] for who in range(3))
            is_met = median_ratio(ours, one) <= 1.15 and median_ratio(ours, experts) < 1
            cells = milliseconds(median(ours)), beside(one, ours), beside(experts, ours)
            met = verdict(is_met and held <= 0.6 * total) if index else "-"
            table.row(form, job, *cells, f"{held / total:.0%}", met)
    dist.destroy_process_group()


def slices(options: Namespace) -> None:
    sources = {"Q4_K_M": llama_peer.file_of(options.model, "q4_k_m"), "bf16": options.model}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"{folder}/store", options, sources), RANKS)
