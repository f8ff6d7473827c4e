"""What one layer of granite-3.1-1b costs in fp32, as the kernel counts a process's memory."""

import ctypes
import gc
import re
import resource
from pathlib import Path

import pytest
import torch

import megaweave.experts
from support import ranks
from support.layers import call

H, I, E, K = 1024, 512, 32, 8
MIB = 2**20
M_MMAP_THRESHOLD = -3
WEIGHT_BYTES = E * 3 * I * H * 4


def status(field):
    text = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", text)[1]) * 1024


def peak(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def step(module, weights, tokens, **options):
    torch.manual_seed(0)
    routing, ids = torch.rand(tokens, E).topk(K)
    x = torch.randn(tokens, H, requires_grad=True)
    tensors = {"x": x, "ids": ids, "weights": routing.requires_grad_(), **weights}
    call(module, tensors, **options).backward(torch.randn(tokens, H))


def granite(trained):
    """A module and its weights, with the libraries' code paged in and an empty workspace."""
    torch.set_num_threads(2)
    module = megaweave.MegaMoeExperts(H, I, E, K)
    weights = {"gate_up": torch.full((E, 2 * I, H), 0.01), "down": torch.full((E, H, I), 0.01)}
    step(module, weights, 1)
    megaweave.experts.reset()
    return module, {name: weight.requires_grad_(trained) for name, weight in weights.items()}


def peak_with_buffers(rank, size, tokens):
    module, weights = granite(trained=True)
    buffers = tuple(torch.ones_like(weight) for weight in weights.values())
    return peak(lambda: step(module, weights, tokens, grad_buffers=buffers))


def peak_when_frozen(rank, size):
    module, weights = granite(trained=False)
    return peak(lambda: step(module, weights, 512))


def plain_steps(rank, size):
    # Otherwise malloc keeps holes where the first step's x, y and their gradients were.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MIB)
    module, weights = granite(trained=True)

    def steps(count, tokens):
        for _ in range(count):
            for weight in weights.values():
                weight.grad = None
            step(module, weights, tokens)

    used = peak(lambda: steps(2, 512))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    steps(4, 1)
    return used, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def in_a_fresh_process(function, *arguments):
    with ranks.Ranks(1) as fresh:
        return fresh.run(function, *arguments)[0]


@pytest.mark.parametrize("factor", [1, 10])
def test_peak_memory_is_bounded_and_follows_the_tokens(factor):
    assert 0 < in_a_fresh_process(peak_with_buffers, 512 * factor) <= 64 * MIB * factor


def test_frozen_experts_get_no_gradient_memory():
    assert in_a_fresh_process(peak_when_frozen) <= 64 * MIB


def test_plain_backward_reuses_its_gradients_pages():
    used, faults = in_a_fresh_process(plain_steps)
    assert used <= WEIGHT_BYTES + 64 * MIB
    # Fresh gradients would fault more often than this, even on huge pages.
    assert faults < 4 * WEIGHT_BYTES // (2 * MIB)


def pooled_bytes_that_stay(rank, size):
    def train(layer):
        layer(torch.randn(8, 256)).sum().backward()
        layer.zero_grad()

    def infer(passes):
        with torch.no_grad():
            for _ in range(passes):
                small(torch.ones(1, 8))
        return status("VmRSS") - before

    small, large = megaweave.MegaMoe(8, 8, 2, 1), megaweave.MegaMoe(256, 512, 32, 2)
    train(megaweave.MegaMoe(256, 8, 32, 2))
    gc.collect()
    before = status("VmRSS")
    for inner in range(128, 256, 16):
        train(megaweave.MegaMoe(256, inner, 32, 2))
        gc.collect()
    deleted = status("VmRSS") - before
    train(large)
    soon, later = infer(10), infer(1300)
    train(large)
    return deleted, soon, later, infer(1300)


def test_pooled_gradients_go_with_their_module_or_when_long_unused():
    deleted, soon, later, in_a_loop = in_a_fresh_process(pooled_bytes_that_stay)
    assert deleted < 40 * MIB
    assert soon - later > 40 * MIB
    assert in_a_loop - later > 40 * MIB
