"""MegaMoe on several ranks."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import megaweave
from support import ranks
from support.layers import PARAMETERS, local

from .reference import FULL, assert_accurate, make_block, normal, results


def tokens_of(counts, rank):
    return slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def run_share(rank, size, counts, experts):
    block = make_block(experts=experts, group=dist.group.WORLD if size > 1 else None, **FULL)
    own, total = tokens_of(counts, rank), sum(counts)
    seeds = [normal(1, total, 24)[own], normal(2, total, experts)[own]]
    found = results(block, normal(0, total, 24)[own], seeds=seeds)
    return {name: local(value) for name, value in found.items()}


@pytest.mark.parametrize(("counts", "experts"), [((4, 0), 6), ((5, 130), 7), ((9, 1, 40), 2)])
def test_one_batch_on_any_ranks(counts, experts):
    wanted = run_share(0, 1, [sum(counts)], experts)
    shares = ranks.run(len(counts), run_share, counts, experts)
    for name, whole in wanted.items():
        if name in (0, 1, "x", *PARAMETERS):
            assert torch.equal(torch.cat([share[name] for share in shares]), whole), name
        else:
            assert_accurate({name: sum(share[name] for share in shares)}, wanted)


def refusals(rank, size):
    def make(**options):
        return make_block(group=dist.group.WORLD, name="block", **FULL | options)

    block, x = make(), normal(rank, 7, 24)
    wanted = block(x)
    other_gate = make(gate={"scoring_func": "sigmoid"})
    for odd_call, own_error, message in [
        (lambda: block(x[:, 1:]), ValueError, r"x has shape \[7, 23\]"),
        (lambda: block(x, x[:, 0] > 0), ValueError, "without vision_enabled"),
        (lambda: other_gate(x), megaweave.Error, "gate sigmoid"),
        (lambda: make(shared_intermediate_size=4)(x), megaweave.Error, "shared_size 4"),
    ]:
        with pytest.raises(own_error if rank else megaweave.Error, match=message) as caught:
            odd_call() if rank else block(x)
        assert rank or "rank 1" in str(caught.value)
        assert torch.equal(block(x), wanted)


def test_a_refusal_reaches_all_ranks_and_the_next_call_works():
    ranks.run(2, refusals)


def states(rank, size):
    whole, x = make_block(**FULL), normal(rank, 7, 24)
    block = make_block(group=dist.group.WORLD, **FULL)
    for other in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        other.down.data.zero_()
        other.load_state_dict(whole.state_dict())
        assert torch.equal(other(x), whole(x))
        assert torch.equal(DistributedDataParallel(torch.nn.Sequential(other))(x), whole(x))
    both = [None, None]
    dist.all_gather_object(both, block.state_dict())
    block.load_state_dict(both[rank])
    with pytest.raises(ValueError, match="holds experts .:. of .*, but this rank has"):
        block.load_state_dict(both[1 - rank])
    with pytest.raises(ValueError, match="cannot become rank 0 of 1"):
        block.ep_group = None
    assert torch.equal(block(x), whole(x))


def test_a_rank_keeps_its_own_experts():
    ranks.run(2, states)


def under_fsdp(rank, size):
    whole, x = make_block(**FULL), normal(rank, 7, 24)
    mesh = dist.device_mesh.init_device_mesh("cpu", (size,))
    for wrap in (
        partial(fully_shard, mesh=mesh),
        partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
    ):
        with pytest.raises(NotImplementedError, match="Megaweave shard"):
            wrap(torch.nn.Sequential(make_block(group=dist.group.WORLD, **FULL)))
    block = make_block(group=dist.group.WORLD, **FULL)
    fully_shard(block, mesh=mesh, ignored_params={getattr(block, name) for name in PARAMETERS})
    got = block(x)
    assert torch.equal(got, whole(x))
    got.sum().backward()
    assert block.gate.weight.grad.full_tensor().any()


def test_fsdp_may_not_mix_the_ranks_experts():
    ranks.run(2, under_fsdp)
