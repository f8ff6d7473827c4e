"""Small random transformers models, and what the tests compare them by."""

import functools
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import megaweave.hf  # noqa: F401
from megaweave.experts import MegaMoeExperts

VOCABULARY = 96

# A configuration gets those of these that its class knows.
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "shared_intermediate_size": 24,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "index_head_dim": 16,
    "index_n_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")

_PLAIN = """
    afmoe aria_text axk1 axk2 bailing_hybrid cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32
    deepseek_v4 dots3_note_text ernie4_5_moe exaone_moe flex_olmo glm4_moe glm4_moe_lite glm_moe_dsa
    gpt_oss granitemoe granitemoe_swa granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 inkling_text jamba
    kolibri1 laguna lara_mini mellum minicpm5_moe minimax minimax_m2 minimax_m3_vl_text mixtral
    olmoe param2moe phimoe qwen2_moe qwen3_5_moe_text qwen3_moe qwen3_next qwen4_exp_text
    qwen4_moe_text sarvam_mla sarvam_moe solar_open
"""

# The families, each with what it needs beyond SMALL.
FAMILIES = {family: {} for family in _PLAIN.split()} | {
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "dots1": {"n_shared_experts": 1},
    "ergo": {"first_dense_intermediate_size": 24},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {
        "enable_moe_block": True,
        "top_k_experts": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "inkling2_text": {"unpadded_vocab_size": VOCABULARY, "swa_head_dim": 16},
    "kimi_linear": {"linear_head_dim": 8, "linear_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 0},
    "longcat_flash": {
        "num_layers": 1,
        "ffn_hidden_size": 24,
        "expert_ffn_hidden_size": 24,
        "moe_topk": 3,
        "zero_expert_num": 3,
    },
    "mimo_v2_flash": {"num_attention_heads": 4},
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "moe_latent_size": 16,
        "moe_shared_expert_intermediate_size": 24,
    },
    "zaya": {"num_experts_per_tok": 1},
}


@functools.cache
def interface_sources():
    """The modelling files that use the experts interface, by module name."""
    root = Path(transformers.__file__).parent
    return {
        f"transformers.models.{path.parent.name}.{path.stem}": text
        for path in sorted(root.glob("models/*/modeling_*.py"))
        if "\n@use_experts_implementation" in (text := path.read_text())
    }


def small_config(family, num_experts=6, **changes):
    kind = CONFIG_MAPPING[family]
    wanted = {**SMALL, **dict.fromkeys(EXPERT_COUNTS, num_experts)}
    known = {name: value for name, value in wanted.items() if name in kind.__dataclass_fields__}
    return kind(**{**known, **FAMILIES.get(family, {}), **changes})


def small_model(family, implementation="megaweave", **changes):
    """The same weights at every call, on every rank."""
    torch.manual_seed(0)
    config = small_config(family, **changes)
    model = AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation, dtype=torch.float32
    )
    with torch.no_grad():
        for parameter in model.parameters():
            # Some routers and biases start at zero, where they would hide faults.
            if not parameter.any():
                parameter.normal_(std=0.1)
    return model.eval()


def tokens(rows, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (rows, length), generator=generator)


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


@contextmanager
def recorded_launches():
    """A mock that counts the calls of Megaweave's layers, and lets them through."""
    forward = MegaMoeExperts.forward
    with mock.patch.object(MegaMoeExperts, "forward", autospec=True, side_effect=forward) as calls:
        yield calls


def assert_close(actual, expected, tolerance=1e-5, what="the result"):
    """By relative L2 error, so that small values cannot pass as zeros."""
    assert actual.shape == expected.shape, what
    error = (actual.detach().double() - expected.detach().double()).norm()
    size = expected.detach().double().norm()
    assert error <= tolerance * size, f"{what} is off by {error / size:.2g}"
