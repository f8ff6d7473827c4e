"""Prints the tables of docs/performance.md, which also explains the method."""

from __future__ import annotations

import argparse
import ctypes
import importlib
import importlib.metadata
import time
from pathlib import Path

import torch

from workload import DTYPES, LAYOUTS, ROUTINGS, SHAPES

# Each table is the function of that name in its module.
TABLES = {
    "llama": "llama_tables",
    "large": "llama_tables",
    "divergence": "llama_tables",
    "slices": "slices_table",
    "lora": "lora_table",
    "forward": "layer_tables",
    "backward": "layer_tables",
    "packed": "packed_table",
    "model": "model_tables",
    "step": "model_tables",
    "ranks": "rank_tables",
    "tcp": "rank_tables",
    "gate": "block_tables",
    "block": "block_tables",
    "launch": "runtime_tables",
    "graph": "graph_table",
    "overlap": "runtime_tables",
    "crowded": "runtime_tables",
    "profiling": "profiling_table",
    "memory": "memory_table",
    "skew": "model_tables",
    "mhc": "mhc_table",
    "scaling": "scaling_table",
    "growth": "growth_table",
    "replay": "runtime_tables",
}

PEERS = ("transformers", "loop", "ggml", "kt")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--build", type=Path, required=True, help="a build folder configured with -DMW_BENCH=ON")
    add("--table", nargs="+", choices=list(TABLES), default=list(TABLES), help="default: all")
    for name, choices in (
        ("shape", SHAPES),
        ("dtype", DTYPES),
        ("layout", LAYOUTS),
        ("routing", ROUTINGS),
    ):
        add(f"--{name}", nargs="+", choices=list(choices), help="default: each table's own")
    add("--format", nargs="+", help="of quantised weights (default: each shape's own)")
    add("--tokens", nargs="+", type=positive, help="tokens a rank (default: each table's own)")
    add("--rounds", type=positive, default=11, help="samples of each contender (default: 11)")
    add("--threads", type=positive, default=torch.get_num_threads(), help="default: PyTorch's")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="of a layer (default: all)")
    add(
        "--deadline",
        type=float,
        default=4,
        help="leave out transformers where a call would take more seconds (default: 4; or inf)",
    )
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    add("--layers", type=positive, default=4, help="layers of the trained model (default: 4)")
    return parser.parse_args()


def describe(options: argparse.Namespace) -> str:
    from megaweave import _loader

    name = ctypes.c_char_p()
    _loader.check(_loader.library().mw_instruction_set(ctypes.byref(name)))
    parts = [f"Megaweave on {(name.value or b'').decode()} with {options.threads} threads"]
    parts += [f"{p} {importlib.metadata.version(p)}" for p in ("torch", "transformers")]
    if "ggml" in options.peers and {"forward", "packed"} & set(options.table):
        parts.append(importlib.import_module("ggml_peer").describe())
    return "; ".join(parts)


def main() -> None:
    options = parse()
    torch.set_num_threads(options.threads)
    print(describe(options), flush=True)
    for table in options.table:
        start = time.perf_counter()
        getattr(importlib.import_module(TABLES[table]), table)(options)
        print(f"\n--table {table} took {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
