"""llama.cpp's own programs: its converter, its quantiser and its benchmarks."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from torch import Tensor

FOLDER = Path(os.environ.get("LLAMA_DIR", Path.home() / ".cache/megaweave/llama"))


def _run(program: str, *arguments: object) -> str:
    is_script = program.endswith(".py")
    command = (
        [sys.executable, FOLDER / "src" / program]
        if is_script
        else [FOLDER / "build/bin" / program]
    )
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise SystemExit(f"{program} failed: {done.stderr[-2000:]}")
    return done.stdout


def _threads() -> tuple[str, int]:
    return "-t", torch.get_num_threads()


def file_of(model: str, form: str) -> Path:
    """Made once."""
    path = FOLDER / f"{Path(model).name}-{form}.gguf"
    partial = path.with_suffix(".partial")
    if not path.exists():
        if form == "bf16":
            source = model if Path(model).is_dir() else snapshot_download(model)
            _run("convert_hf_to_gguf.py", source, "--outtype", form, "--outfile", partial)
        else:
            _run("llama-quantize", file_of(model, "bf16"), partial, form)
        partial.rename(path)
    return path


def rates(path: Path, prompt: int, new: int, depth: int = 0, repeats: int = 1) -> list[list[float]]:
    """Tokens a second in each repeat: of the prefill if there is a `prompt`, and of decoding."""
    sizes = "-p", prompt, "-n", new, "-d", depth, "-r", repeats
    return [
        each["samples_ts"]
        for each in json.loads(_run("llama-bench", "-m", path, *_threads(), *sizes, "-o", "json"))
    ]


def batch_rate(path: Path, sequences: int, prompt: int, new: int) -> float:
    sizes = "-c", 4096, "-npp", prompt, "-ntg", new, "-npl", sequences
    text = _run("llama-batched-bench", "-m", path, *_threads(), *sizes, "--output-format", "jsonl")
    return next(json.loads(line)["speed_tg"] for line in text.splitlines() if "speed_tg" in line)


def log_probabilities(path: Path, text: Path, chunks: int, length: int) -> tuple[Tensor, Tensor]:
    """The tokens of each chunk, and what it predicts at each of its second half but the last."""
    with tempfile.NamedTemporaryFile() as saved:
        sizes = "-c", length, "-b", length, "--chunks", chunks
        how = "-f", text, "--kl-divergence-base", saved.name
        _run("llama-perplexity", "-m", path, *_threads(), *sizes, *how)
        words = np.fromfile(saved.name, np.int32, offset=12)
    vocabulary, ids = words[0], words[2 : 2 + chunks * length].reshape(chunks, length)
    rows = words[2 + chunks * length :].reshape(chunks, length - 1 - length // 2, -1)
    scale, lowest = np.split(rows[..., :2].view(np.float32), 2, -1)
    values = rows[..., 2:].view(np.uint16)[..., :vocabulary] * scale + lowest
    return torch.from_numpy(ids).long(), torch.from_numpy(values)
