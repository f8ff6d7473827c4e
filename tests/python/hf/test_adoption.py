"""MegaGate.from_module and MegaMoe.from_module against the modules that they adopt."""

import copy

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import megaweave.hf
from megaweave import MegaGate, MegaMoe
from support import ranks

from .models import assert_close, small_model

GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
V4 = {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 0.5}
CASES = [
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("qwen3_moe", {"norm_topk_prob": False}),
    ("qwen2_moe", {}),
    ("mixtral", {}),
    ("mixtral", {"num_experts_per_tok": 1}),
    ("granitemoe", {}),
    ("gpt_oss", {}),
    ("deepseek_v2", {"norm_topk_prob": True}),
    ("deepseek_v2", GROUPS | {"topk_method": "group_limited_greedy"}),
    ("deepseek_v2", GROUPS | {"topk_method": "greedy"}),
    ("deepseek_v3", GROUPS),
    ("deepseek_v3", GROUPS | {"norm_topk_prob": False, "n_shared_experts": 2}),
    ("deepseek_v4", V4),
    ("deepseek_v4", V4 | {"scoring_func": "sigmoid"}),
]


def blocks_of(model):
    return [module for module in model.modules() if "experts" in module._modules]


def router_of(block):
    return block.gate if hasattr(block, "gate") else block.router


def make_block(family, **changes):
    changes = {"num_experts": 12, "num_experts_per_tok": 3} | changes
    block = blocks_of(small_model(family, "eager", **changes))[-1]
    for buffer in block.buffers():
        buffer.normal_(std=0.1)
    return block


def draw(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compare(ours, theirs, inputs):
    seeds = [draw(i, *each.shape) for i, each in enumerate(theirs)]
    gradients = [torch.autograd.grad(outputs, inputs, seeds) for outputs in (ours, theirs)]
    for actual, expected in zip((*ours, *gradients[0]), (*theirs, *gradients[1]), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("family", "changes"), CASES, ids=str)
def test_routers_and_blocks(family, changes):
    block = make_block(family, **changes)
    router, x = router_of(block), draw(9, 2, 20, 32).requires_grad_()
    state = copy.deepcopy(block.state_dict()), torch.get_rng_state()
    gate, layer = MegaGate.from_module(router), MegaMoe.from_module(block)
    torch.testing.assert_close((block.state_dict(), torch.get_rng_state()), state, rtol=0, atol=0)
    assert set(layer.parameters()) == set(block.parameters()) and not block.training

    def as_map(logits, weights, ids):
        return logits, torch.zeros_like(logits).scatter(1, ids, weights)

    compare(as_map(*gate(x)), as_map(*router(x.flatten(0, 1))), [x, *router.parameters()])
    y = block(x)
    # With one choice that is normalised, the router's gradient is rounding alone.
    inputs = [x, *(p for p in block.parameters() if gate.top_k > 1 or p is not router.weight)]
    compare(*([each[0] if family == "gpt_oss" else each] for each in (layer(x), y)), inputs)


def test_the_selection_bias_is_shared_and_dtypes_and_devices_are_kept():
    block = make_block("deepseek_v3", **GROUPS)
    assert MegaGate.from_module(block.gate).bias is block.gate.e_score_correction_bias
    layer = MegaMoe.from_module(block.bfloat16())
    assert (layer.gate.weight.dtype, layer.gate.bias.dtype) == (torch.bfloat16, torch.float32)
    gate = MegaMoe.from_module(block.to("meta")).gate
    assert gate.weight.is_meta and (gate.scoring_func, gate.top_groups) == ("sigmoid", 2)


def test_a_selection_bias_that_is_a_parameter_becomes_a_buffer():
    router = make_block("deepseek_v3", **GROUPS).gate
    bias = router.e_score_correction_bias = torch.nn.Parameter(router.e_score_correction_bias)
    gate = MegaGate.from_module(router).bfloat16()
    assert (gate.bias.data_ptr(), gate.bias.dtype) == (bias.data_ptr(), torch.float32)
    assert list(gate.parameters()) == [router.weight]


def test_refusals_name_the_module():
    hashed = blocks_of(small_model("deepseek_v4", "eager", **V4))[0]
    other_activation, scaled = make_block("qwen2_moe"), make_block("qwen3_moe")
    other_activation.shared_expert.act_fn = torch.nn.ReLU()

    class Scaled(type(scaled)):
        def forward(self, x):
            return 1.01 * super().forward(x)

    scaled.__class__ = Scaled
    for block, message in [
        (hashed, "DeepseekV4HashRouter: .* tid2eid"),
        (make_block("deepseek_v4", **V4, scoring_func="relu"), "DeepseekV4TopKRouter: no scoring"),
        (make_block("mixtral", router_jitter_noise=0.1), "MixtralSparseMoeBlock: in training"),
        (make_block("deepseek_v2", mlp_bias=True), "DeepseekV2MLP: its gate_proj"),
        (other_activation, "Qwen2MoeMLP: its activation"),
        (scaled, "Scaled: "),
        (torch.nn.Linear(2, 2), "Linear: a block has"),
    ]:
        with pytest.raises(ValueError, match=message):
            MegaMoe.from_module(block)
    for router, name in ((hashed.gate, "DeepseekV4HashRouter"), (torch.nn.Linear(2, 2), "Linear")):
        with pytest.raises(ValueError, match=name):
            MegaGate.from_module(router)


def adopt_on_ranks(rank, size, folder):
    model = small_model("qwen2_moe", "eager")
    block = model.model.layers[0].mlp
    layer = model.model.layers[0].mlp = MegaMoe.from_module(block, dist.group.WORLD)
    x = draw(0, size, 1, 9, 32)
    assert len(layer.down.to_local()) == 3
    assert_close(layer(x[rank]), block(x[rank]))

    layer(x[rank]).square().sum().backward()
    block.zero_grad()
    block(x.flatten(0, 1)).square().sum().backward()
    # The replicated parameters are the block's own, and now have the sums of all ranks.
    wanted = torch.cat([each.grad.flatten() for each in block.parameters()]).norm()
    assert_close(megaweave.hf.clip_grad_norm_(layer.parameters(), 1.0), wanted)

    megaweave.hf.shard_experts(model, dist.group.WORLD)
    with pytest.raises(ValueError, match="sharded already"):
        MegaMoe.from_module(model.model.layers[1].mlp)
    model.save_pretrained(folder)


def test_on_two_ranks(tmp_path):
    ranks.run(2, adopt_on_ranks, tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    for key, value in small_model("qwen2_moe", "eager").state_dict().items():
        assert torch.equal(saved[key], value), key
