"""Whole models on one rank."""

import copy
import gc
import importlib
import io
import weakref
from unittest import mock

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForTokenClassification,
    CLIPVisionConfig,
    FineGrainedFP8Config,
    LlavaConfig,
)
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

import megaweave.hf

from .models import (
    FAMILIES,
    assert_close,
    experts_of,
    recorded_launches,
    small_config,
    small_model,
    tokens,
)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_model_calls_megaweave_and_gives_stock_results(family):
    outputs = {}
    for implementation in ("eager", "megaweave"):
        model = small_model(family, implementation)
        seen = outputs[implementation] = []
        for experts in experts_of(model):
            experts.register_forward_hook(lambda _, __, y, seen=seen: seen.append(y.clone()))
        with recorded_launches() as launches:
            seen.append(model(tokens(2, 7), use_cache=False).logits)
    assert launches.call_count == len(experts_of(model)) > 0
    for actual, expected in zip(outputs["megaweave"], outputs["eager"], strict=True):
        assert expected.any()
        assert_close(actual, expected, 1e-4)


def test_a_family_that_chooses_its_own_default_accepts_the_name():
    logits = {}
    for implementation in ("eager", "megaweave"):
        torch.manual_seed(0)
        model = AutoModelForTokenClassification.from_config(
            small_config("openai_privacy_filter"), experts_implementation=implementation
        )
        with recorded_launches() as launches:
            logits[implementation] = model.eval()(tokens(2, 7)).logits
    assert launches.call_count == 2
    assert_close(logits["megaweave"], logits["eager"])


def through_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_runs_on_its_own_weights(duplicate):
    model = small_model("qwen3_moe")
    keys = list(model.state_dict())
    expected = model(tokens(1, 5)).logits
    assert list(model.state_dict()) == keys

    twin = duplicate(model)
    with torch.no_grad():
        for experts in experts_of(model):
            experts.down_proj.zero_()
    with recorded_launches() as launches:
        assert torch.equal(twin(tokens(1, 5)).logits, expected)
    assert launches.call_count == 2


def test_a_model_that_has_run_is_freed_at_once():
    model = small_model("gpt_oss")
    model(tokens(1, 5))
    experts = weakref.ref(experts_of(model)[0])
    gc.disable()
    try:
        del model
        assert experts() is None
    finally:
        gc.enable()


@pytest.mark.oldest
def test_a_model_compiles_whole_before_its_first_call():
    torch.compiler.reset()
    compiled = torch.compile(small_model("mixtral"), fullgraph=True, backend="eager")
    expected = small_model("mixtral", "eager")(tokens(1, 5), use_cache=False).logits
    assert_close(compiled(tokens(1, 5), use_cache=False).logits, expected)


@pytest.mark.oldest
def test_from_pretrained_generates_stock_tokens(tmp_path):
    stock = small_model("olmoe", "eager")
    stock.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="megaweave")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    with recorded_launches() as launches:
        actual = model.generate(tokens(1, 4), **options)
    assert launches.call_count == 2 * 6
    assert torch.equal(actual, stock.generate(tokens(1, 4), **options))


@pytest.mark.oldest
def test_without_a_group_a_model_is_only_switched():
    model = small_model("mixtral", "eager")
    assert megaweave.hf.shard_experts(model, None) is model
    assert megaweave.hf.data_parallel(model) is model
    with recorded_launches() as launches:
        model(tokens(1, 3))
    assert launches.call_count == 2
    with pytest.raises(TypeError, match="ep_group"):
        megaweave.hf.shard_experts(model, 2)


@pytest.mark.oldest
@pytest.mark.parametrize("family", ["llama4_text", "jetmoe", "doge", "llama"])
def test_a_family_that_never_calls_the_hook_is_refused(family, tmp_path):
    changes = {"intermediate_size_mlp": 8} if "4" in family else {}
    model = small_model(family, "eager", **changes)
    model.save_pretrained(tmp_path)
    for ask in (
        lambda: small_model(family, "megaweave", **changes),
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="megaweave"),
        lambda: model.set_experts_implementation("megaweave"),
        lambda: model.set_experts_implementation({"": "megaweave"}),
        lambda: megaweave.hf.shard_experts(model, None),
        lambda: megaweave.hf.load_sharded(tmp_path, None),
    ):
        with pytest.raises(ValueError, match=f"{type(model).__name__} has no experts that use"):
            ask()
    assert model.config._experts_implementation == "eager"


def with_vision_tower(family, implementation):
    tower = CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    config = LlavaConfig(vision_config=tower, text_config=small_config(family))
    return AutoModelForImageTextToText.from_config(config, experts_implementation=implementation)


@pytest.mark.oldest
def test_a_composite_model_needs_the_name_on_a_part_with_experts():
    switched = with_vision_tower("mixtral", "eager")
    switched.set_experts_implementation("megaweave")
    for model in (
        switched,
        with_vision_tower("mixtral", "megaweave"),
        with_vision_tower("mixtral", {"text_config": "megaweave"}),
    ):
        with recorded_launches() as launches:
            model(tokens(1, 3))
        assert launches.call_count == 2
    with pytest.raises(ValueError, match="LlavaForConditionalGeneration has no experts"):
        with_vision_tower("llama", "megaweave")
    with pytest.raises(ValueError, match="has not passed the name on to its experts"):
        with_vision_tower("mixtral", {"vision_config": "megaweave"})


def test_a_switch_that_transformers_ignores_is_refused():
    model = small_model("mixtral", "eager")
    with (
        mock.patch.object(model, "_can_set_experts_implementation", return_value=False),
        pytest.raises(ValueError, match="MixtralForCausalLM would never call Megaweave"),
    ):
        model.set_experts_implementation("megaweave")


def test_an_older_transformers_is_refused_at_import():
    versions = {"torch": "2.11.0", "transformers": "5.16.2"}
    with (
        mock.patch("importlib.metadata.version", versions.get),
        pytest.raises(ImportError, match=r"transformers>=5\.17 .* found transformers==5\.16\.2"),
    ):
        importlib.reload(megaweave.hf)


def test_fp8_experts_are_refused_by_name():
    def quantise(model):
        return replace_with_fp8_linear(model, quantization_config=FineGrainedFP8Config())

    with pytest.raises(ValueError, match="FP8Experts is quantised"):
        quantise(small_model("mixtral"))

    model = quantise(small_model("mixtral", "eager"))
    with pytest.raises(ValueError, match="FP8Experts is quantised"):
        megaweave.hf.shard_experts(model, None)
    with pytest.raises(ValueError, match="FP8Experts is quantised"):
        model.set_experts_implementation("megaweave")
    model.config._experts_implementation = "megaweave"
    with pytest.raises(ValueError, match="FP8Experts is quantised"):
        experts_of(model)[0](torch.ones(1, 32), torch.tensor([[0, 1]]), torch.ones(1, 2))


def test_mxfp4_experts_are_refused_by_name():
    def quantise(model):
        model.set_submodule("model.layers.1.mlp.experts", Mxfp4GptOssExperts(model.config))
        return model

    with pytest.raises(ValueError, match="Mxfp4GptOssExperts is quantised"):
        quantise(small_model("gpt_oss"))
    with pytest.raises(ValueError, match="Mxfp4GptOssExperts is quantised"):
        megaweave.hf.shard_experts(quantise(small_model("gpt_oss", "eager")), None)


def test_weights_of_another_type_are_refused_by_name():
    model = small_model("mixtral")
    experts_of(model)[0].to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="MixtralExperts.gate_up_proj is torch.float8_e4m3fn"):
        model(tokens(1, 3))
