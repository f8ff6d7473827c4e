"""The promises: accuracy against float64, and the same bits."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc.reference import (
    TOLERANCES,
    as_tuple,
    assert_same_bits,
    boundary,
    draw_gradients,
    draw_inputs,
    error,
    make,
    parameters_of,
    run,
)

DTYPES = list(TOLERANCES)
RESULTS = ("residual", "pre", "post", "mix", "block_input")
LEAVES = ("y", "x", "pre", "post", "mix", "phi", "alpha", "bias", "norm_weight")


def check_against_float64(module, inputs, used=(True,) * 5, size=1.0):
    """Only the `used` results get a gradient, of about that `size`."""
    results = as_tuple(module(*inputs))
    is_head = len(results) == 1
    leaves = [*inputs, *parameters_of(module)]
    exact_leaves = [e if e is None else e.detach().double().requires_grad_() for e in leaves]
    # R is checked against its exact value, and all else against what follows from its rounding.
    rounded = make(module.hidden_size, module.streams)(*inputs)[0] if is_head else results[0]
    exact = boundary(module, *exact_leaves, rounded=rounded.detach())[-len(results) :]
    for name, ours, theirs in zip(RESULTS[-len(results) :], results, exact, strict=True):
        assert error(ours, theirs) <= TOLERANCES[ours.dtype], name
    picked = [i for i in range(len(results)) if used[i] or is_head]
    gradients = [size * each for each in draw_gradients([results[i] for i in picked])]
    present = [i for i, leaf in enumerate(leaves) if leaf is not None]
    found = [
        torch.autograd.grad(
            [outputs[i] for i in picked],
            [among[i] for i in present],
            [each.to(outputs[i].dtype) for i, each in zip(picked, gradients, strict=True)],
            materialize_grads=True,
        )
        for outputs, among in ((results, leaves), (exact, exact_leaves))
    ]
    for i, ours, theirs in zip(present, *found, strict=True):
        assert ours.dtype == leaves[i].dtype
        assert error(ours, theirs) <= TOLERANCES[ours.dtype], f"gradient of {LEAVES[i]}"


@settings(max_examples=120)
@given(
    hidden=st.sampled_from([7, 16, 33, 64, 100, 257, 1030]),
    streams=st.integers(2, 8),
    tokens=st.integers(3, 21),
    dtype=st.sampled_from(DTYPES),
    parameter_dtype=st.sampled_from(DTYPES),
    shifted=st.booleans(),
    last=st.sampled_from([False, False, True]),
    norm=st.booleans(),
)
def test_any_shape_matches_float64(
    hidden, streams, tokens, dtype, parameter_dtype, shifted, last, norm
):
    module = make(hidden, streams, last, shifted=shifted, norm=norm, dtype=parameter_dtype)
    check_against_float64(module, draw_inputs(module, (tokens,), dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shifted", [True, False])
@pytest.mark.parametrize(("hidden", "batch"), [(4096, (2, 9)), (7171, ()), (20, (4500,))])
def test_wide_and_long_problems_match_float64(hidden, batch, shifted, dtype):
    module = make(hidden, shifted=shifted)
    check_against_float64(module, draw_inputs(module, batch, dtype))


@pytest.mark.parametrize(("hidden", "streams"), [(1, 3), (2, 8), (40, 1), (2100, 1)])
@pytest.mark.parametrize("shifted", [True, False])
def test_one_stream_and_one_column(hidden, streams, shifted):
    # The norm would undo these shapes' weights, and leave gradients that are only rounding.
    module = make(hidden, streams, shifted=shifted, norm=False)
    check_against_float64(module, draw_inputs(module, (9,)))


@pytest.mark.parametrize("options", [{"sinkhorn_rounds": 1}, {"eps": 0.1, "norm_eps": 0.5}])
def test_options_reach_the_formulas(options):
    module = make(**options)
    check_against_float64(module, draw_inputs(module))


@pytest.mark.parametrize("only", range(5))
@pytest.mark.parametrize("shifted", [True, False])
def test_unused_results_count_as_zero_gradients(only, shifted):
    module = make(shifted=shifted)
    inputs = draw_inputs(module, (11,))
    run(module, module, inputs)  # Leaves values in the workspace that must not come back.
    check_against_float64(module, inputs, [i == only for i in range(5)])


@pytest.mark.parametrize("shifted", [True, False])
def test_each_gradient_alone_has_the_same_bits(shifted):
    module = make(shifted=shifted)
    inputs = draw_inputs(module)
    leaves = [*inputs, *module.parameters()]
    expected = run(module, module, inputs)[5:]
    for leaf, gradient in zip(leaves, expected, strict=True):
        if leaf is inputs[2] and not shifted:
            continue
        for each in leaves:
            each.requires_grad_(each is leaf)
        results = module(*inputs)
        assert torch.equal(torch.autograd.grad(results, leaf, draw_gradients(results))[0], gradient)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shifted", [True, False])
def test_first_boundary_is_the_usual_one_on_copies_of_the_embedding(shifted, dtype):
    module = make(70, 3, shifted=shifted)
    embedding = torch.randn(2, 6, 70).to(dtype).requires_grad_()

    def spelt_out(embedding):
        x = embedding[..., None, :].expand(2, 6, 3, 70)
        pre, mix = torch.eye(3)[0].expand(2, 6, 3), torch.eye(3).expand(2, 6, 3, 3)
        return module(torch.zeros_like(embedding), x, pre, torch.zeros(2, 6, 3), mix)

    ours, theirs = run(module, module, [embedding]), run(spelt_out, module, [embedding])
    assert error(ours.pop(5), theirs.pop(5)) <= TOLERANCES[dtype]
    assert_same_bits(ours, theirs)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shifted", [True, False])
def test_no_tokens_give_zero_gradients(last, shifted):
    module = make(600, last=last, shifted=shifted, norm=True)
    run(module, module, draw_inputs(module))
    found = run(module, module, draw_inputs(module, (3, 0)))
    count = len(list(module.parameters()))
    assert all(each.shape[:2] == (3, 0) for each in found[:-count])
    assert_same_bits(found[-count:], map(torch.zeros_like, module.parameters()))


@pytest.mark.parametrize("scale", [0.0, 1e-20, 1e15])
@pytest.mark.parametrize("alpha", [1.0, 1e4])
def test_extreme_streams_and_logits_stay_finite(scale, alpha):
    module = make()
    torch.nn.init.constant_(module.alpha, alpha)
    inputs = draw_inputs(module)
    inputs[:2] = [(scale * each).detach().requires_grad_() for each in inputs[:2]]
    assert all(each.isfinite().all() for each in run(module, module, inputs))


def scaled_inputs(module, scales, dtype=torch.float32):
    """A token for each scale."""
    inputs = draw_inputs(module, (len(scales),))
    for i, shape in enumerate([(-1, 1), (-1, 1, 1)]):
        scaled = inputs[i].detach().clamp(-1, 1) * torch.tensor(scales).view(shape)
        inputs[i] = scaled.to(dtype).requires_grad_()
    return inputs


# The residual's own gradient would hide what comes through the norms.
NORMED = [(False, True, True, True, False), (False, False, False, False, True)]


@pytest.mark.parametrize("used", NORMED)
@pytest.mark.parametrize("shifted", [True, False])
@pytest.mark.parametrize(
    ("scale", "size", "norm_eps"),
    [
        (1e6, 1e-26, 1e-6),
        (1e15, 1e-12, 1e-6),
        (1e20, 1.0, 1e-6),
        (1e30, 1.0, 1e-6),
        (5e37, 1e6, 1e-6),
        (1e5, 1e33, 1e-6),
        (1e-19, 1e4, 2e-38),
        (1e-15, 1e-28, 2e-38),
    ],
)
def test_any_finite_streams_match_float64(scale, size, norm_eps, shifted, used):
    module = make(600, shifted=shifted, norm_eps=norm_eps)
    check_against_float64(module, scaled_inputs(module, [scale] * 3), used, size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_huge_tokens_among_ordinary_ones(dtype):
    module = make(600)
    inputs = scaled_inputs(module, [1.0, 1e20, 1.0, 1e30] * 5, dtype)
    check_against_float64(module, inputs, (False, *[True] * 4))
    gradients = draw_gradients(module(*inputs))
    whole = run(module, module, inputs, gradients)
    for rows in (slice(0, None, 2), slice(1, 2)):
        some = [each[rows].detach().requires_grad_() for each in inputs]
        part = run(module, module, some, [each[rows] for each in gradients])
        assert_same_bits(part[:10], [each[rows] for each in whole[:10]])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_stays_with_its_token(dtype):
    module = make(100)
    inputs = draw_inputs(module, (9,), dtype)
    clean = run(module, module, inputs)[:10]
    with torch.no_grad():
        inputs[0][4, 17] = torch.nan
    others = torch.arange(9) != 4
    for before, after in zip(clean, run(module, module, inputs), strict=False):
        assert after[4].isnan().any()
        assert torch.equal(before[others], after[others])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shifted", [True, False])
def test_bits_do_not_depend_on_workers_or_batch(shifted, dtype):
    module = make(600, shifted=shifted)
    inputs = draw_inputs(module, (700,), dtype)
    gradients = draw_gradients(module(*inputs))
    whole = run(module, module, inputs, gradients)
    for workers in (3, 2):
        torch.set_num_threads(workers)
        assert_same_bits(run(module, module, inputs, gradients), whole)
    for rows in (slice(0, 1), slice(699, 700), slice(5, 8), slice(13, 90)):
        some = [each[rows].detach().requires_grad_() for each in inputs]
        part = run(module, module, some, [each[rows] for each in gradients])
        assert_same_bits(part[:10], [each[rows] for each in whole[:10]])


def test_checked_launches_on_the_generic_kernels_match_float64():
    program = (
        "from mhc.test_values import *\n"
        "for last in (False, True):\n"
        "    for shifted in (False, True):\n"
        "        module = make(1100, last=last, shifted=shifted, norm=True)\n"
        "        check_against_float64(module, draw_inputs(module, (19,), torch.float16))\n"
        "        check_against_float64(module, scaled_inputs(module, [1.0, 1e25] * 5))\n"
    )
    environment = {**os.environ, "MEGAWEAVE_CHECK": "1", "MEGAWEAVE_ISA": "generic"}
    environment["OMP_NUM_THREADS"] = "1"
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
