"""The boundary's formulas in float64, and random problems for them."""

import torch

from megaweave import MegaMhc, MegaMhcHead

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def boundary(module, y, x, pre, post, mix, phi, alpha, bias, gamma, rounded=None):
    """Returns the five results. After the first, R has the values of `rounded`, if given."""
    n, eps = module.streams, module.eps

    def normalise(v):
        return v / (v.square().mean(-1, keepdim=True) + module.norm_eps).sqrt()

    exact = torch.einsum("...ji,...jh->...ih", mix, x) + post[..., None] * y[..., None, :]
    r = exact if rounded is None else exact + (rounded.double() - exact).detach()
    new_pre = new_post = a = None
    if phi is not None:
        z = normalise(r.flatten(-2)) @ phi.T
        new_pre = torch.sigmoid(alpha[0] * z[..., :n] + bias[:n]) + eps
    if isinstance(module, MegaMhc):
        new_post = 2 * torch.sigmoid(alpha[1] * z[..., n : 2 * n] + bias[n : 2 * n])
        a = (alpha[2] * z[..., 2 * n :] + bias[2 * n :]).unflatten(-1, (n, n)).softmax(-1) + eps
        a = a / (a.sum(-2, keepdim=True) + eps)
        for _ in range(module.sinkhorn_rounds - 1):
            a = a / (a.sum(-1, keepdim=True) + eps)
            a = a / (a.sum(-2, keepdim=True) + eps)
    w = ((pre if module.shifted else new_pre)[..., None] * r).sum(-2)
    return exact, new_pre, new_post, a, w if gamma is None else gamma * normalise(w)


def parameters_of(module):
    return [module.phi, module.alpha, module.bias, module.norm_weight]


def make(hidden=24, streams=4, last=False, seed=0, **options):
    """A module whose logits are of the order of 1, so that every term counts."""
    torch.manual_seed(seed)
    module = (MegaMhcHead if last else MegaMhc)(hidden, streams, **options)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name == "phi":
                parameter.normal_(std=(hidden * streams) ** -0.5)
            else:
                parameter.normal_(mean=name != "bias", std=0.3)
    return module


def draw_inputs(module, batch=(5,), dtype=torch.float32):
    n, h = module.streams, module.hidden_size
    wide = [torch.randn(*batch, h).to(dtype), torch.randn(*batch, n, h).to(dtype)]
    mixes = [torch.rand(*batch, n) + 0.1, 2 * torch.rand(*batch, n), torch.rand(*batch, n, n)]
    return [each.requires_grad_() for each in wide + mixes]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def draw_gradients(results, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(each.shape, generator=generator).to(each.dtype) for each in results]


def run(function, module, inputs, given=None):
    """Returns the results, and then the gradients of the inputs and the parameters."""
    results = as_tuple(function(*inputs))
    leaves = [*inputs, *module.parameters()]
    given = given or draw_gradients(results)
    return [*results, *torch.autograd.grad(results, leaves, given, materialize_grads=True)]


def assert_same_bits(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype
        assert torch.equal(a, b)


def error(ours, exact):
    ours, exact = ours.detach().double(), exact.detach().double()
    assert ours.shape == exact.shape
    return float((ours - exact).norm() / exact.norm().clamp_min(1e-300))
