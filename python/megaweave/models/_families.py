"""One function for each family, which adds its layers to a Decoder and compiles that."""

import dataclasses
from collections.abc import Callable
from typing import Any

from megaweave.graph import Program
from megaweave.models._adapters import active, base_of
from megaweave.models._decoder import Decoder, Module


def _softmax(normalize: bool = True, **others: Any) -> dict[str, Any]:
    return {"scoring_func": "softmax", "normalize": bool(normalize), **others}


def _window(config: Any, layer: Module) -> int | None:
    kind = config.layer_types[layer.self_attn.layer_idx]
    return {"full_attention": None, "sliding_attention": config.sliding_window}[kind]


def granitemoe(d: Decoder) -> Program:
    for layer in d.layers(d.model.model.embedding_multiplier):
        scale, moe = layer.residual_multiplier, layer.block_sparse_moe
        d.self_attention(layer, scale=scale)
        h = d.rms(d.x, layer.post_attention_layernorm)
        d.routed(h, moe.router, moe.experts, _softmax(routed_scaling_factor=scale))
    return d.finish(1 / d.config.logits_scaling)


def mixtral(d: Decoder) -> Program:
    for layer in d.layers():
        d.self_attention(layer, window=d.config.sliding_window)
        h = d.rms(d.x, layer.post_attention_layernorm)
        d.routed(h, layer.mlp.gate, layer.mlp.experts, _softmax())
    return d.finish()


def _qwen_mlp(d: Decoder, layer: Module) -> None:
    h, mlp = d.rms(d.x, layer.post_attention_layernorm), layer.mlp
    if not hasattr(mlp, "experts"):
        d.feed_forward(h, mlp)
        return
    if hasattr(mlp, "shared_expert"):
        d.feed_forward(h, mlp.shared_expert, d.dense(h, mlp.shared_expert_gate))
    d.routed(h, mlp.gate, mlp.experts, _softmax(base_of(mlp.gate).norm_topk_prob))


def qwen2_moe(d: Decoder) -> Program:
    for layer in d.layers():
        d.self_attention(layer, window=_window(d.config, layer))
        _qwen_mlp(d, layer)
    return d.finish()


def qwen3_moe(d: Decoder) -> Program:
    for layer in d.layers():
        d.self_attention(layer, has_norms=True, window=d.config.sliding_window)
        _qwen_mlp(d, layer)
    return d.finish()


def olmoe(d: Decoder) -> Program:
    limit = d.config.clip_qkv
    for layer in d.layers():
        module, size = layer.self_attn, layer.self_attn.head_dim
        q, k, v = d.project(layer)
        q, k = d.own_heads(d.rms(q, module.q_norm), d.rms(k, module.k_norm))
        q = d.rotate(q, size, None, "queries", limit=limit)
        k = d.rotate(k, size, None, "keys", limit=limit)
        if limit is not None:
            v = d.rope(v, None, size, limit=limit, name="self_attn.values")
        d.attend(module, q, k, v)
        _qwen_mlp(d, layer)
    return d.finish()


def gpt_oss(d: Decoder) -> Program:
    for layer in d.layers():
        router, experts = base_of(layer.mlp.router), base_of(layer.mlp.experts)
        d.self_attention(layer, window=_window(d.config, layer), sinks=layer.self_attn.sinks)
        h = d.rms(d.x, layer.post_attention_layernorm)
        form = {"activation": "gpt_oss", "swiglu_alpha": experts.alpha}
        form["swiglu_limit"] = experts.limit
        d.routed(h, layer.mlp.router, layer.mlp.experts, _softmax(logit_bias=router.bias), **form)
    return d.finish()


def _deepseek_mlp(d: Decoder, layer: Module) -> None:
    h, mlp = d.rms(d.x, layer.post_attention_layernorm), layer.mlp
    if not hasattr(mlp, "experts"):
        d.feed_forward(h, mlp)
        return
    if mlp.shared_experts.intermediate_size:
        d.feed_forward(h, mlp.shared_experts)
    gate = base_of(mlp.gate)
    routing = {
        "scoring_func": "sigmoid",
        "bias": gate.e_score_correction_bias,
        "normalize": bool(gate.norm_topk_prob),
        "routed_scaling_factor": gate.routed_scaling_factor,
        "num_groups": gate.num_group,
        "top_groups": gate.topk_group,
    }
    d.routed(h, mlp.gate, mlp.experts, routing)


def glm4_moe(d: Decoder) -> Program:
    for layer in d.layers():
        d.self_attention(layer, has_norms=layer.self_attn.use_qk_norm)
        _deepseek_mlp(d, layer)
    return d.finish()


def deepseek_v3(d: Decoder) -> Program:
    form = {"interleaved": bool(d.config.rope_interleave)}
    for layer in d.layers():
        h, m = d.rms(d.x, layer.input_layernorm), layer.self_attn
        if m.q_lora_rank is None:
            q = d.dense(h, m.q_proj)
        else:
            q = d.dense(d.rms(d.dense(h, m.q_a_proj), m.q_a_layernorm), m.q_b_proj)
        q = d.rotate(q, m.qk_head_dim, None, "queries", first=m.qk_nope_head_dim, **form)
        k = d.dense(h, m.kv_a_proj_with_mqa)
        k = d.rotate(k, k.columns, m.kv_a_layernorm, "keys", first=m.kv_lora_rank, **form)
        if active(m.kv_b_proj) or base_of(m.kv_b_proj).bias is not None:
            raise ValueError("its latent weight, kv_b_proj, has an adapter or a bias")
        d.use(m.kv_b_proj, ["weight"])
        latent = {"latent_weight": base_of(m.kv_b_proj).weight, "precision": d.precision}
        d.attend(m, q, k, None, key_heads=1, **latent)
        _deepseek_mlp(d, layer)
    return d.finish()


# The settings of a configuration that all these functions follow, or that change no logit.
_COMMON = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    num_key_value_heads hidden_act max_position_embeddings initializer_range rms_norm_eps use_cache
    pad_token_id bos_token_id eos_token_id tie_word_embeddings rope_parameters attention_bias
    attention_dropout num_local_experts num_experts num_experts_per_tok output_router_logits
    router_aux_loss_coef
"""
_QWEN = """
    use_sliding_window sliding_window decoder_sparse_step moe_intermediate_size norm_topk_prob
    mlp_only_layers
"""
_DEEPSEEK = """
    moe_intermediate_size n_shared_experts n_routed_experts routed_scaling_factor n_group topk_group
    first_k_dense_replace norm_topk_prob num_mtp_layers
"""


@dataclasses.dataclass(frozen=True)
class Family:
    build: Callable[[Decoder], Program]
    own_settings: str

    @property
    def settings(self) -> set[str]:
        return {*_COMMON.split(), *self.own_settings.split()}


FAMILIES = {
    "GraniteMoeForCausalLM": Family(
        granitemoe, "embedding_multiplier logits_scaling residual_multiplier attention_multiplier"
    ),
    "MixtralForCausalLM": Family(mixtral, "sliding_window router_jitter_noise"),
    "Qwen2MoeForCausalLM": Family(
        qwen2_moe, f"{_QWEN} max_window_layers shared_expert_intermediate_size qkv_bias layer_types"
    ),
    "Qwen3MoeForCausalLM": Family(qwen3_moe, _QWEN),
    "OlmoeForCausalLM": Family(olmoe, "clip_qkv norm_topk_prob"),
    "GptOssForCausalLM": Family(gpt_oss, "sliding_window swiglu_alpha swiglu_limit layer_types"),
    "Glm4MoeForCausalLM": Family(glm4_moe, f"{_DEEPSEEK} use_qk_norm"),
    "DeepseekV3ForCausalLM": Family(
        deepseek_v3,
        f"{_DEEPSEEK} kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim "
        "pretraining_tp rope_interleave",
    ),
}
