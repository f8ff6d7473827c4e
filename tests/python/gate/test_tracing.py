"""Tracers and saved-tensor hooks around the gate and the block."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from .reference import make_block, make_gate, normal


def weights_of(gate):
    return lambda x: gate(x)[1]


@pytest.mark.oldest
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="machine: this PyTorch lacks it")
@pytest.mark.filterwarnings(
    "ignore:.*torch.jit.trace", "ignore:Converting a tensor", "ignore:torch.tensor results"
)
@pytest.mark.parametrize("make", [make_gate, make_block])
def test_jit_trace_records_the_launch(make):
    module, x = make().requires_grad_(False), normal(1, 7, 24)
    run = weights_of(module) if make is make_gate else module
    assert torch.equal(torch.jit.trace(run, normal(0, 7, 24))(x), run(x))


def gradient(run, pack, unpack):
    x = normal(0, 300, 24).requires_grad_()
    with saved_tensors_hooks(pack, unpack):
        y = run(x)
    return torch.autograd.grad(y.square().sum(), x)[0]


def narrow(tensor):
    return tensor.detach().bfloat16() if tensor.dtype == torch.float32 else tensor.detach()


def widen(tensor):
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


@pytest.mark.parametrize("make", [make_gate, make_block])
def test_a_hook_that_narrows_only_rounds(make):
    run = weights_of(make()) if make is make_gate else make()
    assert torch.equal(gradient(run, narrow, lambda t: t), gradient(run, narrow, widen))


def test_a_hook_that_shortens_is_refused():
    with pytest.raises(ValueError, match=r"an output has shape \(5, 12\), but had \(300, 12\)"):
        gradient(
            weights_of(make_gate()), torch.detach, lambda t: t[:5] if t.shape == (300, 12) else t
        )
