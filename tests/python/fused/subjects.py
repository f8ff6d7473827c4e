"""Small random models of the families that run as one launch, which reach every option."""

import torch
from transformers import AutoModelForCausalLM

import megaweave.hf
from hf.models import small_config

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
IN_GROUPS = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, **parameters}}


CASES = {
    "granitemoe": GROUPED
    | {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4}
    | {"attention_multiplier": 0.2, "tie_word_embeddings": True},
    "granitemoe-biases": {"attention_bias": True, "hidden_act": "gelu"} | rope(**LLAMA3),
    "mixtral": GROUPED | {"sliding_window": 8},
    "mixtral-linear": {"num_experts_per_tok": 1} | rope(rope_type="linear", factor=2.0),
    "qwen2_moe": GROUPED | {"mlp_only_layers": [0], "norm_topk_prob": True, "qkv_bias": False},
    "qwen2_moe-window": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3_moe": GROUPED | {"head_dim": 24, "norm_topk_prob": True} | rope(**YARN),
    "qwen3_moe-window": {"use_sliding_window": True, "sliding_window": 8, "attention_bias": True}
    | {"decoder_sparse_step": 2, "hidden_act": "gelu_pytorch_tanh"},
    "olmoe": GROUPED,
    "olmoe-clip": {"clip_qkv": 0.7, "attention_bias": True, "norm_topk_prob": True},
    "gpt_oss": GROUPED | {"sliding_window": 8} | rope(**YARN, truncate=False),
    "glm4_moe": GROUPED | IN_GROUPS | {"use_qk_norm": True, "first_k_dense_replace": 1}
    | {"attention_bias": True, "head_dim": 16},
    "glm4_moe-plain": {"norm_topk_prob": False, "n_shared_experts": 2},
    "deepseek_v3": IN_GROUPS | {"first_k_dense_replace": 1, "v_head_dim": 24}
    | rope(**YARN, mscale=1.0, mscale_all_dim=1.0),
    "deepseek_v3-direct": {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
    | {"qk_rope_head_dim": 8, "kv_lora_rank": 40},
}  # fmt: skip
FAMILIES = [case for case in CASES if "-" not in case]


def stock(case, dtype=torch.float32, **changes):
    """The same weights at every call, on every rank."""
    torch.manual_seed(0)
    config = small_config(case.partition("-")[0], **(CASES.get(case, {}) | changes))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager", dtype=dtype)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 or not tensor.any():
                tensor.normal_(mean="norm" in name, std=0.3)
    return model.eval()


def fused(case, **changes):
    return megaweave.hf.fuse(stock(case, **changes))


def logits(model, *args, **kwargs):
    """Of a call that must be one launch."""
    result = model(*args, **kwargs).logits
    assert megaweave.hf.path_of(model).is_fused, megaweave.hf.path_of(model)
    return result
