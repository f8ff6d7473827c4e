"""A fused model gives its own code's result whatever is asked of it, or done to it later."""

import copy
import gc
import io
import json
import logging
import weakref
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from torch import nn
from transformers import StaticCache
from transformers.models.qwen3_moe import modeling_qwen3_moe as modeling

from hf.models import assert_close, small_model, tokens
from megaweave.diagnostics import profiler
from megaweave.hf import fuse, load, path_of

from .subjects import fused, logits, stock

IDS = tokens(2, 7)
GAPS = torch.tensor([[1, 1, 0, 1, 1, 1, 1]] * 2)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"output_router_logits": True}, "output_router_logits"),
        ({"attention_mask": GAPS}, "gaps"),
        ({"attention_mask": torch.ones(2, 1, 7, 7, dtype=torch.bool)}, "attention_mask"),
        ({"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), "use_cache": False}, "pack"),
        ({"input_ids": None, "inputs_embeds": torch.ones(2, 7, 32)}, "inputs_embeds"),
        ({"logits_to_keep": torch.tensor([1, 3])}, "logits_to_keep"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_an_unusual_call_runs_the_models_own_code(call, reason, caplog):
    model, call = fused("qwen3_moe"), {"input_ids": IDS} | call
    with caplog.at_level(logging.INFO, "megaweave"):
        actual = model(**call)
    wanted = stock("qwen3_moe")(**call)
    assert reason in path_of(model).reason and reason in caplog.text
    assert actual.keys() == wanted.keys()
    assert_close(actual.logits, wanted.logits)
    logits(model, IDS)


def test_a_static_cache_is_the_models_own_business():
    model = fused("qwen3_moe")
    actual = model(IDS, past_key_values=StaticCache(model.config, 16)).logits
    assert "StaticCache" in path_of(model).reason
    assert_close(actual, logits(model, IDS))


def layer(model):
    return model.model.layers[1]


def doubling(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


def add_adapter(model):
    torch.manual_seed(0)
    get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


CHANGES = {
    "hook": lambda m: layer(m).mlp.register_forward_hook(lambda _, __, y: y / 2),
    "pre-hook": lambda m: m.lm_head.register_forward_pre_hook(lambda _, x: (x[0] + 1,)),
    "forward": lambda m: doubling(layer(m).self_attn.v_proj),
    "norm's forward": lambda m: doubling(m.model.norm),
    "module": lambda m: setattr(layer(m), "input_layernorm", nn.Identity()),
    "parametrized": lambda m: nn.utils.parametrize.register_parametrization(
        m.lm_head, "weight", nn.Tanh()
    ),
    "not causal": lambda m: setattr(m.config, "is_causal", False),
    "max_norm": lambda m: setattr(m.model.embed_tokens, "max_norm", 0.5),
    "fewer layers": lambda m: setattr(m.config, "num_hidden_layers", 1),
}
FOLLOWED = {
    "adapter": add_adapter,
    "in place": lambda m: layer(m).mlp.experts.down_proj.data.mul_(2),
    "data": lambda m: setattr(m.lm_head.weight, "data", m.lm_head.weight.flip(0)),
    "parameter": lambda m: setattr(m.model.norm, "weight", nn.Parameter(torch.ones(32))),
    "bias": lambda m: setattr(m.lm_head, "bias", nn.Parameter(torch.arange(96.0))),
    "scaling": lambda m: setattr(layer(m).self_attn, "scaling", 0.01),
    "top_k": lambda m: setattr(layer(m).mlp.gate, "top_k", 4),
    "frequencies": lambda m: setattr(m.model.rotary_emb, "inv_freq", torch.ones(12)),
    "vocabulary": lambda m: m.resize_token_embeddings(100, mean_resizing=False),
}


@pytest.mark.parametrize("name", CHANGES | FOLLOWED)
def test_a_change_after_the_first_call_counts(name):
    ours, theirs = fused("qwen3_moe"), stock("qwen3_moe")
    before = logits(ours, IDS)
    for model in (ours, theirs):
        torch.manual_seed(0)
        (CHANGES | FOLLOWED)[name](model)
    actual = ours(IDS).logits
    assert path_of(ours).is_fused == (name in FOLLOWED)
    assert_close(actual, theirs(IDS).logits)
    assert not torch.equal(actual, before)


def test_patched_code_and_global_hooks_run_until_they_are_gone():
    model = fused("qwen3_moe")
    before = logits(model, IDS)
    for change in (
        lambda: mock.patch.object(modeling, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
        lambda: mock.patch.object(modeling.Qwen3MoeRMSNorm, "forward", lambda _, x: x),
        lambda: mock.patch.object(modeling.Qwen3MoeExperts, "_apply_gate", lambda _, x: x[:, :24]),
        lambda: mock.patch.object(
            nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q
        ),
        lambda: nn.modules.module.register_module_forward_hook(
            lambda m, _, y: y / 2 if isinstance(m, nn.Linear) else None
        ),
    ):
        with change():
            assert not torch.allclose(model(IDS).logits, before, atol=1e-3)
        assert torch.equal(logits(model, IDS), before)


def test_a_patched_helper_of_a_helper_runs():
    model = fused("qwen3_moe", attn_implementation="eager")
    before, repeat = logits(model, IDS), modeling.repeat_kv
    with mock.patch.object(modeling, "repeat_kv", lambda *args: 2 * repeat(*args)):
        assert not torch.allclose(model(IDS).logits, before, atol=1e-3)
    assert "repeat_kv" in path_of(model).reason


def test_a_checkpoint_may_be_named_as_a_subfolder(tmp_path):
    stock("olmoe").save_pretrained(tmp_path / "latest")
    assert torch.equal(logits(load(tmp_path, subfolder="latest"), IDS), logits(fused("olmoe"), IDS))


def test_an_adapter_that_names_itself_as_its_base_is_refused(tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="an adapter too"):
        load(tmp_path)


def test_a_setting_of_a_newer_transformers_is_not_ignored():
    model = fused("olmoe")
    model.config.softcap = 30
    with mock.patch.dict(type(model.config).__dataclass_fields__, softcap=None):
        model(IDS)
    assert "softcap" in path_of(model).reason


def test_a_rope_that_changes_with_the_length_runs_as_it_is():
    options = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}
    model, ids = fused("olmoe", **options), tokens(1, 200)
    assert_close(model(ids).logits, stock("olmoe", **options)(ids).logits)
    assert "dynamic" in path_of(model).reason


@pytest.mark.oldest
@pytest.mark.parametrize("family", ["gpt_oss", "ernie4_5_moe"])
@torch.enable_grad()
def test_gradients_and_other_families_use_our_linear_layers(family):
    ours, theirs = fuse(small_model(family)), small_model(family, "eager")
    with profiler.profile() as capture:
        ours(IDS, labels=IDS).loss.backward()
    theirs(IDS, labels=IDS).loss.backward()
    assert not path_of(ours).is_fused and "linear gradient" in capture.summary()
    for (name, actual), wanted in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        if wanted.grad is not None:
            assert_close(actual.grad, wanted.grad, 1e-4, name)


@torch.enable_grad()
def test_a_linear_layer_has_a_second_derivative_and_follows_autocast():
    ours, theirs = fused("olmoe").lm_head, stock("olmoe").lm_head
    for linear in (ours, theirs):
        x = torch.ones(3, 32, requires_grad=True)
        (slope,) = torch.autograd.grad(linear(x).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad)
    with torch.autocast("cpu"):
        assert ours(x).dtype == torch.bfloat16


@torch.enable_grad()
def test_a_bfloat16_linear_layer_rounds_only_its_results_in_any_batch():
    head = fused("olmoe", dtype=torch.bfloat16, vocab_size=601).lm_head
    x, dy = torch.randn(40, 32).bfloat16().requires_grad_(), torch.randn(40, 601).bfloat16()
    y, few = head(x), head(x[:2])
    (dx,), (few_dx,) = torch.autograd.grad(y, x, dy), torch.autograd.grad(few, x, dy[:2])
    assert torch.equal(few, y[:2]) and torch.equal(few_dx[:2], dx[:2])
    for found, wanted in (
        (y, x.double() @ head.weight.double().T),
        (dx, dy.double() @ head.weight.double()),
    ):
        torch.testing.assert_close(found.double(), wanted, rtol=2**-8, atol=1e-5)


def test_copies_pickles_and_saved_models_stand_alone(tmp_path):
    model = fused("gpt_oss")
    wanted, file = logits(model, IDS), io.BytesIO()
    torch.save(model, file)
    model.save_pretrained(tmp_path)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.lm_head.weight.zero_()
    gone = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert gone() is None
    for twin in (*twins, load(tmp_path)):
        assert torch.equal(logits(twin, IDS), wanted)
    assert logits(twin.bfloat16(), IDS).dtype == torch.bfloat16


def test_a_compiled_model_is_one_graph():
    model = fused("olmoe")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(IDS, use_cache=False).logits, logits(model, IDS))


def test_both_profilers_show_where_the_time_goes(tmp_path):
    model = fused("deepseek_v3")
    with profiler.profile() as ours, torch.profiler.profile() as theirs:
        model.generate(IDS, max_new_tokens=3, eos_token_id=None)
    rows = [line.split() for line in ours.summary().splitlines()]
    for name in ("model.layers.1", "lm_head", "attention", "experts", "linear"):
        assert next(float(row[-1]) for row in rows if row[:2] == ["deepseek_v3", name]) >= 0
    assert "was outside launches" in ours.summary()
    theirs.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "megaweave::deepseek_v3" for event in events) == 3


def test_a_compiled_model_may_break_its_graph():
    model = fused("olmoe")
    wanted = logits(model, IDS)
    model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    assert_close(torch.compile(model, backend="eager")(IDS).logits, wanted)
    assert not path_of(model).is_fused


@torch.enable_grad()
def test_gradients_reach_a_cache_of_a_frozen_model():
    found = []
    for model in (fused("olmoe"), stock("olmoe")):
        torch.manual_seed(0)
        tuned = get_peft_model(
            model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        )
        tuned(input_ids=IDS, labels=IDS).loss.backward()
        found += [each.grad for each in tuned.parameters() if each.requires_grad]
    assert_close(*found, 1e-4)


def test_a_list_of_settings_may_change_in_place():
    ours, theirs, ids = fused("gpt_oss"), stock("gpt_oss"), tokens(1, 20)
    ours(ids)
    for model in (ours, theirs):
        model.config.layer_types[0] = "full_attention"
    assert_close(logits(ours, ids), theirs(ids).logits)
