"""Gives a transformers model the tensors of a GGUF file, undoing what the converter did to them."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.utils.logging import tqdm

from ...experts._options import choose_precision
from ...packed._piece import FLOAT_FORMATS, Piece, empty
from .._families import IMPLEMENTATION, PRECISION, uses_interface
from .._packing import as_parameter, is_worth_packing, quantized, takes_packed
from .._placement import placement_of
from .._shard import shard_experts
from .._slices import Slicer
from .config import read_config, read_generation_config
from .file import File

# A module's path in a layer or in the model, without its owner, and the file's name for it.
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "gate": "ffn_gate_inp",
    "router": "ffn_gate_inp",
    "shared_expert_gate": "ffn_gate_inp_shexp",
}
_NAMES |= {f"{each}_proj": f"attn_{each}" for each in ("q", "k", "v", "q_a", "q_b", "kv_b")}
_NAMES |= {f"{each}_norm": f"attn_{each}_norm" for each in ("q", "k")}
_NAMES |= {f"{each}_layernorm": f"attn_{each}_norm" for each in ("q_a", "kv_a")}
for _part in ("gate", "up", "down"):
    _NAMES[f"{_part}_proj"] = f"ffn_{_part}"
    _NAMES |= {f"shared_expert{s}.{_part}_proj": f"ffn_{_part}_shexp" for s in ("", "s")}
_PATH = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(?:(?:self_attn|mlp|block_sparse_moe)\.)?(.*)")


class _Tensors:
    """Hands each tensor out once."""

    def __init__(self, pieces: dict[str, Piece], config: Any) -> None:
        self.left, self.config = pieces, config

    def take(self, name: str) -> Piece:
        if name not in self.left:
            raise ValueError(f"it lacks the tensor {name}")
        return self.left.pop(name)

    def _in_halves(self, piece: Piece, is_bias: bool) -> Piece:
        """For these families, the converter makes neighbours of each head's rotated pairs."""
        count, size = piece.shape[-1 if is_bias else -2], self.config.head_dim
        if count % size:
            return piece
        order = torch.arange(count).view(-1, size // 2, 2).mT.flatten()
        return _floats(piece.decode()[:, order]) if is_bias else piece.rows(order)

    def _latent_weight(self, block: str) -> Piece:
        """The converter cuts it in two, and transposes each head of the keys' part."""
        keys, values = self.take(f"{block}attn_k_b.weight"), self.take(f"{block}attn_v_b.weight")
        return _floats(torch.cat([keys.decode().mT, values.decode()], 1).flatten(0, 1))

    def _of_experts(self, block: str, name: str) -> list[Piece]:
        part, _, bias = name.partition("_proj")
        ending = f"_exps.{'bias' if bias else 'weight'}"
        is_whole = f"{block}ffn_{part}{ending}" in self.left
        parts = [part] if is_whole else part.split("_")
        pieces = [self.take(f"{block}ffn_{each}{ending}") for each in parts]
        if len({each.shape for each in pieces}) > 1:
            raise ValueError(f"the gate and up tensors of {block}ffn_*{ending} differ in shape")
        if is_whole and part == "gate_up" and self.config.model_type == "gpt_oss":
            raise ValueError(f"{block}ffn_gate_up{ending} joins what gpt-oss interleaves")
        return (
            [_floats(torch.stack([p.decode() for p in pieces], -1).flatten(-2))] if bias else pieces
        )

    def of(self, key: str) -> list[Piece]:
        """What makes the parameter or the buffer of that name."""
        layer, rest = _PATH.fullmatch(key).groups()  # type: ignore[union-attr]
        block = f"blk.{layer}." if layer else ""
        path, _, leaf = rest.rpartition(".")
        if path == "experts":
            return self._of_experts(block, leaf)
        special = {"sinks": "attn_sinks.weight", "e_score_correction_bias": "exp_probs_b.bias"}
        name = block + (special.get(leaf) or f"{_NAMES[path]}.{leaf}")
        if name not in self.left and path == "post_attention_layernorm":
            name = f"{block}post_attention_norm.weight"
        if name not in self.left and path == "kv_b_proj":
            return [self._latent_weight(block)]
        if path in ("q_proj", "k_proj") and self.config.model_type in ("granitemoe", "mixtral"):
            return [self._in_halves(self.take(name), leaf == "bias")]
        return [self.take(name)]


def _floats(values: Tensor) -> Piece:
    return Piece("f32", values.contiguous().view(torch.uint8))


def _value(module: Any, name: str, pieces: list[Piece], quantize: str | None) -> Tensor:
    old, placement = getattr(module, name), placement_of(module)
    if placement:
        if pieces[0].shape[0] != placement.num_experts:
            raise ValueError(f"it has {pieces[0].shape[0]} experts, not {placement.num_experts}")
        pieces = [each.map(lambda blocks: blocks[placement.local]) for each in pieces]
    if not takes_packed(module, name):
        values = pieces[0].decode().to(old.dtype)
        values = values.squeeze(0) if old.dim() == 1 else values
        return old.with_local(values) if placement else values
    for index, piece in enumerate(pieces):
        dtype = FLOAT_FORMATS.get(piece.format)
        if dtype and quantize and is_worth_packing(piece.shape):
            pieces[index] = quantized(piece.blocks.view(dtype), quantize)
        elif dtype == old.dtype and not uses_interface(module):
            return piece.blocks.view(old.dtype)
    return as_parameter(module, pieces, old.dtype)


def _fill(model: Any, tensors: _Tensors, quantize: str | None) -> None:
    config, rotary = model.config, model.model.rotary_emb
    keys = [*model.state_dict()]
    for key in tqdm(keys, desc="Loading weights"):
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        if path == "lm_head" and config.tie_word_embeddings:
            module.weight = model.model.embed_tokens.weight
            continue
        try:
            value = _value(module, name, tensors.of(key), quantize)
        except RuntimeError as error:
            raise ValueError(f"the tensors for {key} do not fit it: {error}") from None
        if value.shape != (wanted := getattr(module, name).shape):
            raise ValueError(f"its tensor for {key} is {list(value.shape)}, not {list(wanted)}")
        is_kept = name in module._buffers or isinstance(value, nn.Parameter)
        setattr(module, name, value if is_kept else nn.Parameter(value))
    model.model.rotary_emb = rotary = type(rotary)(config)
    # The converter turns Llama 3's scaling into a divisor for each frequency.
    if "rope_freqs.weight" in tensors.left:
        rotary.inv_freq /= tensors.take("rope_freqs.weight").decode().view_as(rotary.inv_freq)
    for name in tensors.left:
        # The layers after the last predict further tokens, and transformers has none of those.
        block = re.match(r"blk\.(\d+)\.", name)
        if not block or int(block[1]) < config.num_hidden_layers:
            raise ValueError(f"Megaweave does not know what its tensor {name} is for")


def _apply_options(config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns those for `from_config`."""
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    made = {
        "dtype": torch.float32 if dtype in (None, "auto") else dtype,
        "experts_implementation": options.pop("experts_implementation", IMPLEMENTATION),
        "attn_implementation": options.pop("attn_implementation", None),
    }
    devices = options.pop("device_map", None) or "cpu"
    if {*map(str, devices.values() if isinstance(devices, dict) else [devices])} - {"cpu", "auto"}:
        raise ValueError("its weights stay in the CPU's memory, so they take no device_map")
    for name, value in options.items():
        if name in ("rope_scaling", "rope_parameters"):
            config.rope_parameters = config.rope_parameters | value
        elif hasattr(config, name):
            setattr(config, name, value)
        elif value is not None and name not in ("trust_remote_code", "low_cpu_mem_usage"):
            raise TypeError(f"a GGUF file cannot be loaded with the option {name}")
    return made


def load_model(
    source: Any,
    ep_group: Any,
    slices: Any,
    quantize: str | None,
    precision: str | None,
    options: dict[str, Any],
) -> Any:
    choose_precision(precision, True)
    if quantize is not None:
        empty(quantize, (0, 256))
    file = File(source, options)
    pieces = file.tensors()
    try:
        formats = {each.format for each in pieces.values()} - FLOAT_FORMATS.keys()
        if quantize and formats:
            raise ValueError(f"it is quantised already, in {min(formats)}: leave `quantize` out")
        config = read_config(file.metadata, pieces)
        config.name_or_path = file.name
        made = _apply_options(config, options)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, **made)
        model.name_or_path = file.name
        shard_experts(model, ep_group)
        for module in model.modules() if precision else ():
            setattr(module, PRECISION, precision)
        with (slicer := Slicer(model, slices)).layers():
            _fill(model, _Tensors(pieces, model.config), quantize)
    except (ValueError, ArithmeticError, RuntimeError) as error:
        # transformers computes with the file's numbers as they are.
        raise ValueError(f"{file.path}: {error}") from None
    model.generation_config = read_generation_config(file.metadata)
    model.generation_config.update(**options)
    slicer.finish()
    return model.eval()
