"""MegaMoe on one rank against float64, and against its parts."""

import pytest
import torch

from megaweave import MegaMoe, MegaMoeExperts
from megaweave._abi import ACTIVATIONS
from support.layers import assert_same

from .reference import FULL, check, make_block, make_gate, normal, results


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shared_intermediate_size": 1},
        FULL | {"recompute": True},
        FULL | {"layout": "in_out", "interleaved": True},
        FULL | {"hidden": 1100, "inner": 40, "shared_intermediate_size": 1030},
        {"top_k": 1, "gate": {"scoring_func": "softmax"}},
        {"top_k": 6, "gate": {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}},
        {"gate": {"num_groups": 3, "top_groups": 2}},
        *(
            FULL
            | {
                "activation": name,
                "swiglu_limit": None if name.startswith(("geglu", "relu2")) else 0.5,
            }
            for name in ACTIVATIONS
        ),
    ],
    ids=str,
)
def test_options(options):
    block = make_block(**options)
    check(block, normal(0, 29, block.hidden_size))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dtypes(dtype, weight_dtype):
    block, x = make_block(dtype=weight_dtype, **FULL), normal(0, 29, 24, dtype=dtype)
    got = check(block, x)
    wide = results(block, x.float())
    assert torch.equal(got[0], wide[0].to(dtype)), "y is rounded once"
    assert torch.equal(got["x"], wide["x"].to(dtype))


def test_it_has_the_bits_of_its_parts():
    block, x = make_block(gate={"vision_enabled": True}), normal(0, 2, 9, 24)
    mask = normal(1, 2, 9) > 0
    logits, weights, ids = block.gate(x, mask)
    y = MegaMoeExperts(24, 10, 6, 2)(x, ids, weights, (block.gate_up, block.down))
    assert torch.equal(block(x, mask), y)
    assert torch.equal(block(x, mask, output_router_logits=True)[1], logits)


def test_a_pass_is_one_launch_that_allocates_nothing():
    block, x, stats = (
        make_block(**FULL),
        normal(0, 29, 24),
        MegaMoeExperts(1, 1, 1, 1).workspace_stats,
    )
    results(block, x)
    before = stats()
    results(block, x)
    assert stats() == before | {"launches": before["launches"] + 2}


def test_each_gradient_alone():
    block, x = make_block(**FULL), normal(0, 29, 24)
    wanted = results(block, x)
    for block.recompute in (False, True):
        for learner in ("x", *dict(block.named_parameters())):
            for name, parameter in block.named_parameters():
                parameter.requires_grad_(name == learner)
            got = results(block, x, x_learns=learner == "x")
            assert_same(got, {name: wanted[name] for name in (0, 1, learner)})


def test_a_loss_of_one_output():
    block, x = make_block(**FULL), normal(0, 29, 24)
    check(block, x, seeds=[normal(1, 29, 24), None])
    assert not check(block, x, seeds=[None, normal(1, 29, 6)])["down"].any()


def test_no_tokens():
    got = results(make_block(**FULL), torch.zeros(0, 24))
    assert got[0].shape == (0, 24) and not any(each.any() for each in got.values())


def test_same_bits_for_any_workers_and_batch():
    block, x = make_block(300, 70, **FULL | {"shared_intermediate_size": 260}), normal(0, 201, 300)
    seeds = [normal(1, 201, 300), normal(2, 201, 6)]
    wanted = check(block, x, seeds=seeds)
    torch.set_num_threads(3)
    try:
        assert_same(results(block, x, seeds=seeds), wanted)
        alone = results(block, x[150:151], seeds=[each[150:151] for each in seeds])
    finally:
        torch.set_num_threads(1)
    for name in (0, 1, "x"):
        assert torch.equal(alone[name], wanted[name][150:151])


def test_another_gate_takes_effect():
    block, x = make_block(), normal(0, 29, 24)
    block.gate = make_gate(24, 6, 2, scoring_func="softmax", normalize=False)
    check(block, x)
    block.add_module("gate", make_gate(24, 6, 2, scoring_func="sigmoid"))
    check(block, x)
    with pytest.raises(ValueError, match="top_k is 2 in the block and 3 in its gate"):
        block.gate = make_gate(24, 6, 3)
    check(block, x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gate": torch.nn.Linear(24, 6)}, TypeError, "gate must be a MegaGate"),
        ({"shared_gate": True}, ValueError, "shared_size is 0"),
        ({"shared_intermediate_size": -1}, ValueError, "shared_intermediate_size is -1"),
        ({"layout": None}, ValueError, "layout is None"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        MegaMoe(24, 10, 6, 2, **options)


@pytest.mark.parametrize("name", ["down", "shared_down_proj", "shared_gate", "gate.weight"])
def test_a_parameter_of_another_shape(name):
    block = make_block(**FULL)
    parameter = block.get_parameter(name)
    parameter.data = parameter.data[..., 1:]
    with pytest.raises(ValueError, match=name.removeprefix("gate.") + " ha.* shape"):
        block(normal(0, 3, 24))
