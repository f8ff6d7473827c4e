"""A block runs its gate's code, and a gate keeps its biases and its choices."""

import copy
import pickle
from contextlib import contextmanager
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import megaweave
from megaweave import MegaGate, MegaMoe
from support import ranks
from support.layers import assert_same

from .reference import FULL, assert_accurate, expected, make_block, make_gate, normal, results

X = normal(0, 11, 24)


def doubled(outputs):
    logits, weights, ids = outputs
    return logits, 2 * weights, ids


class Doubling(MegaGate):
    def forward(self, x):
        return doubled(super().forward(x))


@contextmanager
def doubling(gate, how):
    def hook(module, _, outputs):
        return doubled(outputs) if module is gate else None

    if how == "global":
        with register_module_forward_hook(hook):
            yield
        return
    if how == "hook":
        gate.register_forward_hook(hook)
    elif how == "instance":
        gate.forward = lambda x: doubled(MegaGate.forward(gate, x))
    else:
        gate.__class__ = Doubling
    yield


@pytest.mark.filterwarnings("ignore:Using `torch.compile\\(module\\)` when there are global hooks")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("how", ["hook", "global", "instance", "subclass"])
def test_a_block_runs_code_that_its_gate_gains(how, compiled):
    block = call = make_block(**FULL)
    twin = make_block(**FULL | {"gate": {"logit_bias": True, "routed_scaling_factor": 2}})
    if compiled:
        torch.compiler.reset()
        call = torch.compile(block, fullgraph=True, backend="aot_eager")
    results(block, X, call=call)
    with doubling(block.gate, how):
        got = results(block, X, call=call)
    assert torch.equal(got[0], twin(X))
    assert_accurate(got, expected(twin, X))


def test_a_pruned_gate_and_a_backward_hook():
    block, twin, seen = make_block(), make_block(), []
    prune.l1_unstructured(block.gate, "weight", 0.5)
    block.gate.weight_orig.data.neg_()
    twin.gate.weight.data.mul_(-block.gate.weight_mask)
    got, wanted = results(block, X, x_learns=False), results(twin, X)
    assert torch.equal(got[0], wanted[0])
    assert torch.equal(got["gate.weight_orig"], wanted["gate.weight"] * block.gate.weight_mask)
    twin.gate.register_full_backward_hook(lambda _, __, given: seen.append(given[1].shape))
    results(twin, X)
    assert seen == [(11, 2)]


def test_what_a_hook_returns_is_checked():
    block = make_block()
    for hook, message in (
        (lambda _, __, out: (out[0], out[1][:, :1], out[2]), r"topk_weights has shape \[11, 1\]"),
        (lambda _, __, out: (*out[:2], out[2] + 6), "token 0"),
    ):
        with block.gate.register_forward_hook(hook), pytest.raises(ValueError, match=message):
            block(X)
    with block.gate.register_forward_hook(lambda _, __, out: (*out[:2], out[2] * 0 - 1)):
        assert not block(X).any()


def hook_on_one_rank(rank, size):
    block = make_block(group=dist.group.WORLD, **FULL)
    for x, x_learns in ((normal(rank, 7, 24), True), (normal(2, 5 * rank, 24), False)):
        wanted = results(block, x, x_learns=x_learns)
        hook = block.gate.register_forward_hook(lambda *_: None)
        if rank:
            hook.remove()
        got = results(block, x, x_learns=x_learns)
        hook.remove()
        torch.testing.assert_close(got.pop("x", 0), wanted.pop("x", 0))
        assert_same(got, wanted)


def test_one_rank_alone_may_have_a_hook():
    ranks.run(2, hook_on_one_rank)


@pytest.mark.parametrize(
    ("scoring", "logits", "bias", "ids"),
    [
        ("sigmoid", [18, 19, 0, 25, 30], 0, [4, 3, 1]),
        ("sigmoid", [-200, -190, -300, -95, -180], 0, [3, 4, 1]),
        ("softmax", [-200, 0, -150, -120, -300], 0, [1, 3, 2]),
        ("sqrtsoftplus", [-60, -50, -70, 1, -40], 1, [3, 4, 1]),
    ],
)
def test_scores_that_round_alike_are_ranked_by_logit(scoring, logits, bias, ids):
    gate = MegaGate(5, 5, 3, scoring)
    gate.weight.data, gate.bias = torch.eye(5), torch.full((5,), bias)
    assert gate(torch.tensor([logits]).float())[2].tolist() == [ids]


@pytest.mark.parametrize("eps", [0, 1e-20, 0.5])
def test_the_epsilon_of_the_sum(eps):
    gate = MegaGate(2, 2, 2, "sigmoid", normalize_eps=eps)
    gate.weight.data = torch.eye(2)
    x = torch.tensor([[1.0, 0], [-50, -51]], requires_grad=True)
    scores = x.double().sigmoid()
    both = gate(x)[1].double(), scores / (scores.sum(1, keepdim=True) + eps)
    torch.testing.assert_close(*both, rtol=1e-5, atol=0)
    gradients = (torch.autograd.grad(each[:, 0].sum(), x) for each in both)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-30)
    with pytest.raises(ValueError, match="normalize_eps is -1"):
        MegaGate(2, 2, 2, normalize_eps=-1)


@pytest.mark.parametrize("vision_enabled", [False, True])
def test_biases_are_float32_and_off_the_meta_device_however_they_come(vision_enabled):
    source = make_gate(vision_enabled=vision_enabled)
    narrow = {key: value.bfloat16() for key, value in source.state_dict().items()}
    assigned, emptied = (copy.deepcopy(source).to("meta") for _ in range(2))
    assigned.load_state_dict(narrow, assign=True)
    assert not emptied.bfloat16().to_empty(device="cpu").bias_vl.any()
    emptied.load_state_dict(narrow)
    source._buffers["bias"] = narrow["bias"]
    for gate in (assigned, emptied, pickle.loads(pickle.dumps(source))):
        assert [(each.dtype, each.is_cpu) for each in gate.buffers()] == [(torch.float32, True)] * 2
        assert torch.equal(gate.bias, narrow["bias"].float())
        gate.to("cpu")


def gradients(module, wrap, tokens):
    """Of several passes, each followed by an update of the bias."""
    module = copy.deepcopy(module)
    gate = getattr(module, "gate", module)

    def run(x):
        outputs = module(x.sin())
        return (outputs if isinstance(module, MegaMoe) else outputs[1] * outputs[2]).square()

    call, inputs, losses = wrap(run), [x.clone().requires_grad_() for x in tokens], []
    for step, x in enumerate(inputs):
        losses.append(call(x).sum())
        gate.bias.data.add_(normal(step, len(gate.bias)))
    for loss in (losses[1], losses[0] + losses[2]):
        loss.backward()
    return [each.grad for each in (*inputs, *module.parameters())]


def checkpointed(*reentrant):
    def wrap(run):
        for each in reentrant:
            run = partial(checkpoint, run, use_reentrant=each)
        return run

    return wrap


@pytest.mark.parametrize("make", [make_gate, make_block])
@pytest.mark.parametrize("kinds", [(False,), (True,), *product((False, True), repeat=2)])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_recomputed_pass_has_the_bias_that_it_had(make, kinds):
    for tokens in ([X, X, X], [X, X.flip(0), X[:5]]):
        wanted = gradients(make(), checkpointed(), tokens)
        torch.testing.assert_close(gradients(make(), checkpointed(*kinds), tokens), wanted)


@pytest.mark.parametrize(("inside", "around"), [((), (False,)), ((), (True,)), ((False,), ())])
def test_so_has_a_compiled_one(inside, around):
    def wrap(run):
        torch.compiler.reset()
        run = checkpointed(*inside)(run)
        compiled = torch.compile(lambda x: run(x.clone()), fullgraph=True, backend="aot_eager")
        return checkpointed(*around)(compiled)

    wanted = gradients(make_block(), checkpointed(), [X, X, X])
    torch.testing.assert_close(gradients(make_block(), wrap, [X, X, X]), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_that_cannot_be_found_again_is_an_error(reentrant):
    gate, x = make_gate(), X.clone().requires_grad_()
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    for changes in (False, True, False):
        weights = checkpoint(lambda x: gate(x + torch.rand(24))[1].square(), x, **options)
        if not changes:
            weights.sum().backward()
            continue
        gate.bias.neg_()
        with pytest.raises(megaweave.Error, match="selection bias has changed"):
            weights.sum().backward()
