"""Quantised checkpoints, against stock transformers on their decoded weights."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import megaweave.hf
from hf.models import assert_close, small_model, tokens
from megaweave import PackedTensor
from megaweave.sharding._tensor import is_packed
from support import ranks

from .blocks import random_packed

SIZES = {"hidden_size": 192, "intermediate_size": 64, "num_experts": 3}
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}


def compressed(weights, form):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def as_mxfp4(key, weight):
    if not key.endswith("_proj"):
        return None
    packed, _ = random_packed("fp4", *weight.mT.shape)
    blocks, scales = packed.blocks.unflatten(-1, (-1, 16)), packed.scales.view(torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values


def as_fp8(key, weight, ending="_scale_inv", block=(128, 128)):
    if not key.endswith("_proj.weight"):
        return None
    packed, values = random_packed("fp8", *weight.shape, block=block, dtype=torch.float32)
    return {key: packed.blocks.view(torch.float8_e4m3fn), key + ending: packed.scales}, values


def as_channel_fp8(key, weight):
    return as_fp8(key, weight, "_scale", (1, weight.shape[-1]))


def as_int4(key, weight):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    if ".experts." not in key:
        return None
    packed, _ = random_packed("int4", *weight.shape)
    stored = {
        "weight_packed": packed.blocks.view(torch.int32),
        "weight_scale": packed.scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    scheme = QuantizationScheme(targets=["Linear"], weights=INT4)
    exact = stored | {"weight_scale": packed.scales.float()}
    values = BaseCompressor.get_value_from_registry("pack-quantized").decompress(exact, scheme)
    return {key.removesuffix("weight") + name: t for name, t in stored.items()}, values["weight"]


CASES = {
    "gpt_oss": (as_mxfp4, {"quant_method": "mxfp4"}),
    "qwen3_moe": (as_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "deepseek_v3": (as_int4, compressed(INT4, "pack-quantized")),
    "glm4_moe": (as_channel_fp8, compressed({"num_bits": 8, "type": "float"}, "float-quantized")),
}


def write(folder, family, change=None, **scheme_changes):
    """Returns the logits of the decoded model."""
    pack, scheme = CASES[family]
    inner = {} if family == "gpt_oss" else {"moe_intermediate_size": 192}
    small_model(family, "eager", **SIZES, **inner).save_pretrained(folder)
    decoded, stored = load_file(folder / "model.safetensors"), {}
    for key, weight in decoded.items():
        tensors, decoded[key] = pack(key, weight) or ({key: weight}, weight)
        stored |= tensors
    save_file({k: v.contiguous() for k, v in decoded.items()}, folder / "model.safetensors")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(tokens(2, 9)).logits.clone()
    if change:
        change(stored)
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = scheme | scheme_changes
    (folder / "config.json").write_text(json.dumps(config))
    return logits


@torch.no_grad()
def logits_of(rank, size, folder, options):
    group = dist.group.WORLD if size > 1 else None
    model, report = megaweave.hf.load_sharded(folder, group, output_loading_info=True, **options)
    assert not any(report.values())
    experts = model.model.layers[1].mlp.experts
    assert is_packed(experts.gate_up_proj)
    assert is_packed(experts.down_proj)
    return model(tokens(2, 9)).logits.tolist()


@pytest.mark.parametrize("family", CASES)
def test_a_checkpoint_stays_packed_on_one_rank_and_two(family, tmp_path):
    expected = write(tmp_path, family)
    for found in (
        logits_of(0, 1, tmp_path, {"precision": "fp32"}),
        *ranks.run(2, logits_of, tmp_path, {"precision": "fp32"}),
    ):
        assert_close(torch.tensor(found), expected, 1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_quantising_while_loading(family, tmp_path):
    model = small_model(
        family,
        "eager",
        **SIZES | ({} if family == "gpt_oss" else {"moe_intermediate_size": 32}),
        tie_word_embeddings=True,
    )
    model.save_pretrained(tmp_path)
    options = {"quantize": "q4_0", "precision": "fp32"}
    loaded = megaweave.hf.load_sharded(tmp_path, None, **options)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert isinstance(loaded.lm_head.weight, PackedTensor)
    with torch.no_grad():
        for name, each in model.named_parameters():
            if is_packed(loaded.get_parameter(name)):
                out_in = each.mT if family == "gpt_oss" and each.dim() == 3 else each
                out_in.copy_(PackedTensor.quantize(out_in, "q4_0").dequantize())
        for found in (
            logits_of(0, 1, tmp_path, options),
            *ranks.run(2, logits_of, tmp_path, options),
        ):
            assert_close(torch.tensor(found), model(tokens(2, 9)).logits, 1e-4)


def test_gradients_reach_what_is_not_packed(tmp_path):
    write(tmp_path, "qwen3_moe")
    model = megaweave.hf.load_sharded(tmp_path, None).train()
    model(tokens(2, 9), labels=tokens(2, 9)).loss.backward()
    assert all(is_packed(each) or each.grad.any() for each in model.parameters())


def test_it_saves_whole_or_not_at_all(tmp_path):
    write(tmp_path, "qwen3_moe")
    model = megaweave.hf.load_sharded(tmp_path, None)
    with pytest.raises(ValueError, match="is packed, which save_pretrained cannot write"):
        model.save_pretrained(tmp_path / "again")
    assert not (tmp_path / "again").exists()
    torch.save(model, tmp_path / "model.pt")
    again = torch.load(tmp_path / "model.pt", weights_only=False)
    assert torch.equal(again(tokens(1, 5)).logits, model(tokens(1, 5)).logits)


UP = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "scheme", "message"),
    [
        (lambda s: s.pop(f"{UP}_scale_inv"), {}, f"{UP} is quantised, and .* lacks its scales"),
        (
            lambda s: s.update({f"{UP}_scale_inv": torch.ones(3, 2)}),
            {},
            f"{UP}: scales .* do not fit",
        ),
        (lambda s: s.update({UP: s[UP][:160].clone()}), {}, f"{UP} has another format or shape"),
        (lambda s: [s.pop(UP), s.pop(f"{UP}_scale_inv")], {}, "has 2 packed matrices like"),
        (lambda s: s.update({f"{UP}_zero_point": torch.ones(1)}), {}, "no zero points"),
        (None, {"quant_method": "awq"}, "quantised with awq"),
        (None, compressed({"num_bits": 8}, "pack-quantized"), "has int8 weights"),
    ],
)
def test_a_bad_checkpoint_names_the_cause(change, scheme, message, tmp_path):
    write(tmp_path, "qwen3_moe", change, **scheme)
    with pytest.raises(ValueError, match=message):
        megaweave.hf.load_sharded(tmp_path, None)


def test_rows_that_are_not_whole_blocks_name_the_tensor(tmp_path):
    small_model("mixtral", "eager").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="experts.down_proj: rows of 24 are not whole q8_0"):
        megaweave.hf.load_sharded(tmp_path, None, quantize="q8_0")
