"""kt-kernel's forward pass, with the back end that it picks for this CPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from kt_kernel import kt_kernel_ext as kt
from kt_kernel.utils import amx
from torch import Tensor

from workload import Call

MAX_TOKENS = 512


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """It prints from C, into the middle of the table."""
    kept, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)
        os.close(null)


@functools.cache
def _pool(threads: int) -> Any:
    with _silenced():
        return kt.CPUInfer(threads)


def _thirds(gate_up: Tensor, down: Tensor) -> list[Tensor]:
    return [each.contiguous() for each in (*gate_up.chunk(2, 1), down)]


class Kt:
    """It has no biases and plain SwiGLU, and keeps a copy of each layer in its own layout."""

    name = "kt-kernel"

    def __init__(self, layers: list[Any], threads: int) -> None:
        self.pool = _pool(threads)
        self.kept: list[Tensor] = []
        self.layers = {id(layer.weights[0]): self._load(layer) for layer in layers}

    def _load(self, layer: Any) -> Any:
        shape, (gate_up, down) = layer.shape, layer.weights[:2]
        config = kt.moe.MOEConfig(shape.experts, shape.top_k, shape.hidden, shape.intermediate, 0)
        config.pool, config.max_len = self.pool.backend_, MAX_TOKENS
        blocks = _thirds(gate_up.blocks, down.blocks)
        if gate_up.scales is None:
            config.m_block, config.group_min_len, config.group_max_len = 32, 10, MAX_TOKENS
            config.gate_proj, config.up_proj, config.down_proj = (t.data_ptr() for t in blocks)
            kinds = kt.kvcache.ggml_type
            config.gate_type = config.up_type = config.down_type = getattr(
                kinds, down.format.upper()
            )
            config.hidden_type, backend, scales = kinds.BF16, kt.moe.MOE, []
        else:
            is_fp8 = down.format == "fp8"
            scales = _thirds(gate_up.scales, down.scales)
            scales = [each.to(torch.float32 if is_fp8 else torch.bfloat16) for each in scales]
            by_expert = [[[each.data_ptr() for each in t]] for t in (*blocks, *scales)]
            config.gate_projs, config.up_projs, config.down_projs = by_expert[:3]
            config.gate_scales, config.up_scales, config.down_scales = by_expert[3:]
            form = config.quant_config
            form.bits, form.group_size, form.zero_point = (
                (8, 128, False) if is_fp8 else (4, 32, False)
            )
            backend = {
                "fp8": amx.AMXFP8_MOE or amx.AVX2FP8_MOE,
                "mxfp4": amx._select_mxfp4_backend(),
                "int4": amx._select_rawint4_backend(32),
            }[down.format]
        with _silenced():
            moe, order = backend(config), torch.arange(shape.experts)
            self.pool.submit(moe.load_weights_task(order.data_ptr()))
            self.pool.sync()
        self.kept += [*blocks, *scales, order]
        return moe

    def __call__(self, call: Call) -> tuple[Tensor, ...]:
        count = torch.tensor([len(call.x)], dtype=torch.int32)
        routing, y = call.routing.float(), torch.empty_like(call.x)
        addresses = (each.data_ptr() for each in (call.ids, routing, call.x, y))
        moe = self.layers[id(call.layer.weights[0])]
        # Its queue's thread would be one more than there are cores.
        moe.forward(count.data_ptr(), call.ids.shape[1], *addresses, False)
        return (y,)
