"""Every experts class of transformers against its own eager forward."""

import importlib
import inspect
import re
from types import SimpleNamespace

import pytest
import torch
from transformers.activations import ACT2FN

from .models import assert_close, interface_sources, recorded_launches

CLASSES = {
    name: module
    for module, text in interface_sources().items()
    for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", text, re.MULTILINE)
}
EXPERTS, HIDDEN = 5, 20


def build(name, **changes):
    """The class with random weights, and with limits that a third of its values pass."""
    settings = {
        **dict.fromkeys(
            ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), EXPERTS
        ),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 12),
        **dict.fromkeys(("hidden_size", "moe_hidden_size"), HIDDEN),
        "expert_ffn_hidden_size": 12,
        "moe_latent_size": None,
        "hidden_act": "silu",
        "hidden_activation": "gelu_pytorch_tanh",
        "mlp_hidden_act": "relu2",
        "swiglu_limit": 1.25,
        "swiglu_limits": [1.25],
        "limit_after_act": True,
        "swiglu_alpha": 1.5,
        "mlp_gate_softcap": 1.25,
        "mlp_up_softcap": 2.0,
        "rms_norm_eps": 1e-6,
        "post_norm_eps": 1e-6,
        "_experts_implementation": "megaweave",
        **changes,
    }
    kind = getattr(importlib.import_module(CLASSES[name]), name)
    layer = [0] if "layer_idx" in inspect.signature(kind.__init__).parameters else []
    experts = kind(SimpleNamespace(**settings), *layer)
    torch.manual_seed(0)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return experts


def inputs(top_k=3, count=11):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, HIDDEN, generator=generator)
    weights, ids = torch.rand(count, EXPERTS, generator=generator).topk(top_k)
    return x.requires_grad_(), ids, weights.requires_grad_()


def results(experts, implementation, x, ids, weights, call=None):
    experts.config._experts_implementation = implementation
    sources = {"x": x, "weights": weights, **dict(experts.named_parameters())}
    y = (experts if call is None else call)(x, ids, weights)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(2))
    gradients = torch.autograd.grad(y, list(sources.values()), dy)
    return {"y": y, **dict(zip(sources, gradients, strict=True))}


def assert_like_eager(experts, call=None, **shape):
    actual = results(experts, "megaweave", *inputs(**shape), call)
    for name, expected in results(experts, "eager", *inputs(**shape)).items():
        assert_close(actual[name], expected, what=name)
    experts.config._experts_implementation = "megaweave"


def test_every_decorated_class_is_found():
    texts = interface_sources().values()
    assert len(CLASSES) == sum(text.count("\n@use_experts_implementation") for text in texts) > 50


@pytest.mark.oldest
@pytest.mark.parametrize("name", CLASSES)
def test_output_and_gradients_are_the_eager_ones(name):
    with recorded_launches() as launches:
        assert_like_eager(build(name))
    assert launches.call_count == 1


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Step3p7Experts", {"swiglu_limits": None}),
        ("DeepseekV4Experts", {"swiglu_limit": float("inf")}),
        ("DeepseekV4Experts", {"swiglu_limit": 1}),
        ("GptOssExperts", {"swiglu_limit": float("inf")}),
        ("MixtralExperts", {"hidden_act": "gelu_new"}),
        ("MixtralExperts", {"hidden_act": "gelu"}),
        ("MixtralExperts", {"hidden_act": "gelu_python"}),
        ("MixtralExperts", {"hidden_act": "swish"}),
        ("MixtralExperts", {"intermediate_size": 1}),
        ("AriaExperts", {"intermediate_size": HIDDEN // 2}),
        ("NemotronHExperts", {"moe_intermediate_size": HIDDEN}),
        ("ErgoExperts", {"moe_intermediate_size": HIDDEN}),
    ],
)
def test_other_settings(name, changes):
    assert_like_eager(build(name, **changes))


@pytest.mark.parametrize("name", ["MixtralExperts", "GptOssExperts", "ErgoExperts"])
def test_bfloat16_stays_bfloat16(name):
    experts = build(name).bfloat16()
    x, ids, weights = inputs()
    actual = experts(x.bfloat16(), ids, weights)
    assert actual.dtype == torch.bfloat16
    experts.config._experts_implementation = "eager"
    assert_close(actual, experts.float()(x.bfloat16().float(), ids, weights), 1e-2)


@pytest.mark.parametrize("name", ["MixtralExperts", "ErgoExperts"])
def test_no_tokens(name):
    assert build(name)(*inputs(count=0)).shape == (0, HIDDEN)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("MixtralExperts", {"hidden_act": "relu2"}, "ReLUSquared"),
        ("MixtralExperts", {"hidden_act": "quick_gelu"}, "QuickGELU"),
        ("MixtralExperts", {"hidden_act": "prelu"}, "PReLU"),
        ("DeepseekV4Experts", {"hidden_act": "gelu_new"}, "NewGELU.*DeepseekV4Experts._apply_gate"),
        ("DeepseekV4Experts", {"swiglu_limit": 0}, "DeepseekV4Experts._apply_gate"),
        ("NemotronHExperts", {"mlp_hidden_act": "silu"}, "SiLU.*no gate"),
    ],
)
def test_an_unknown_activation_is_refused_by_name(name, changes, named):
    with pytest.raises(ValueError, match=f"activation of {name} .*{named}"):
        build(name, **changes)(*inputs())


def test_a_distant_clamp_that_no_attribute_tells_of_is_refused():
    experts = build("DeepseekV4Experts", swiglu_limit=torch.tensor(5e4))
    with pytest.raises(ValueError, match="does not know the activation"):
        experts(*inputs())


def test_later_changes_are_noticed():
    experts = build("Step3p7Experts", swiglu_limits=None)
    assert_like_eager(experts)
    assert_like_eager(experts, top_k=2)
    experts.act_fn = ACT2FN["gelu_pytorch_tanh"]
    assert_like_eager(experts, top_k=2)
    experts.act_fn = ACT2FN["silu"]
    for experts.limit in (None, 1.0, 0.5):
        assert_like_eager(experts, top_k=2)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_change_inside_the_activation_is_noticed(compiled):
    torch.compiler.reset()
    experts = build("Inkling2Experts")
    call = torch.compile(experts, fullgraph=True, backend="eager") if compiled else experts
    assert_like_eager(experts, call)
    experts.act_fn.up_softcap.softcap = 0.5
    assert_like_eager(experts, call)


@pytest.mark.parametrize("name", ["MixtralExperts", "GptOssExperts", "ErgoExperts"])
def test_the_id_past_the_last_masks_only_under_transformers_own_parallelism(name):
    experts = build(name)
    x, ids, weights = inputs()
    masked = ids % 2 == 0
    with pytest.raises(ValueError, match=rf"\b{EXPERTS}\b"):
        experts(x, ids.masked_fill(masked, EXPERTS), weights)

    experts._is_expert_parallel = True
    actual = results(experts, "megaweave", x, ids.masked_fill(masked, EXPERTS), weights)
    expected = results(
        experts, "eager", x, ids, weights, lambda *_: experts(x, ids, weights * ~masked)
    )
    for key, value in expected.items():
        assert_close(actual[key], value, what=key)
    experts.config._experts_implementation = "megaweave"
    with pytest.raises(ValueError, match=rf"\b{EXPERTS + 1}\b"):
        experts(x, ids.masked_fill(masked, EXPERTS + 1), weights)


@pytest.mark.parametrize("name", ["GptOssExperts", "ErgoExperts"])
def test_the_first_call_compiles_whole(name):
    torch.compiler.reset()
    experts = build(name)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_eager(experts, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(experts, compiled, count=23)


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["GptOssExperts", "Lfm2MoeExperts", "Gemma4TextExperts"])
def test_each_form_of_act_fn_compiles_whole(name):
    torch.compiler.reset()
    experts = build(name)
    assert_like_eager(experts, torch.compile(experts, fullgraph=True, backend="aot_eager"))


@pytest.mark.oldest
def test_compiled_code_notices_a_later_change():
    torch.compiler.reset()
    experts = build("DeepseekV4Experts")
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_like_eager(experts, compiled)
    experts.limit = 0.5
    assert_like_eager(experts, compiled)
    experts.act_fn = ACT2FN["relu"]
    with pytest.raises(Exception, match="does not know the activation.*ReLU"):
        compiled(*inputs())
