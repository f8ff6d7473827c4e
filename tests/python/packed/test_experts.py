"""MegaMoeExperts on packed weights, and on a weight each for gate and up."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import silu

from megaweave import MegaMoeExperts, PackedTensor
from support import ranks

from .blocks import FORMATS, error, random_packed

H, I, E, K = 768, 256, 5, 2


def routed(tokens, hidden=H):
    weights, ids = torch.randn(tokens, E).softmax(-1).topk(K)
    return torch.randn(tokens, hidden) / 8, ids, weights


def reference(x, ids, weights, matrices, biases=None):
    biases = biases or [torch.zeros(E, 1)] * len(matrices)
    *firsts, (down, last) = [
        (m.double()[ids], b.double()[ids]) for m, b in zip(matrices, biases, strict=True)
    ]
    pre = torch.cat([torch.einsum("th,tknh->tkn", x.double(), m) + b for m, b in firsts], -1)
    gate, up = pre.chunk(2, -1)
    results = torch.einsum("tki,tkhi->tkh", silu(gate) * up, down) + last
    return (weights.double()[..., None] * results).sum(1)


def gradients(function, x, ids, weights, *others):
    leaves = [each.detach().requires_grad_() for each in (x, weights)]
    y = function(leaves[0], ids, leaves[1], *others)
    dy = torch.linspace(-1, 2, y.shape[1]).expand_as(y)
    return y.detach(), *torch.autograd.grad(y, leaves, dy.to(y.dtype))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-5), (None, 3e-2)])
def test_accuracy_and_the_same_bits(name, precision, bound):
    packed, values = zip(
        random_packed(name, E, 2 * I, H), random_packed(name, E, H, I), strict=True
    )
    experts, tokens = MegaMoeExperts(H, I, E, K, precision=precision), routed(21)
    found = gradients(experts, *tokens, packed)
    for got, wanted in zip(found, gradients(reference, *tokens, values), strict=True):
        assert error(got, wanted) < (1e-5 if name == "fp8" else bound)
    experts.recompute = True
    for part in (slice(3, 4), slice(5, 13)):
        alone = gradients(experts, *(each[part] for each in tokens), packed)
        assert all(torch.equal(a, b[part]) for a, b in zip(alone, found, strict=True))


@pytest.mark.parametrize("hidden", [704, 2880])
def test_each_projection_has_its_own_format(hidden):
    (gate, gates), (down, downs) = (
        random_packed("q5_0", E, I, hidden),
        random_packed("q6_k", E, hidden, I),
    )
    up = (torch.randn(E, I, hidden) / 4).requires_grad_()
    biases = [torch.randn(E, n, requires_grad=True) for n in (I, I, hidden)]
    tokens = routed(3, hidden)
    y = MegaMoeExperts(hidden, I, E, K, precision="fp32")(*tokens, (gate, up, down), biases)
    exact = reference(*tokens, (gates, up, downs), biases)
    found, wanted = (torch.autograd.grad(each.square().sum(), [up, *biases]) for each in (y, exact))
    assert max(map(error, (y.detach(), *found), (exact.detach(), *wanted))) < 1e-5


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_three_float_weights_give_what_two_do(layout):
    gate_up, down, tokens = torch.randn(E, 2 * 24, 40), torch.randn(E, 40, 24), routed(9, 40)
    axis = 1 if layout == "out_in" else 2
    two = [
        (each if axis == 1 else each.mT.contiguous()).requires_grad_() for each in (gate_up, down)
    ]
    experts = MegaMoeExperts(40, 24, E, K)
    joined, apart = experts(*tokens, two), experts(*tokens, (*two[0].chunk(2, axis), two[1]))
    assert torch.equal(joined, apart)
    assert all(map(torch.equal, *(torch.autograd.grad(y.sum(), two) for y in (joined, apart))))


@pytest.mark.parametrize("name", ["q4_k", "q8_0", "fp8"])
def test_awkward_tokens(name):
    packed, values = zip(
        random_packed(name, E, 2 * I, H), random_packed(name, E, H, I), strict=True
    )
    x, ids, weights = routed(20)
    x[0], x[1, 5], x[2, 700], x[3] = 0, 1250, torch.nan, x[3] * 1e-38
    y = MegaMoeExperts(H, I, E, K)(x, ids, weights, packed)
    assert not y[0].any()
    assert error(y[1], reference(x, ids, weights, values)[1]) < 3e-2
    assert y[2].isnan().all()
    assert y[3:].isfinite().all()


def test_tiny_scales_give_an_output_near_zero():
    weights = [
        PackedTensor(
            "fp8", torch.full(shape, 0x7E, dtype=torch.uint8), torch.full((E, 1, 1), 1e-23)
        )
        for shape in ((E, 2 * I, H), (E, H, I))
    ]
    assert MegaMoeExperts(H, I, E, K)(*routed(3), weights).abs().max() < 1e-30


def test_rounding_to_bfloat16_is_asked_for():
    weights = torch.randn(E, 2 * I, H).bfloat16(), torch.randn(E, H, I).bfloat16()
    tokens = routed(30)
    exact = reference(*tokens, weights)
    for precision, bound in ((None, 1e-5), ("int8", 1e-5), ("bf16", 1e-2)):
        experts = MegaMoeExperts(H, I, E, K, precision=precision)
        assert error(y := experts(*tokens, weights), exact) < bound
        assert torch.equal(experts(*(each[:1] for each in tokens), weights), y[:1])


def test_a_compiled_caller_gets_the_same():
    packed = random_packed("q4_0", E, 2 * I, H)[0], random_packed("fp8", E, H, I)[0]
    experts, tokens = MegaMoeExperts(H, I, E, K), routed(3)
    compiled = torch.compile(lambda *given: 2 * experts(*given, packed), backend="eager")
    assert torch.equal(compiled(*tokens), 2 * experts(*tokens, packed))


def test_mistakes_name_the_tensor():
    gate_up, down = random_packed("q4_0", E, 2 * I, H)[0], random_packed("q4_0", E, H, I)[0]
    experts, tokens = MegaMoeExperts(H, I, E, K), routed(3)
    with pytest.raises(ValueError, match=r"gate_up and down have shapes \[4, 512, 768\]"):
        experts(*tokens, (gate_up[1:], down))
    with pytest.raises(ValueError, match="up has shape"):
        experts(*tokens, (torch.ones(E, I, H), gate_up, down))
    with pytest.raises(ValueError, match="frozen"):
        experts(*tokens, (gate_up, down.detach().requires_grad_()))
    with pytest.raises(ValueError, match="precision is 'int4'"):
        MegaMoeExperts(H, I, E, K, precision="int4")


def on_ranks(rank, size):
    torch.manual_seed(0)
    shapes = (("q4_k", I, H), ("int4", I, H), ("q6_k", H, I))
    packed = [random_packed(name, 2, *shape)[0] for name, *shape in shapes]
    torch.manual_seed(rank)
    tokens = torch.randn(17 * rank, H), torch.randint(2, (17 * rank, K)), torch.rand(17 * rank, K)
    experts = MegaMoeExperts(H, I, 2, K, dist.group.WORLD)
    own = [each[experts.local_experts.start : experts.local_experts.stop] for each in packed]
    alone = gradients(MegaMoeExperts(H, I, 2, K), *tokens, packed)
    assert all(map(torch.equal, gradients(experts, *tokens, own), alone))


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_have_the_bits_of_one(size):
    ranks.run(size, on_ranks)
