"""The modules among PyTorch's other features, and their refusals."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import megaweave
from megaweave import MegaMhc, MegaMhcHead, _storage
from megaweave.experts import reset
from mhc.reference import assert_same_bits, draw_inputs, make, run


class Model(torch.nn.Module):
    def __init__(self, shifted=True):
        super().__init__()
        self.boundaries = torch.nn.ModuleList(make(seed=i, shifted=shifted) for i in range(2))
        self.head = make(last=True, shifted=shifted)

    def forward(self, x):
        state = ()
        for boundary in self.boundaries:
            *state, x = boundary(x, *state)
            x = 2 * x
        return self.head(x, *state)


def embedding(tokens=5):
    return [torch.randn(tokens, 24, requires_grad=True)]


def test_parameters_have_their_names_and_shapes():
    def shapes(module):
        return {name: tuple(each.shape) for name, each in module.state_dict().items()}

    usual = {"phi": (24, 40), "alpha": (3,), "bias": (24,), "norm_weight": (10,)}
    assert shapes(MegaMhc(hidden_size=10)) == usual
    assert shapes(MegaMhcHead(10)) == {}
    assert shapes(MegaMhcHead(10, 2, shifted=False)) == {
        "phi": (2, 20),
        "alpha": (1,),
        "bias": (2,),
    }


def test_copies_and_state_dicts_give_the_same_bits():
    model, inputs = Model(shifted=False), embedding()
    with torch.device("meta"):
        loaded = Model(shifted=False)
    loaded.to_empty(device="cpu").load_state_dict(model.state_dict())
    expected = run(model, model, inputs)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert other.head.phi is not model.head.phi
        assert_same_bits(run(other, other, inputs), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(reentrant):
    model, inputs = Model(), embedding()
    given = [torch.randn(5, 24)]
    expected = run(model, model, inputs, given)
    result = checkpoint(model, *inputs, use_reentrant=reentrant)
    result.backward(*given)
    assert_same_bits([result, *(each.grad for each in (*inputs, *model.parameters()))], expected)


def test_saved_tensors_may_be_copied_by_hooks():
    model, inputs = Model(shifted=False), embedding()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        copied = run(model, model, inputs)
    assert_same_bits(copied, run(model, model, inputs))


@pytest.mark.parametrize("shifted", [True, False])
def test_compiles_as_one_graph_for_any_token_count(shifted):
    model = Model(shifted)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for tokens in (5, 9, 400):
        inputs = embedding(tokens)
        assert_same_bits(run(compiled, model, inputs), run(model, model, inputs))
    with torch.no_grad():
        assert torch.equal(compiled(*inputs), model(*inputs))


def test_a_reset_between_the_passes_loses_nothing():
    model, inputs = Model(), embedding()
    expected = torch.autograd.grad(model(*inputs).sum(), inputs)
    loss = model(*inputs).sum()
    reset()
    assert_same_bits(torch.autograd.grad(loss, inputs), expected)


def test_second_derivatives_are_refused():
    model, inputs = Model(), embedding()
    (gradient,) = torch.autograd.grad(model(*inputs).square().sum(), inputs, create_graph=True)
    with pytest.raises(megaweave.Error, match="MegaMhc has no second derivative"):
        gradient.sum().backward()


def test_backward_twice_and_inference_mode():
    model, inputs = Model(), embedding()
    loss = model(*inputs).sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert_same_bits(torch.autograd.grad(loss, inputs), first)
    with torch.inference_mode():
        assert torch.equal(model(*inputs).sum(), loss)


def test_autograd_notices_a_changed_residual_but_the_block_input_is_free():
    module = make(2048)
    results = module(*draw_inputs(module, (20,)))
    results[4].mul_(2).sum().backward(retain_graph=True)
    results[0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results[4].sum().backward()


def test_strided_operands_give_the_same_bits():
    module = make()
    inputs = draw_inputs(module)
    expected = run(module, module, inputs)
    module.phi.data = module.phi.data.T.contiguous().T
    spread = [torch.stack([each, each], -1).detach()[..., 0].requires_grad_() for each in inputs]
    assert_same_bits(run(module, module, spread), expected)


def test_under_autocast_the_streams_keep_their_dtype():
    module, block = make(), torch.nn.Linear(24, 24)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        *state, x = module(*embedding())
        y = block(x)
        results = module(y, *state)
    assert y.dtype == torch.bfloat16
    assert_same_bits(results, module(y.float(), *state))


def test_changing_token_counts_share_their_memory_and_results_keep_theirs():
    module = make(1024)
    gc.collect()
    _storage.release()
    with torch.no_grad():
        kept = module(torch.randn(40, 1024))[0]
        before = kept.clone()
        for tokens in range(33, 65):
            module(torch.randn(tokens, 1024))
    assert torch.equal(kept, before)
    assert sum(len(pool.free) for pool in _storage._pools.values()) == 2
    file = io.BytesIO()
    torch.save(kept, file)
    assert file.tell() < 1.05 * kept.nbytes


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size is 0"),
        ({"hidden_size": 2.0}, TypeError, "hidden_size must be an int"),
        ({"streams": 0}, ValueError, "streams is 0"),
        ({"streams": 9}, ValueError, "streams is 9; it must be from 1 to 8"),
        ({"streams": 2**32 + 1}, ValueError, "streams is 4294967297"),
        ({"sinkhorn_rounds": 0}, ValueError, "sinkhorn_rounds is 0"),
        ({"eps": 0}, ValueError, "eps is 0"),
        ({"norm_eps": float("nan")}, ValueError, "norm_eps is nan"),
        ({"norm_eps": "1"}, TypeError, "norm_eps must be a number"),
    ],
)
def test_bad_options_are_named(options, kind, text):
    with pytest.raises(kind, match=text):
        MegaMhc(**{"hidden_size": 8, **options})


@pytest.mark.parametrize(
    ("index", "spoil", "kind", "text"),
    [
        (0, lambda t: t[:, :7], ValueError, r"block_output has shape \(5, 7\)"),
        (0, lambda t: t[0, 0], ValueError, r"block_output has shape \(\)"),
        (0, lambda t: t.double(), TypeError, "block_output has dtype torch.float64"),
        (0, lambda t: t.tolist(), TypeError, "block_output must be a tensor"),
        (1, lambda t: t[:4], ValueError, r"residual has shape \(4, 4, 24\); it must be \(5, 4"),
        (1, lambda t: t.half(), TypeError, "residual has dtype torch.float16"),
        (1, lambda t: None, TypeError, "residual must be a tensor"),
        (2, lambda t: None, TypeError, "pre must be a tensor"),
        (3, lambda t: t.to("meta"), ValueError, "post is on device meta"),
        (4, lambda t: t.flatten(1), ValueError, r"mix has shape \(5, 16\)"),
    ],
)
def test_bad_operands_are_named_and_the_next_call_works(index, spoil, kind, text):
    module = make()
    inputs = draw_inputs(module)
    expected = module(*inputs)
    with pytest.raises(kind, match=text):
        module(*inputs[:index], spoil(inputs[index]), *inputs[index + 1 :])
    assert_same_bits(module(*inputs), expected)


def test_bad_parameters_are_named():
    module = make()
    with pytest.raises(TypeError, match="phi has dtype torch.float64"):
        copy.deepcopy(module).double()(*embedding())
    result = module(*embedding())[4]
    module.phi.data = module.phi.data[:3]
    with pytest.raises(ValueError, match=r"phi has shape \(3, 96\)"):
        result.sum().backward()
