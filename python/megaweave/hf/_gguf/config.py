"""A transformers configuration from a GGUF file's metadata and the tensors that it has."""

from collections.abc import Callable
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, GenerationConfig

from ...packed._piece import Piece

Settings = dict[str, Any]

_REQUIRED = object()
_SIGMOID = 2
# The tensors' shapes tell these, or they change no logit.
_IMPLIED = """
    vocab_size expert_feed_forward_length expert_shared_feed_forward_length attention.key_length
    attention.value_length rope.scaling.finetuned attention.head_count_kv
"""
# Each is an axis of some tensor, or a factor of one.
_COUNTS = "embedding_length expert_count attention.head_count attention.head_count_kv"
# Tokens that end a reply, though files do not list them all.
_ENDS = ("<|endoftext|>", "<|im_end|>", "<|return|>", "<|call|>")


class Keys:
    """The settings of the file's architecture. `unread` are those that nothing has followed yet."""

    def __init__(self, metadata: Settings, tensors: dict[str, Piece]) -> None:
        self.architecture = str(metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self.all = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
        self.unread = {k for k, v in self.all.items() if v or v is False} - {*_IMPLIED.split()}
        self.tensors = tensors

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        value = self.all.get(key, default)
        if value is _REQUIRED:
            raise ValueError(f"it lacks {self.architecture}.{key}")
        if isinstance(value, list):
            if len(set(value)) != 1:
                raise ValueError(f"its layers differ in {self.architecture}.{key}")
            return value[0]
        return value

    def expect(self, key: str, wanted: Any) -> None:
        if (found := self(key, wanted)) != wanted:
            raise ValueError(f"{self.architecture}.{key} is {found}, where only {wanted} is known")

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def rows(self, ending: str) -> int:
        for name, piece in self.tensors.items():
            if name.endswith(ending):
                return piece.shape[-2]
        raise ValueError(f"it lacks a tensor {ending}")

    @property
    def expert_size(self) -> int:
        if self.has("ffn_gate_up_exps.weight"):
            return self.rows("ffn_gate_up_exps.weight") // 2
        return self.rows("ffn_up_exps.weight")

    @property
    def head_size(self) -> int:
        return int(self.rows("attn_q.weight") // self("attention.head_count"))

    def dense_layers(self, layers: int) -> list[int]:
        return [i for i in range(layers) if f"blk.{i}.ffn_gate_inp.weight" not in self.tensors]


def _rope(keys: Keys) -> Settings:
    kind = keys("rope.scaling.type", "none")
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"its RoPE is scaled as {kind}, which Megaweave does not read")
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base", 10000.0)}
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    if kind != "none":
        rope |= {"rope_type": kind, "factor": keys("rope.scaling.factor")}
    if kind == "yarn":
        keys.expect("rope.scaling.yarn_ext_factor", 1)
        rope["original_max_position_embeddings"] = keys("rope.scaling.original_context_length")
        rope["truncate"] = keys("rope.scaling.yarn_truncate", keys.architecture != "gpt-oss")
        names = {
            "attn_factor": "attention_factor",
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
        }
        rope |= {
            to: value for k, to in names.items() if (value := keys(f"rope.scaling.yarn_{k}", 0))
        }
    return rope


def _common(keys: Keys) -> Settings:
    keys.expect("attention.causal", True)
    layers = keys("block_count") - keys("nextn_predict_layers", 0)
    if not 0 < layers <= len(keys.tensors):
        raise ValueError(f"it has {len(keys.tensors)} tensors for {layers} layers")
    return {
        "vocab_size": keys.rows("token_embd.weight"),
        "hidden_size": keys("embedding_length"),
        "intermediate_size": keys("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": keys("attention.head_count"),
        "num_key_value_heads": keys("attention.head_count_kv", keys("attention.head_count")),
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "num_experts_per_tok": keys("expert_used_count"),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "rope_parameters": _rope(keys),
    }


def _plain(keys: Keys, count_name: str, bias_name: str | None = "attention_bias") -> Settings:
    """Of the families whose heads are rotated whole."""
    keys.expect("rope.dimension_count", keys.head_size)
    biases = {bias_name: keys.has("attn_q.bias")} if bias_name else {}
    return {count_name: keys("expert_count"), "head_dim": keys.head_size, **biases}


def _granitemoe(keys: Keys, _: Settings) -> Settings:
    if keys.has("ffn_up_shexp.weight"):
        raise ValueError("it is a Granite with shared experts, which Megaweave does not read")
    return _plain(keys, "num_local_experts") | {
        "attention_multiplier": keys("attention.scale", keys.head_size**-0.5),
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "residual_multiplier": keys("residual_scale", 1.0),
        "logits_scaling": keys("logit_scale", 1.0),
    }


def _mixtral(keys: Keys, _: Settings) -> Settings:
    window = keys("attention.sliding_window", None)
    return _plain(keys, "num_local_experts", None) | {"sliding_window": window or None}


def _qwen(keys: Keys, common: Settings) -> Settings:
    is_third = keys.architecture == "qwen3moe"
    shared = {} if is_third else {"shared_expert_intermediate_size": keys.rows("up_shexp.weight")}
    return _plain(keys, "num_experts", "attention_bias" if is_third else "qkv_bias") | {
        "moe_intermediate_size": keys.expert_size,
        "norm_topk_prob": keys("expert_weights_norm", is_third),
        "mlp_only_layers": keys.dense_layers(common["num_hidden_layers"]),
        **shared,
    }


def _olmoe(keys: Keys, _: Settings) -> Settings:
    return _plain(keys, "num_experts") | {
        "clip_qkv": keys("attention.clamp_kqv", None) or None,
        "norm_topk_prob": keys("expert_weights_norm", False),
    }


def _gpt_oss(keys: Keys, _: Settings) -> Settings:
    return _plain(keys, "num_local_experts") | {"sliding_window": keys("attention.sliding_window")}


def _deepseek_experts(keys: Keys) -> Settings:
    if keys("expert_gating_func", _SIGMOID) != _SIGMOID or not keys.has("exp_probs_b.bias"):
        raise ValueError(
            "its routers are not those of DeepSeek-V3, which take a sigmoid and a bias"
        )
    return {
        "n_routed_experts": keys("expert_count"),
        "moe_intermediate_size": keys.expert_size,
        "n_shared_experts": keys("expert_shared_count"),
        "first_k_dense_replace": keys("leading_dense_block_count", 0),
        "routed_scaling_factor": keys("expert_weights_scale", 1.0),
        "norm_topk_prob": keys("expert_weights_norm", False),
        "n_group": keys("expert_group_count", 1) or 1,
        "topk_group": keys("expert_group_used_count", 1) or 1,
    }


def _glm4_moe(keys: Keys, common: Settings) -> Settings:
    share = keys("rope.dimension_count") / keys.head_size
    return _deepseek_experts(keys) | {
        "head_dim": keys.head_size,
        "attention_bias": keys.has("attn_q.bias"),
        "use_qk_norm": keys.has("attn_q_norm.weight"),
        "rope_parameters": common["rope_parameters"] | {"partial_rotary_factor": share},
    }


def _deepseek_v3(keys: Keys, common: Settings) -> Settings:
    rotated, rope = keys("rope.dimension_count"), common["rope_parameters"]
    key_size = keys("attention.key_length_mla", None) or keys("attention.key_length")
    # The converter stores a tenth of it.
    if factor := round(10 * keys("rope.scaling.yarn_log_multiplier", 0), 6):
        rope = rope | {"mscale": float(factor), "mscale_all_dim": float(factor)}
    return _deepseek_experts(keys) | {
        "num_key_value_heads": common["num_attention_heads"],
        "q_lora_rank": keys("attention.q_lora_rank", None) or None,
        "kv_lora_rank": keys("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_size - rotated,
        "v_head_dim": keys("attention.value_length_mla", None) or keys("attention.value_length"),
        "attention_bias": keys.has("attn_output.bias"),
        "rope_parameters": rope,
    }


ARCHITECTURES: dict[str, tuple[str, Callable[[Keys, Settings], Settings]]] = {
    "granitemoe": ("granitemoe", _granitemoe),
    "llama": ("mixtral", _mixtral),
    "qwen2moe": ("qwen2_moe", _qwen),
    "qwen3moe": ("qwen3_moe", _qwen),
    "olmoe": ("olmoe", _olmoe),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "glm4moe": ("glm4_moe", _glm4_moe),
    "deepseek2": ("deepseek_v3", _deepseek_v3),
}


def special_ids(metadata: Settings) -> Settings:
    names = {"bos": "bos", "eos": "eos", "pad": "padding"}
    return {f"{k}_token_id": metadata.get(f"tokenizer.ggml.{v}_token_id") for k, v in names.items()}


def _check_counts(keys: Keys) -> None:
    """Before a model of that size is made."""
    longest = max((size for each in keys.tensors.values() for size in each.shape), default=0)
    limits = dict.fromkeys(_COUNTS.split(), longest) | {"block_count": len(keys.tensors)}
    for key, most in (limits | {"expert_used_count": keys("expert_count")}).items():
        if key in keys.all and not (isinstance(value := keys(key), int) and 0 < value <= most):
            raise ValueError(
                f"{keys.architecture}.{key} is {value!r}, and its tensors allow 1 to {most}"
            )


def read_config(metadata: Settings, tensors: dict[str, Piece]) -> Any:
    keys = Keys(metadata, tensors)
    if keys.architecture not in ARCHITECTURES or not keys("expert_count", 0):
        raise ValueError(
            f"it holds a {keys.architecture} model, and Megaweave reads those with experts of "
            f"{', '.join(ARCHITECTURES)}"
        )
    family, read_own = ARCHITECTURES[keys.architecture]
    _check_counts(keys)
    common = _common(keys)
    settings = common | read_own(keys, common) | special_ids(metadata)
    groups, used = settings.get("n_group") or 1, settings.get("topk_group") or 1
    if keys("expert_count") % groups or not 0 < used <= groups:
        raise ValueError(f"its experts cannot form {groups} groups, of which a token uses {used}")
    if keys.unread:
        raise ValueError(f"Megaweave does not know its {keys.architecture}.{min(keys.unread)}")
    try:
        return AutoConfig.for_model(family, **settings)
    except StrictDataclassError as error:
        raise ValueError(" ".join(str(error).split())) from None


def read_generation_config(metadata: Settings) -> GenerationConfig:
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    ends += [tokens.index(each) for each in _ENDS if each in tokens]
    settings = special_ids(metadata)
    settings["eos_token_id"] = [each for each in dict.fromkeys(ends) if each is not None] or None
    names = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    sampling = {
        to: metadata[k] for n, to in names.items() if (k := f"general.sampling.{n}") in metadata
    }
    # A temperature of 0 is greedy, and a top_k that is not positive is none.
    if sampling and sampling.get("temperature", 1) > 0:
        settings |= {name: max(value, 0) for name, value in sampling.items()} | {"do_sample": True}
    penalty = metadata.get("general.sampling.penalty_repeat")
    return GenerationConfig(**settings, repetition_penalty=penalty)
