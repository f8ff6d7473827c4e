"""Hooks, other people's code and later changes: the result stays the module's own."""

import copy
import functools
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize, prune
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import megaweave
from megaweave.hf import shard_experts
from support import ranks

from .models import assert_close, experts_of, recorded_launches, small_model, tokens
from .test_classes import assert_like_eager, build, inputs, results

pytestmark = [pytest.mark.oldest, pytest.mark.filterwarnings("ignore:.*runs without Megaweave")]


def halve(module, values, *others):
    """As any kind of hook, it halves what an activation computes or passes back."""
    if isinstance(module, type(ACT2FN["silu"])):
        return others[0] / 2 if others and torch.is_tensor(others[0]) else (values[0] / 2,)
    return None


HOOKS = {
    "forward": lambda act: act.register_forward_hook(halve),
    "forward pre": lambda act: act.register_forward_pre_hook(halve),
    "backward": lambda act: act.register_full_backward_hook(halve),
    "backward pre": lambda act: act.register_full_backward_pre_hook(halve),
    "global forward": lambda _: torch_module.register_module_forward_hook(halve),
    "global forward pre": lambda _: torch_module.register_module_forward_pre_hook(halve),
    "global backward": lambda _: torch_module.register_module_full_backward_hook(halve),
    "global backward pre": lambda _: torch_module.register_module_full_backward_pre_hook(halve),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_applies_until_it_is_removed(kind):
    experts = build("MixtralExperts")
    before = results(experts, "megaweave", *inputs())
    with HOOKS[kind](experts.act_fn):
        assert_like_eager(experts)
        assert not torch.allclose(results(experts, "megaweave", *inputs())["x"], before["x"])
    with recorded_launches() as launches:
        assert torch.equal(results(experts, "megaweave", *inputs())["x"], before["x"])
    assert launches.call_count == 1


@pytest.mark.parametrize("how", ["hook", "global hook", "function", "subclass", "forward"])
def test_an_observer_sees_the_real_values_and_no_others(how):
    experts, seen = build("MixtralExperts"), []

    def observe(values):
        seen.append(values.detach().clone())
        return nn.functional.silu(values)

    def hook(module, values, _):
        if module is experts.act_fn:
            observe(*values)

    with ExitStack() as stack:
        if how == "hook":
            experts.act_fn.register_forward_hook(hook)
        elif how == "global hook":
            stack.enter_context(torch_module.register_module_forward_hook(hook))
        elif how == "function":
            del experts.act_fn
            experts.act_fn = functools.wraps(nn.functional.silu)(observe)
        elif how == "subclass":
            experts.act_fn = type("Observed", (nn.SiLU,), {"forward": staticmethod(observe)})()
        else:
            experts.act_fn.forward = observe
        with pytest.warns(UserWarning, match="MixtralExperts runs without Megaweave: .*act_fn"):
            experts(*inputs())
        ours, seen = seen, []
        results(experts, "eager", *inputs())
    assert torch.equal(torch.cat(ours), torch.cat(seen))


def prune_neurons(experts):
    gate_up = experts.gate_up_proj.unflatten(1, (2, -1))[:, :, :8].flatten(1, 2)
    experts.gate_up_proj = nn.Parameter(gate_up)
    experts.down_proj.data = experts.down_proj.data[:, :, :8].clone()


def add_experts(experts):
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, nn.Parameter(torch.cat((2 * weight, weight))))
    experts.num_experts *= 2


def add_dropout(experts):
    experts.act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(1.0)).eval()
    experts(*inputs())
    experts.train()


def replace_hooks(experts):
    experts.act_fn._forward_hooks = copy.copy(experts.act_fn._forward_hooks)
    experts.act_fn.register_forward_hook(halve)


CHANGES = {
    "fewer neurons": (prune_neurons, True),
    "more experts": (add_experts, True),
    "parametrization": (
        lambda experts: parametrize.register_parametrization(experts, "down_proj", nn.Tanh()),
        True,
    ),
    "mask": (lambda experts: prune.l1_unstructured(experts, "down_proj", 0.5), True),
    "forward of act_fn": (lambda experts: setattr(experts.act_fn, "forward", torch.tanh), False),
    "dropout": (add_dropout, False),
    "hook": (lambda experts: experts.act_fn.register_forward_hook(halve), False),
    "new table of hooks": (replace_hooks, False),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_applies(change, compiled):
    torch.compiler.reset()
    experts = build("MixtralExperts")
    apply, still_launches = CHANGES[change]
    call = (
        torch.compile(experts, fullgraph=still_launches, backend="eager") if compiled else experts
    )
    before = call(*inputs()).detach()
    apply(experts)
    assert_like_eager(experts, call)
    assert not torch.allclose(call(*inputs()), before)
    with recorded_launches() as launches:
        experts(*inputs())
    assert launches.call_count == still_launches


def halved_gating(*arguments):
    gate, up = arguments[-1].chunk(2, dim=-1)
    return nn.functional.silu(gate) * up / 2


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("what", ["global hook", "act_fn's class", "class", "instance"])
def test_a_later_patch_applies(what, compiled):
    torch.compiler.reset()
    experts = build("MixtralExperts")
    call = torch.compile(experts.forward, backend="eager") if compiled else experts
    before = call(*inputs())
    with {
        "global hook": lambda: torch_module.register_module_forward_hook(halve),
        "act_fn's class": lambda: mock.patch.object(
            type(experts.act_fn), "forward", lambda _, x: nn.functional.silu(x) / 2
        ),
        "class": lambda: mock.patch.object(MixtralExperts, "_apply_gate", halved_gating),
        "instance": lambda: mock.patch.object(experts, "_apply_gate", halved_gating),
    }[what]():
        assert_close(call(*inputs()), before / 2)
    assert_close(call(*inputs()), before)


@pytest.mark.parametrize("where", ["instance", "subclass"])
@pytest.mark.parametrize("name", ["MixtralExperts", "GptOssExperts", "DeepseekV4Experts"])
def test_a_replaced_gating_applies_with_its_state(name, where):
    experts = build(name)
    stock, factors = copy.deepcopy(experts), [1.0]
    experts(*inputs())

    def gating(both):
        return factors[0] * stock._apply_gate(both)

    if where == "instance":
        experts._apply_gate = gating
    else:
        experts.__class__ = type("Scaled", (type(experts),), {"_apply_gate": staticmethod(gating)})
    assert_close(experts(*inputs()), stock(*inputs()))
    factors[0] = 3.0
    scaled = copy.deepcopy(stock)
    scaled.down_proj.data *= 3
    actual, expected = (results(each, "megaweave", *inputs()) for each in (experts, scaled))
    for key in ("y", "x", "weights", "gate_up_proj"):
        assert_close(actual[key], expected[key], what=key)


@pytest.mark.parametrize("decorate", [lambda kind: kind, use_experts_implementation])
def test_a_subclass_runs_its_forward_once(decorate):
    @decorate
    class Doubled(MixtralExperts):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    experts = build("MixtralExperts")
    before = experts(*inputs())
    experts.__class__ = Doubled
    assert_close(experts(*inputs()), 2 * before)


def refuses_on_all_ranks(rank, size):
    model = shard_experts(small_model("qwen3_moe"), dist.group.WORLD)
    whole, seen = small_model("qwen3_moe"), []
    for _ in ("before the first call", "after it"):
        with ExitStack() as stack:
            if rank == 1:
                act_fn = experts_of(model)[1].act_fn
                stack.enter_context(act_fn.register_forward_hook(lambda *all: seen.append(all)))
            with pytest.raises((ValueError, megaweave.Error), match="act_fn has a hook"):
                model(tokens(1, 3))
        assert torch.equal(model(tokens(1, 3)).logits, whole(tokens(1, 3)).logits)
    assert not seen


def test_sharded_experts_refuse_one_ranks_hook_on_all_ranks():
    ranks.run(2, refuses_on_all_ranks)
