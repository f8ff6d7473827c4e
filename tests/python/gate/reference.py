"""Seeded gates and blocks, and what they compute in float64."""

import torch
from torch.nn import functional

from megaweave import MegaGate, MegaMoe
from support.layers import TOLERANCE, Layer

# A block with every parameter.
FULL = {
    "shared_intermediate_size": 13,
    "shared_gate": True,
    "expert_bias": True,
    "gate": {"logit_bias": True},
}


def normal(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@torch.no_grad()
def make_gate(hidden=24, experts=12, top_k=3, **options):
    gate = MegaGate(hidden, experts, top_k, **options)
    gate.weight.copy_(normal(1, experts, hidden) * 1.5 / hidden**0.5)
    gate.bias.copy_(0.05 * normal(2, experts))
    gate.bias_vl.copy_(0.3 * normal(3, experts))
    if gate.logit_bias is not None:
        gate.logit_bias.copy_(normal(4, experts))
    return gate


@torch.no_grad()
def make_block(hidden=24, inner=10, experts=6, top_k=2, group=None, gate=None, **options):
    """The same block on any number of ranks."""
    gate = make_gate(hidden, experts, top_k, dtype=options.get("dtype"), **(gate or {}))
    torch.manual_seed(5)
    block = MegaMoe(hidden, inner, experts, top_k, group, gate=gate, **options)
    for bias in (block.gate_up_bias, block.down_bias):
        if bias is not None:
            bias.copy_(normal(6, experts, bias.shape[1]))
    return block


def scores_of(gate, logits):
    if gate.scoring_func == "softmax":
        return logits.softmax(-1)
    return (
        logits.sigmoid() if gate.scoring_func == "sigmoid" else functional.softplus(logits).sqrt()
    )


def choose(gate, logits, mask=None):
    keys = scores_of(gate, logits.double())
    keys = keys + (
        gate.bias if mask is None else torch.where(mask[:, None], gate.bias_vl, gate.bias)
    )
    groups = keys.unflatten(1, (gate.num_groups, -1))
    ranking = groups.sort(descending=True)[0][..., : 1 + (gate.group_score == "top2")].sum(-1)
    losers = ranking.argsort(descending=True, stable=True)[:, gate.top_groups :]
    keys = groups.scatter(1, losers[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
    return keys.flatten(1).argsort(descending=True, stable=True)[:, : gate.top_k]


def route(gate, tensors, mask=None, prefix=""):
    """Logits, weights and ids, from a dict of x and the parameters."""
    logits = functional.linear(
        tensors["x"], tensors[prefix + "weight"], tensors.get(prefix + "logit_bias")
    )
    ids = choose(gate, logits.detach(), mask)
    weights = scores_of(gate, logits).gather(1, ids)
    if gate.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return logits, weights * gate.routed_scaling_factor, ids


def run_block(block, tensors, mask=None):
    """y and the logits."""
    options = block._layer.options
    form = {"activation": block.activation, "limit": options.swiglu_limit}
    logits, weights, ids = route(block.gate, tensors, mask, "gate.")
    y = Layer(
        experts=block.num_experts,
        layout=block.layout,
        interleaved=options.interleaved,
        biased="down_bias" in tensors,
        **form,
    ).forward(tensors | {"ids": ids, "weights": weights})
    if block.shared_intermediate_size:
        x = tensors["x"]
        first = [tensors[n] for n in ("shared_gate_proj", "shared_up_proj") if n in tensors]
        shared = Layer(**form)._activate(x @ torch.cat(first).T) @ tensors["shared_down_proj"].T
        y = y + shared * ((x @ tensors["shared_gate"].T).sigmoid() if options.shared_gate else 1)
    return y, logits


def differentiate(outputs, tensors, seeds=None):
    """The outputs by number, and by name the gradients of a seeded function of them."""
    floats = [each for each in outputs if each.is_floating_point()]
    seeds = seeds or [normal(7 + i, *each.shape).bfloat16() for i, each in enumerate(floats)]
    loss = sum((each * s).sum() for each, s in zip(floats, seeds, strict=True) if s is not None)
    wanted = {name: each for name, each in tensors.items() if each.requires_grad}
    gradients = torch.autograd.grad(loss, list(wanted.values()), materialize_grads=True)
    return dict(enumerate(each.detach() for each in outputs)) | dict(
        zip(wanted, gradients, strict=True)
    )


def results(module, x, mask=None, seeds=None, call=None, x_learns=True):
    tensors = {"x": x.detach().requires_grad_(x_learns), **dict(module.named_parameters())}
    options = {"output_router_logits": True} if isinstance(module, MegaMoe) else {}
    return differentiate((call or module)(tensors["x"], mask, **options), tensors, seeds)


def expected(module, x, mask=None, seeds=None):
    tensors = {"x": x, **dict(module.named_parameters())}
    tensors = {name: each.detach().double().requires_grad_() for name, each in tensors.items()}
    run = run_block if isinstance(module, MegaMoe) else route
    return differentiate(run(module, tensors, mask), tensors, seeds)


def assert_accurate(got, wanted):
    for name, result in got.items():
        assert result.shape == wanted[name].shape, name
        error, size = (result.double() - wanted[name]).norm(), wanted[name].double().norm()
        assert error <= TOLERANCE.get(result.dtype, 0) * size, f"{name} errs by {error / size:.3g}"


def check(module, x, mask=None, seeds=None):
    got = results(module, x, mask, seeds)
    assert_accurate(got, expected(module, x, mask, seeds))
    return got
