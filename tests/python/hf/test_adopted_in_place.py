"""An adopted gate or block in its module's place, and what users do to either afterwards."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.distributed.checkpoint import state_dict as distributed_state
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize, prune
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel
from transformers.models.axk2 import modeling_axk2 as axk2
from transformers.models.cohere2_moe import modeling_cohere2_moe as cohere

from megaweave import MegaGate, MegaMoe

from .models import assert_close, small_model, tokens
from .test_adoption import GROUPS, blocks_of, draw, make_block, router_of

X = draw(0, 2, 9, 32)
FAMILIES = {
    "qwen2_moe": {},
    "gpt_oss": {},
    "deepseek_v3": GROUPS,
    "deepseek_v4": {"mlp_layer_types": ["moe", "moe"]},
}


def adopt(model, kind):
    for layer in model.model.layers:
        if "experts" not in layer.mlp._modules:
            continue
        if kind is MegaMoe:
            layer.mlp = MegaMoe.from_module(layer.mlp)
        else:
            name = "gate" if hasattr(layer.mlp, "gate") else "router"
            setattr(layer.mlp, name, MegaGate.from_module(router_of(layer.mlp)))
    return model


@pytest.mark.parametrize("kind", [MegaGate, MegaMoe])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_trains_and_saves_as_before(family, kind, tmp_path):
    model = small_model(family, "eager", **FAMILIES[family] | {"num_experts": 12})
    ids, routers = tokens(2, 6), [router_of(block) for block in blocks_of(model)]
    for router in routers:
        for bias in router.buffers():
            bias.normal_(std=0.1)

    def run(model):
        outputs = model(ids, output_router_logits=True)
        logits = torch.stack(outputs.router_logits)
        loss = getattr(outputs, "aux_loss", None) or logits.square().sum()
        return outputs.logits, logits, loss, *torch.autograd.grad(loss, routers[0].weight)

    # The first call of a model installs transformers' hooks, so adopt after it and before it.
    state, fresh = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    wanted = run(model)
    for actual, expected in zip(run(adopt(model, kind)), wanted, strict=True):
        assert_close(actual, expected)
    logits = adopt(fresh, kind)(ids, output_router_logits=True).router_logits
    assert_close(torch.stack(logits), wanted[1])

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert distributed_state.get_model_state_dict(model).keys() == state.keys()
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert_close(reloaded(ids).logits, wanted[0])


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "deepseek_v3"])
def test_states_load_under_either_names(family):
    block = make_block(family, **FAMILIES[family])
    layer = MegaMoe.from_module(block)
    own = dict(layer.named_parameters()) | {"gate.bias": layer.gate.bias}
    wanted = layer(X)
    for state in (own, dict(block.state_dict())):
        other = copy.deepcopy(layer).to("meta")
        other.load_state_dict(state, assign=True)
        torch.testing.assert_close(other.to("cpu")(X), wanted, rtol=0, atol=0)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(X), wanted, rtol=0, atol=0)


def test_a_layer_that_was_not_adopted_loads_an_adopted_ones_state():
    layer = MegaMoe.from_module(make_block("mixtral"))
    plain = MegaMoe(32, layer.intermediate_size, 12, 3, gate=MegaGate(32, 12, 3, "softmax"))
    plain.gate.bias.normal_()
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(plain(X), layer(X))


def test_replaced_parameters_are_freed():
    layer = MegaMoe.from_module(make_block("mixtral"))
    old = weakref.ref(layer.down)
    layer.to("meta")
    gc.collect()
    assert old() is None


def test_a_bias_that_the_router_lacks_is_not_lost(tmp_path):
    model, other = (adopt(small_model("qwen3_moe", "eager"), MegaMoe) for _ in range(2))
    model.model.layers[0].mlp.gate.bias[1] = 0.5
    other.load_state_dict(dict(model.state_dict()))
    assert other.model.layers[0].mlp.gate.bias[1] == 0.5
    with pytest.raises(ValueError, match="bias of model.layers.0.mlp.gate is not zero"):
        model.save_pretrained(tmp_path)


def test_a_pair_has_its_gradient_and_unused_arguments_are_taken():
    block = make_block("gpt_oss")
    found = [
        torch.autograd.grad(each(X)[1].square().sum(), block.router.weight)[0]
        for each in (MegaMoe.from_module(block), block)
    ]
    assert_close(*found)
    layer = MegaMoe.from_module(make_block("deepseek_v4", **FAMILIES["deepseek_v4"]))
    assert torch.equal(layer(X, tokens(2, 9)), layer(X))
    with pytest.raises(TypeError, match="position_ids"):
        layer(X, position_ids=None)


def halve(module, _, output):
    return output / 2


@pytest.mark.parametrize(
    "path", ["", "gate", "experts", "experts.act_fn", "shared_expert.up_proj", "shared_expert_gate"]
)
def test_code_on_a_module_is_refused_by_name_or_runs(path):
    block = make_block("qwen2_moe")
    layer, part = MegaMoe.from_module(block), block.get_submodule(path)
    name = "Qwen2MoeTopKRouter" if path == "gate" else "Qwen2MoeSparseMoeBlock"
    with part.register_forward_hook(halve):
        with pytest.raises(ValueError, match=f"{name}: .* has a hook"):
            MegaMoe.from_module(block)
        if path in ("", "gate"):
            with pytest.raises(ValueError, match=f"{name}: it has gained a hook"):
                layer(X)
        else:
            assert_close(layer(X), block(X))
    assert_close(layer(X), block(X))
    part.forward = part.forward
    with pytest.raises(ValueError, match=f"{name}: .* a forward of its own"):
        MegaMoe.from_module(block)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda block: prune.identity(block.experts, "down_proj"), "experts.down_proj"),
        (lambda block: setattr(block.experts, "act_fn", torch.nn.ReLU()), "experts.act_fn"),
        (lambda block: setattr(block.gate, "top_k", 1), "top_k"),
        (lambda b: parametrize.register_parametrization(b.gate, "weight", torch.nn.Tanh()), "__cl"),
    ],
)
def test_a_later_change_is_refused_by_name(change, name, compiled):
    block = make_block("qwen3_moe")
    layer = MegaMoe.from_module(block)
    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, backend="eager")
    assert_close(layer(X), block(X))
    change(block)
    with pytest.raises(ValueError, match=f"its {name}.* has changed since it was adopted"):
        layer(X)


def test_global_hooks_run_and_see_no_probe():
    block, seen = make_block("deepseek_v4", **FAMILIES["deepseek_v4"]), []

    def hook(module, arguments, output):
        seen.append(module)
        return output / 2 if isinstance(module, torch.nn.Linear) else None

    with register_module_forward_hook(hook):
        layer = MegaMoe.from_module(block)
        assert not seen
        assert_close(layer(X), block(X))


def assert_same_routing(ours, theirs):
    maps = (torch.zeros(z.shape).scatter(1, ids, w.float()) for z, w, ids in (ours, theirs))
    torch.testing.assert_close(*maps, rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_selection_bias_follows_the_routers(dtype, compiled):
    router = make_block("deepseek_v3", **GROUPS).gate.to(dtype)
    gate = call = MegaGate.from_module(router)
    if compiled:
        torch.compiler.reset()
        call = torch.compile(gate, fullgraph=True, backend="eager")
    name = "e_score_correction_bias"
    for change in (
        lambda: getattr(router, name).data.copy_(draw(1, 12) - 2),
        lambda: setattr(router, name, draw(2, 12)),
        router.half,
        lambda: getattr(router, name).neg_(),
    ):
        change()
        assert_same_routing(call(X), router(X))
        assert torch.equal(gate.state_dict()[name], getattr(router, name).float())
        assert gate.bias.dtype == torch.float32
    gate.e_score_correction_bias = draw(3, 12)
    assert torch.equal(gate.bias, draw(3, 12))


def test_a_whole_model_compiles_with_its_router_logits():
    model, ids = small_model("qwen3_moe", "eager"), tokens(2, 6)
    wanted = model(ids, output_router_logits=True).aux_loss
    torch.compiler.reset()
    compiled = torch.compile(adopt(model, MegaMoe), fullgraph=True, backend="eager")
    assert_close(compiled(ids, output_router_logits=True, use_cache=False).aux_loss, wanted)


def test_routers_at_the_ends_of_their_range():
    config = cohere.Cohere2MoeConfig(hidden_size=8, num_attention_heads=1, num_experts=8)
    config.expert_selection_fn, config.norm_topk_prob = "sigmoid", True
    router = cohere.Cohere2MoeTopKRouter(config)
    router.weight.data = torch.eye(8)
    x = draw(0, 3, 8) * 3 + torch.tensor([[40], [0], [-60]])
    assert_same_routing(MegaGate.from_module(router)(x), router(x))

    # It gives the other groups' experts equal scores of zero, among which torch.topk picks any.
    config = axk2.AXK2Config(hidden_size=8, n_routed_experts=16, n_group=4, topk_group=2)
    with pytest.raises(ValueError, match="AXK2TopkRouter: .* at a negative selection bias"):
        MegaGate.from_module(axk2.AXK2TopkRouter(config))


class Gated(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.gate = MegaGate(8, 4, 2)
        self.post_init()


def test_from_pretrained_with_a_dtype_keeps_the_bias(tmp_path):
    model = Gated(PretrainedConfig())
    model.gate.bias.copy_(draw(0, 4))
    model.save_pretrained(tmp_path)
    gate = Gated.from_pretrained(tmp_path, dtype=torch.bfloat16).gate
    assert gate.weight.dtype == torch.bfloat16 and gate.bias_vl.is_cpu
    torch.testing.assert_close(gate.bias, model.gate.bias, rtol=0, atol=0)
