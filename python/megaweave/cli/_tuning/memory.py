"""Whether a run fits this machine, from the model's shape and before its weights are read."""

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any

from megaweave.hf._models import gguf_bytes

# Bytes of an element of a quantised weight, at the least.
_PACKED = {"q8_0": 1.0625, "fp8": 1.0}
_FOUR_BITS = 0.53
# A value in fp32, its gradient, and AdamW's two moments.
_TRAINED = 16


def available() -> int:
    """What the system can give without swapping, within a container's limit."""
    text = Path("/proc/meminfo").read_text()
    limits = [1024 * int(re.findall(r"MemAvailable:\s*(\d+)", text)[0])]
    own = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    files = [each / "memory.max" for each in (Path(own), *Path(own).parents)]
    for file in (*files, Path("memory/memory.limit_in_bytes")):
        # A group without a limit has no such file, or "max" in it.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)


def _activations(config: Any, options: argparse.Namespace, tokens: int) -> int:
    """What a step keeps for its backward pass, and the logits with their gradient."""
    inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    layer = 8 * config.hidden_size + 2 * chosen * inner
    layers = 1 if options.recompute else config.num_hidden_layers
    return int(4 * tokens * (layers * layer + 3 * config.vocab_size))


def estimate(outline: Any, options: argparse.Namespace, tokens: int, ranks: int, here: int) -> int:
    """Bytes for the ranks `here`. `outline` is the model without storage, set up for training."""
    method = options.quantize or (getattr(outline.config, "quantization_config", None) or {}).get(
        "quant_method"
    )
    mapped, total = gguf_bytes(options.model), 0.0
    for name, each in outline.named_parameters():
        size = _PACKED.get(method, _FOUR_BITS) if method else each.element_size()
        size = _TRAINED if each.requires_grad else 0 if mapped else size
        total += each.numel() * size / (ranks if ".experts." in name else 1)
    total += _activations(outline.config.get_text_config(decoder=True), options, tokens)
    return int(here * total + (mapped or 0) * here / ranks)
