"""An operation on a shard gives the whole tensor's result, or is refused."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import megaweave
from megaweave import ExpertShard, MegaMoe, MegaMoeExperts
from support import ranks

RIGHT = """
    t * 2 + t.sin()
    t - other
    other[0] / t
    torch.where(t > 0, t, other)
    t.lerp(other, 0.3).clamp(-1, 1)
    t.clone().addcdiv_(t, other, value=2)
    t.clone().copy_(other)
    t.clone().masked_fill_(t < 0, 3).zero_().add_(1)
    other.clone().copy_(t)
    other.clone().mul_(t)
    t.to(torch.bfloat16).float()
    torch.full_like(t, 2) + t.new_ones(t.shape) + t.new_ones(6)
    t[:, 1:3, ::2].contiguous()
    t[..., 2]
    t[:]
    t.mT.reshape(len(t), -1)
    t.permute(0, 2, 1).unsqueeze(1).expand(-1, 2, -1, -1)
    torch.cat(t.chunk(2, dim=-1)[::-1], dim=1)
    torch.stack([t, other], dim=-1)
    t @ other.mT
    t.sum()
    t.sum(0)
    t.sum((0, 2), keepdim=True)
    t.mean(-1)
    t.mean()
    t.norm()
    t.norm(1, dim=(0, 1))
    t.relu().norm(0)
    t.norm(float("inf"))
    t.bfloat16().norm()
    t.abs().max()
    t.min()
    t.amax(1)
    (t > 0).sum()
    t.isnan().any()
    (t > -100).all()
    torch.tensor([torch.equal(t, t), torch.equal(t, other), torch.allclose(t, t + 1e-9)])
    torch.stack(torch._foreach_norm([t, other]))
    torch._foreach_addcmul([t, other], [t, other], [other, other], [2.0, 3.0])[0]
"""
REFUSED = """
    t[0]
    t[1:]
    t.flatten()
    t.transpose(0, 1)
    t.permute(1, 0, 2)
    t.unsqueeze(0)
    t.expand(2, -1, -1, -1)
    t + other.expand(2, -1, -1, -1)
    t == other.expand(2, -1, -1, -1)
    torch.cat([t, t])
    t.chunk(2)
    t.std()
    t.argmax()
    t.cumsum(0)
    t.max(0)
    torch.rand_like(t)
    nn.functional.dropout(t)
    t.numpy()
    t.tolist()
    t.data_ptr()
    dist.all_reduce(t)
    dist.broadcast(t, 0)
"""


def pair(experts, seed=0):
    values = torch.randn(experts, 4, 6, generator=torch.Generator().manual_seed(seed))
    rank, size = dist.get_rank(), dist.get_world_size()
    local = values[rank * experts // size : (rank + 1) * experts // size].clone()
    return ExpertShard.from_local(local, experts, dist.group.WORLD), values


def evaluate(line, t, other):
    return eval(line, {"torch": torch, "nn": nn, "dist": dist}, {"t": t, "other": other})


def operates(rank, size, experts):
    for mode in (torch.no_grad, torch.inference_mode):
        (shard, values), (_, other) = pair(experts), pair(experts, 1)
        for line in map(str.strip, RIGHT.strip().splitlines()):
            with mode():
                result = evaluate(line, shard, other)
                result = result.full_tensor() if isinstance(result, ExpertShard) else result
            assert_close(result, evaluate(line, values, other), msg=lambda text: f"{line}: {text}")  # noqa: B023
        for line in map(str.strip, REFUSED.strip().splitlines()):
            with mode(), pytest.raises((NotImplementedError, TypeError), match="shard"):
                pytest.fail(f"{line} gave {evaluate(line, shard, other)}")
    torch.manual_seed(0)
    return shard.norm().item(), nn.init.normal_(shard).full_tensor().tolist(), torch.rand(1).item()


def test_operators_and_their_bits_on_any_ranks():
    results = [*ranks.run(2, operates, 5), *ranks.run(3, operates, 5)]
    assert all(each == results[0] for each in results)
    assert len({str(expert) for expert in results[0][1]}) == 5


def test_operators_where_a_rank_has_no_experts():
    ranks.run(3, operates, 2)


def gathers(rank, size):
    from megaweave.sharding import _share

    shard, values = pair(7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_share, "_ROUND_BYTES", 2 * size * values[0].nbytes)
        assert torch.equal(shard.full_tensor(), values)


def test_a_gather_in_several_rounds():
    ranks.run(3, gathers)


def differentiates(rank, size):
    shard, values = pair(5)
    gradients = []
    for tensor in (shard, values):
        parameter, scale = nn.Parameter(tensor), torch.ones(6, requires_grad=True)
        ((parameter * scale).square().sum() + parameter.norm()).backward()
        gradients.append((parameter.grad, scale.grad))
    assert_close((gradients[0][0].full_tensor(), gradients[0][1]), gradients[1])


def test_a_penalty_on_the_weights_has_the_whole_gradient():
    ranks.run(2, differentiates)


def changes_in_place(rank, size):
    torch.manual_seed(0)
    block, x = MegaMoe(8, 4, 5, 2, dist.group.WORLD), torch.randn(3, 8)
    expected = block(x).detach()
    block.down.data = block.down.data * 2
    assert_close(block(x), 2 * expected)
    block.down.data = block.down.full_tensor() / 2
    block.gate_up = nn.Parameter(block.gate_up.to_local().detach().clone())
    assert isinstance(block.gate_up, ExpertShard)
    assert_close(block(x), expected)
    assert block.bfloat16().down.to_local().dtype == torch.bfloat16

    y = block(x)
    with torch.no_grad():
        block.down.mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        y.sum().backward()


def test_a_parameter_stays_a_shard_however_it_is_changed():
    ranks.run(2, changes_in_place)


def acts_alone(rank, size):
    shard, _ = pair(4)
    block = MegaMoe(8, 4, 4, 2, dist.group.WORLD)
    for act in (shard.norm, shard.full_tensor, lambda: pickle.dumps(shard)):
        with pytest.raises(megaweave.Error, match="every rank must take part|all_gather"):
            act() if rank == 0 else block(torch.ones(1, 8))
    if rank == 0:
        assert "experts 0:2 of 4" in repr(copy.deepcopy(shard) + 1)
    assert torch.equal(pickle.loads(pickle.dumps(shard)), shard)


def test_what_rank_0_does_alone_works_or_fails_on_all():
    ranks.run(2, acts_alone)


class Owner(nn.Module):
    def __init__(self, group, wrap):
        super().__init__()
        torch.manual_seed(0)
        self.experts = MegaMoeExperts(8, 3, 5, 2, group)
        self.router = nn.Linear(8, 5)
        own = self.experts.local_experts
        self.weights = nn.ParameterList(
            wrap(torch.randn(5, *shape)[own.start : own.stop]) for shape in ((6, 8), (8, 3))
        )

    def forward(self, x):
        weights, ids = self.router(x).topk(2)
        return self.experts(x, ids, weights, tuple(self.weights)).square().mean()


def owns_its_weights(rank, size):
    world, whole = dist.group.WORLD, Owner(None, nn.Parameter)
    owner = Owner(world, lambda local: nn.Parameter(ExpertShard.from_local(local, 5, world)))
    x = torch.randn(size, 4, 8)
    whole(x).backward()
    parallel = nn.parallel.DistributedDataParallel(owner)
    parallel(x[rank]).backward()
    for part, full in zip(owner.parameters(), whole.parameters(), strict=True):
        assert torch.allclose(part.grad, full.grad, rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="the layer runs as rank 0 of 1"):
        whole.experts(
            x, torch.zeros(8, 2, dtype=torch.long), torch.ones(8, 2), tuple(owner.weights)
        )

    unlabelled = Owner(world, lambda local: nn.Parameter(local[:2].clone()))
    with pytest.raises(ValueError, match="ExpertShard.from_local"):
        nn.parallel.DistributedDataParallel(unlabelled)(x[rank])


def test_weights_that_the_caller_owns():
    ranks.run(2, owns_its_weights)
