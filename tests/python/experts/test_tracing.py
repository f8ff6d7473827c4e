"""Compilers and tracers see the call, and its buffers."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import megaweave
from support.layers import DIFFERENTIABLE, Layer, assert_same, call, leaves, results

LAYER = Layer(biased=True)
OTHER = Layer(biased=True, seed=1).inputs()


def step(module, tensors, **options):
    tensors = leaves(tensors)
    y = call(module, tensors, **options)
    wanted = [tensors[name] for name in DIFFERENTIABLE]
    found = torch.autograd.grad(y, wanted, tensors["dy"], allow_unused=True)
    return {"y": y.detach(), **dict(zip(DIFFERENTIABLE, found, strict=True))}


@pytest.mark.parametrize(
    "options", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}], ids=str
)
def test_make_fx_records_both_passes(options):
    module = LAYER.module()
    graph = make_fx(lambda tensors: step(module, tensors), **options)(LAYER.inputs())
    assert_same(graph(OTHER), results(module, OTHER))


def test_make_fx_records_buffers():
    module, buffer = LAYER.module(), torch.zeros_like(OTHER["down"])
    graph = make_fx(lambda tensors, into: step(module, tensors, grad_buffers=(None, into)))(
        LAYER.inputs(), buffer.clone()
    )
    assert_same(graph(OTHER, buffer) | {"down": buffer}, results(module, OTHER))


def test_a_backward_pass_alone_is_not_traced():
    tensors = leaves(LAYER.inputs())
    y = call(LAYER.module(), tensors)
    with pytest.raises(megaweave.Error, match="trace its call too"):
        make_fx(lambda dy: torch.autograd.grad(y, tensors["x"], dy))(tensors["dy"])


def test_functionalize():
    run = partial(call, LAYER.module())
    assert torch.equal(torch.func.functionalize(run)(OTHER), run(OTHER))


@pytest.mark.parametrize(
    ("backend", "learning"),
    [("aot_eager", ()), ("aot_eager", ("x", "down")), ("inductor", ("x",))],
    ids=str,
)
def test_buffers_stay_in_a_compiled_graph(backend, learning):
    def two_micro_batches(run):
        flat = torch.full((2, OTHER["gate_up"].numel()), torch.nan)
        buffers = flat[1].view_as(OTHER["gate_up"]), None, None, flat[0, :120].view(5, 24)
        if backend == "inductor":
            # It would compile C++ to copy a buffer that shares its storage.
            buffers = *buffers[:3], buffers[3].clone()
        batches = [leaves(each, learning) for each in (LAYER.inputs(), OTHER)]
        ys = [run(each, grad_buffers=buffers, accumulate=True) for each in batches]
        buffers[0].fill_(1), buffers[3].fill_(2)
        for y in ys:
            y.backward(OTHER["dy"])
        found = {name: batches[0][name].grad for name in learning}
        return found | {"y": ys[0].detach(), "gate_up": buffers[0], "down_bias": buffers[3]}

    torch.compiler.reset()
    run = partial(call, LAYER.module())
    compiled = torch.compile(run, fullgraph=True, backend=backend)
    assert_same(two_micro_batches(compiled), two_micro_batches(run))


def test_a_full_graph_refuses_buffers_that_it_would_overwrite():
    torch.compiler.reset()
    buffers = (None, torch.zeros_like(OTHER["down"]))
    run = torch.compile(partial(call, LAYER.module()), fullgraph=True, backend="aot_eager")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="grad_buffers with accumulate=False"):
        run(leaves(OTHER), grad_buffers=buffers, accumulate=False)


def test_a_buffer_that_compiled_code_makes_gets_its_gradient():
    module = LAYER.module()

    @torch.compile(backend="aot_eager")
    def run(tensors):
        buffer = torch.zeros_like(tensors["down"])
        return call(module, tensors, grad_buffers=(None, buffer), accumulate=True), buffer

    y, buffer = run(OTHER)
    y.backward(OTHER["dy"])
    assert torch.equal(buffer, results(module, OTHER)["down"])


@pytest.mark.parametrize("accumulate", [True, False])
def test_the_backward_pass_of_another_compiled_output_leaves_the_buffers(accumulate):
    module, tensors, buffer = LAYER.module(), leaves(OTHER), torch.zeros_like(OTHER["down"])

    @torch.compile(backend="aot_eager")
    def run():
        y = call(module, tensors, grad_buffers=(None, buffer), accumulate=accumulate)
        return y, 2 * tensors["x"]

    y, other = run()
    y.backward(OTHER["dy"], retain_graph=True)
    other.sum().backward()
    assert torch.equal(buffer, results(module, OTHER)["down"])
