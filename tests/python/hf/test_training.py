"""Training on two ranks, against one stock process on the same global batch."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from megaweave.hf import clip_grad_norm_, data_parallel, shard_experts
from support import ranks

from .models import assert_close, experts_of, small_model, tokens


def pair(family="qwen3_moe", **changes):
    """A sharded model and its stock twin. The balancing loss is off by default."""
    stock = small_model(family, "eager", **changes).train()
    return shard_experts(copy.deepcopy(stock), dist.group.WORLD), stock


def backward(model, batch, scale=1.0):
    (model(batch, labels=batch, use_cache=False).loss * scale).backward()


def assert_same(model, stock, read, tolerance=2e-5):
    for (name, part), whole in zip(model.named_parameters(), stock.parameters(), strict=True):
        if read(whole) is None:
            assert read(part) is None
        else:
            assert_close(read(part), read(whole), tolerance, name)


def assert_same_gradients(model, stock):
    assert_same(model, stock, lambda parameter: parameter.grad)


class Outer(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return data_parallel(model)


def compiled(model):
    torch.compiler.reset()
    return DistributedDataParallel(torch.compile(model, fullgraph=True, backend="aot_eager"))


def nested(model):
    return DistributedDataParallel(Outer(model))


def matches_one_process(rank, size, family, total, wrap):
    model, stock = pair(family, num_experts=total)
    batch = tokens(2 * size, 9)
    backward(wrap(model), batch[2 * rank : 2 * rank + 2])
    backward(stock, batch)
    assert_same(model, stock, lambda parameter: parameter, tolerance=0)
    assert_same_gradients(model, stock)


@pytest.mark.parametrize(
    ("family", "total", "wrap"),
    [
        ("qwen3_moe", 6, data_parallel),
        ("gpt_oss", 7, data_parallel),
        ("granitemoe", 6, data_parallel),
        ("deepseek_v3", 6, data_parallel),
        ("ergo", 6, data_parallel),
        ("nemotron_h", 5, data_parallel),
        ("mixtral", 6, checkpointed),
        ("mixtral", 6, DistributedDataParallel),
        ("mixtral", 7, nested),
        ("mixtral", 6, compiled),
    ],
)
def test_gradients_match_one_process(family, total, wrap):
    ranks.run(2, matches_one_process, family, total, wrap)


def test_gradients_match_with_more_ranks_than_experts():
    ranks.run(3, matches_one_process, "mixtral", 2, data_parallel)


def accumulates(rank, size, learns):
    model, stock = pair()
    for name, parameter in (*model.named_parameters(), *stock.named_parameters()):
        parameter.requires_grad_(learns == "all" or (".experts." in name) == (learns == "experts"))
    wrapped = data_parallel(model)
    batch = tokens(4, 9)
    with getattr(wrapped, "no_sync", nullcontext)():
        backward(wrapped, batch[rank, None], 0.5)
    backward(wrapped, batch[2 + rank, None], 0.5)
    backward(stock, batch)
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("learns", ["all", "experts", "the rest"])
def test_accumulated_and_frozen_gradients(learns):
    ranks.run(2, accumulates, learns)


def clips(rank, size, total):
    for order in (2, 1, float("inf")):
        model, stock = pair("mixtral", num_experts=total)
        backward(data_parallel(model), tokens(size, 9)[rank, None])
        backward(stock, tokens(size, 9))
        expected = clip_grad_norm_(stock.parameters(), 0.01, order)
        assert expected > 0.01
        gradients = [parameter.grad for parameter in model.parameters()]
        assert_close(torch.nn.utils.get_total_norm(gradients, order), expected)
        assert_close(clip_grad_norm_(model.parameters(), 0.01, order), expected)
        assert_same_gradients(model, stock)

    if rank == size - 1:
        experts_of(model)[0].down_proj.grad.to_local()[0, 0, 0] = float("nan")
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)


@pytest.mark.parametrize(("size", "total"), [(2, 7), (3, 2)])
def test_clipping_takes_the_global_norm(size, total):
    ranks.run(size, clips, total)


def trains(rank, size):
    stock = small_model("qwen3_moe", "eager").train()
    model = copy.deepcopy(stock)
    # Unlike AdamW, SGD shows a wrong scale. An optimizer may be made before sharding.
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, stock)]
    wrapped = data_parallel(shard_experts(model, dist.group.WORLD))
    for step in range(50):
        batch = tokens(size, 9, seed=step)
        backward(wrapped, batch[rank, None])
        backward(stock, batch)
        assert clip_grad_norm_(model.parameters(), 0.5) > 0.5
        clip_grad_norm_(stock.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, stock, lambda parameter: parameter, tolerance=1e-4)
    return {name: value for name, value in model.state_dict().items() if ".experts." not in name}


def test_replicated_weights_stay_identical_over_fifty_clipped_steps():
    first, second = ranks.run(2, trains)
    initial = small_model("qwen3_moe").state_dict()
    for name, value in first.items():
        assert torch.equal(value, second[name])
        assert not torch.equal(value, initial[name])


def wraps_wrongly(rank, size):
    model = small_model("mixtral")
    with pytest.raises(ValueError, match="call shard_experts first"):
        data_parallel(model)
    wrapped = DistributedDataParallel(model)
    for target in (wrapped, model):
        with pytest.raises(ValueError, match="before wrapping"):
            shard_experts(target, dist.group.WORLD)

    model, _ = pair()
    with pytest.raises(NotImplementedError, match="shard"):
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (size,)))


def test_other_ways_to_wrap_are_refused():
    ranks.run(2, wraps_wrongly)
