"""Values and gradients of MegaMoeExperts on one rank."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import megaweave
from support.layers import TOLERANCE, Layer, assert_same, call, results

FORMS = [
    {"activation": "swiglu"},
    {"activation": "swiglu", "limit": 0.7},
    {"activation": "swiglu_clamp_after", "limit": 0.7},
    {"activation": "gpt_oss", "scale": 6.0},
    {"activation": "gpt_oss", "limit": 1.1, "alpha": 0.8},
    {"activation": "gpt_oss", "limit": math.inf, "scale": 6.0},
    {"activation": "geglu"},
    {"activation": "geglu_erf"},
    {"activation": "relu2"},
    {"activation": "swiglu_softcap", "limit": 1.5},
    {"activation": "swiglu_softcap", "limit": 1.5, "up_limit": 0.6},
]


def unaligned(tensor):
    memory = bytearray(tensor.numel() * tensor.element_size() + 1)
    if not tensor.numel():
        return tensor
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


def within(tensor, room, index):
    return torch.full([room(n) for n in tensor.shape], -7, dtype=tensor.dtype)[
        tuple(index(n) for n in tensor.shape)
    ].copy_(tensor)


def reordered(tensor, first, second):
    return tensor.transpose(first, second).contiguous().transpose(first, second)


# The same values, lying otherwise in memory. The last two leave a matrix contiguous either way.
VIEWS = {
    "dense": lambda t: t,
    "unaligned": unaligned,
    "padded": lambda t: within(t, lambda n: n + 3, lambda n: slice(1, n + 1)),
    "every other": lambda t: within(t, lambda n: 2 * n, lambda n: slice(None, None, 2)),
    "first axes swapped": lambda t: reordered(t, 0, 1),
    "transposed": lambda t: reordered(t, -1, -2),
}

dtypes = st.sampled_from(list(TOLERANCE))
sizes = st.integers(1, 4) | st.integers(5, 100)


@st.composite
def layers(draw):
    form = draw(st.sampled_from(FORMS))
    experts = draw(st.integers(1, 9))
    return Layer(
        hidden=draw(sizes),
        intermediate=draw(sizes),
        experts=experts,
        top_k=draw(st.integers(1, experts)),
        tokens=draw(sizes | st.integers(0, 300)),
        layout=draw(st.sampled_from(["out_in", "in_out"])),
        interleaved=draw(st.booleans()) and form["activation"] != "relu2",
        biased=draw(st.booleans()),
        dtype=draw(dtypes),
        weight_dtype=draw(dtypes),
        routing_dtype=draw(dtypes | st.just(torch.float64)),
        ids_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        seed=draw(st.integers(0, 2**16)),
        **form,
    )


@settings(max_examples=150)
@given(layers(), st.booleans(), st.data())
def test_results_are_accurate_and_inputs_stay(layer, recompute, data):
    views = st.sampled_from(list(VIEWS))
    tensors = {name: VIEWS[data.draw(views, name)](t) for name, t in layer.inputs().items()}
    got = results(layer.module(recompute=recompute), tensors)
    layer.check(got)
    assert got["y"].dtype == layer.dtype
    assert_same(tensors, layer.inputs())


@settings(max_examples=60)
@given(layers(), st.randoms(use_true_random=False), st.integers(1, 3))
def test_a_tokens_bits_depend_on_neither_batch_nor_threads(layer, random, threads):
    tensors = layer.inputs()
    whole = results(layer.module(), tensors, ("x", "weights"))
    chosen = [
        random.randrange(layer.tokens) for _ in range(random.randint(0, min(layer.tokens, 9)))
    ]
    tensors.update({name: tensors[name][chosen] for name in ("x", "dy", "ids", "weights")})
    torch.set_num_threads(threads)
    try:
        part = results(layer.module(), tensors, ("x", "weights"))
    finally:
        torch.set_num_threads(1)
    assert_same(part, {name: result[chosen] for name, result in whole.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tiny_outputs_are_judged_by_their_own_size(dtype):
    layer = Layer(dtype=dtype, scale=5e-3)
    got = results(layer.module(), layer.inputs())
    assert got["y"].abs().mean() < 2e-5
    layer.check(got)
    for name, result in got.items():
        with pytest.raises(AssertionError, match=name):
            layer.check({name: torch.zeros_like(result)})


def test_a_repeated_id_counts_twice():
    layer = Layer(tokens=3)
    tensors = layer.inputs() | {"ids": torch.tensor([[2, 2]] * 3)}
    y = call(layer.module(), tensors | {"weights": torch.tensor([[0.3, 0.7]] * 3)})
    layer.check({"y": y}, tensors | {"weights": torch.tensor([[1.0, 0.0]] * 3)})


@pytest.mark.parametrize("absent", ["gate_up_bias", "down_bias"])
def test_one_bias_alone(absent):
    layer = Layer(biased=True)
    tensors = layer.inputs()
    tensors[absent].zero_()
    got = results(lambda given: call(layer.module(), given | {absent: None}), tensors)
    assert got.pop(absent) is None
    layer.check(got, tensors)


def test_expanded_tensors():
    layer = Layer(biased=True)
    tensors = {name: t[:1].expand_as(t) for name, t in layer.inputs().items()}
    layer.check(results(layer.module(), tensors), tensors)


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 3), (2, 1, 3), (2, 0)], ids=str)
def test_leading_dimensions(leading):
    layer = Layer(tokens=math.prod(leading))
    flat = layer.inputs()
    shape = (*leading, layer.hidden)
    got = results(layer.module(), flat | {name: flat[name].view(shape) for name in ("x", "dy")})
    assert got["y"].shape == got["x"].shape == shape
    layer.check(got | {name: got[name].reshape(flat["x"].shape) for name in ("x", "y")})


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize(
    ("hidden", "intermediate", "activation"),
    [(12, 5, "swiglu"), (12, 6, "swiglu"), (6, 6, "swiglu"), (12, 6, "relu2")],
)
def test_the_layout_is_seen_from_the_shapes(layout, hidden, intermediate, activation):
    layer = Layer(hidden, intermediate, activation=activation, layout=layout)
    module = megaweave.MegaMoeExperts(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_experts=5,
        top_k=2,
        activation=activation,
    )
    layer.check(results(module, layer.inputs()))


def test_an_ambiguous_layout_must_be_named():
    layer = Layer(hidden=6, intermediate=6, activation="relu2")
    with pytest.raises(ValueError, match="layout"):
        call(layer.module(layout=None), layer.inputs())
    for named in (layer, replace(layer, layout="in_out")):
        named.check(results(named.module(), named.inputs()))


def test_one_module_serves_other_dtypes_layouts_and_changed_weights():
    module = Layer().module(layout=None)
    for changes in ({}, {"dtype": torch.bfloat16}, {"layout": "in_out"}, {"biased": True}):
        layer = Layer(**changes)
        tensors = layer.inputs()
        for _ in range(2):
            layer.check(results(module, tensors), tensors)
            tensors["gate_up"].data.neg_()
