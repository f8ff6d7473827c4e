"""A GGUF file with the shapes and types of Qwen3-30B-A3B in Q4_K_M, and random weights."""

from __future__ import annotations

from pathlib import Path

import gguf
import numpy as np
import torch

from packed_table import random_matrix

LAYERS, HIDDEN, HEADS, KEY_HEADS, HEAD_SIZE = 12, 2048, 32, 4, 128
EXPERTS, TOP_K, INNER, VOCABULARY = 128, 8, 768, 151936


def _describe(writer: gguf.GGUFWriter) -> None:
    sizes = {
        "block_count": LAYERS,
        "context_length": 40960,
        "embedding_length": HIDDEN,
        "feed_forward_length": 6144,
        "expert_count": EXPERTS,
        "expert_used_count": TOP_K,
        "expert_feed_forward_length": INNER,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KEY_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
    }
    for name, size in sizes.items():
        writer.add_uint32(f"qwen3moe.{name}", size)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([f"t{index}" for index in range(VOCABULARY)])
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCABULARY)
    writer.add_token_merges([f"t{index // 10} {index % 10}" for index in range(10, VOCABULARY)])


def write(path: Path) -> None:
    torch.manual_seed(0)
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), "qwen3moe")
    _describe(writer)

    def add(name: str, kind: str, rows: int, columns: int, experts: int = 0) -> None:
        blocks = random_matrix(kind, rows, columns).blocks
        if experts:
            blocks = torch.stack([blocks.roll(each, 0) for each in range(experts)])
        code = gguf.GGMLQuantizationType[kind.upper()]
        writer.add_tensor(f"{name}.weight", blocks.numpy(), raw_dtype=code)

    norms = {"output_norm": HIDDEN}
    add("token_embd", "q4_k", VOCABULARY, HIDDEN)
    add("output", "q6_k", VOCABULARY, HIDDEN)
    for layer in range(LAYERS):
        block, wider = f"blk.{layer}.", "q6_k" if layer % 2 else "q4_k"
        add(block + "attn_q", "q4_k", HEADS * HEAD_SIZE, HIDDEN)
        add(block + "attn_k", "q4_k", KEY_HEADS * HEAD_SIZE, HIDDEN)
        add(block + "attn_v", wider, KEY_HEADS * HEAD_SIZE, HIDDEN)
        add(block + "attn_output", "q4_k", HIDDEN, HEADS * HEAD_SIZE)
        add(block + "ffn_gate_exps", "q4_k", INNER, HIDDEN, EXPERTS)
        add(block + "ffn_up_exps", "q4_k", INNER, HIDDEN, EXPERTS)
        add(block + "ffn_down_exps", wider, HIDDEN, INNER, EXPERTS)
        writer.add_tensor(block + "ffn_gate_inp.weight", torch.randn(EXPERTS, HIDDEN).numpy() / 45)
        norms |= {block + "attn_norm": HIDDEN, block + "ffn_norm": HIDDEN}
        norms |= {block + "attn_q_norm": HEAD_SIZE, block + "attn_k_norm": HEAD_SIZE}
    for name, size in norms.items():
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".partial").rename(path)
