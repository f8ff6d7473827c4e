"""MegaMoeExperts with its experts spread over ranks."""

import copy
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import megaweave
import megaweave.experts
import megaweave.shmem
from support import ranks
from support.layers import Layer, assert_same, call, gradients, leaves, results, share

SMALL = Layer(experts=7, top_k=3, tokens=135, biased=True)
LAYERS = [
    SMALL,
    replace(SMALL, dtype=torch.bfloat16, activation="gpt_oss", limit=1.1, layout="in_out"),
    replace(SMALL, dtype=torch.float16, experts=2, top_k=2, activation="relu2"),
    replace(SMALL, tokens=900, biased=False, routing_dtype=torch.bfloat16),
]

# Where each rank's tokens begin.
STARTS = {1: [0], 2: [0, 5], 3: [0, 70, 70], 4: [0, 1, 64, 130]}


def my_share(tensors, module, group):
    bounds = [*STARTS[group.size()], None]
    return share(tensors, slice(*bounds[group.rank() :][:2]), module.local_experts)


def check_bits(group, layer=SMALL, module=None, run=None):
    """This rank's results have the bits of one process with the whole batch."""
    module = module or layer.module(ep_group=group)
    tensors = layer.inputs()
    got = results(run or module, my_share(tensors, module, group))
    assert_same(got, my_share(results(layer.module(), tensors), module, group))


def same_bits(rank, size):
    for layer, recompute in itertools.product(LAYERS, [False, True]):
        module = layer.module(ep_group=dist.group.WORLD, recompute=recompute)
        first, end = (each * layer.experts // size for each in (rank, rank + 1))
        assert module.local_experts == range(first, end)
        check_bits(dist.group.WORLD, layer, module)


@pytest.mark.parametrize("size", STARTS)
def test_the_same_bits_on_any_number_of_ranks(size):
    ranks.run(size, same_bits)


def groups(rank, size):
    world, pair = dist.group.WORLD, dist.new_group([1, 2])
    module = SMALL.module(ep_group=world)
    for _ in range(2):
        check_bits(world, module=module)
        if rank > 0:
            check_bits(pair)
        megaweave.experts.reset(world)
    if rank == 0:
        with pytest.raises((TypeError, ValueError), match="ep_group"):
            SMALL.module(ep_group=pair)

    own = megaweave.shmem.Group.from_torch(world)
    module = SMALL.module(ep_group=own)
    check_bits(world, module=module)
    own.close()
    with pytest.raises((megaweave.Error, ValueError), match="closed"):
        call(module, my_share(SMALL.inputs(), module, world))


def test_subgroups_resets_and_a_shmem_group():
    ranks.run(3, groups)


def habits(rank, size):
    world = dist.group.WORLD
    module = SMALL.module(ep_group=world)
    run = partial(call, module)
    check_bits(world, module=module, run=partial(checkpoint, run, use_reentrant=False))
    check_bits(world, module=copy.deepcopy(module))

    batches = [replace(SMALL, seed=seed).inputs() for seed in range(3)]
    mine = [leaves(my_share(tensors, module, world)) for tensors in batches]
    ys = [run(tensors) for tensors in mine]
    for index in (1, 2, 0):
        ys[index].backward(mine[index]["dy"])
        wanted = my_share(results(SMALL.module(), batches[index]), module, world)
        assert_same({"y": ys[index].detach(), **gradients(mine[index])}, wanted)


def test_checkpoints_copies_and_waiting_micro_batches():
    ranks.run(2, habits)


def mismatches(rank, size):
    world = dist.group.WORLD
    first, second = (SMALL.module(ep_group=world) for _ in range(2))
    named = SMALL.module(ep_group=world, name=f"layer {'ab'[rank]}")
    tensors = my_share(SMALL.inputs(), first, world)

    def refuse_or_call():
        if rank == 0:
            call(first, tensors)
        first.refuse("no batch")
        raise megaweave.Error("rank 1: no batch")

    def backward_or_forward():
        y = call(first, leaves(tensors))
        return y.sum().backward() if rank else call(first, tensors)

    for attempt, text in [
        (lambda: call([first, second][rank], tensors), "layer"),
        (lambda: call(named, tensors), "layer b"),
        (lambda: call(first, tensors | {"x": tensors["x"].half()} if rank else tensors), "float16"),
        (lambda: results(first, tensors, ["x", "down"][: rank + 1]), "gradients"),
        (backward_or_forward, "backward"),
        (refuse_or_call, "no batch"),
    ]:
        with pytest.raises(megaweave.Error, match=f"(?=.*rank 1)(?=.*{text})"):
            attempt()
        check_bits(world, module=first)


def test_ranks_that_differ_get_an_error_and_go_on():
    ranks.run(2, mismatches)


def call_alone(rank, size, mishap):
    """Rank 1 does not come to the second call. Rank 0 returns its error and how long it waited."""
    module = SMALL.module(ep_group=dist.group.WORLD)
    check_bits(dist.group.WORLD, module=module)
    tensors = my_share(SMALL.inputs(), module, dist.group.WORLD)
    dist.barrier()
    if (rank, mishap) in [(0, signal.SIGINT), (1, signal.SIGKILL)]:
        threading.Timer(0.3, os.kill, (os.getpid(), mishap)).start()
    if rank == 1:
        return None
    began = time.monotonic()
    with pytest.raises((megaweave.Error, KeyboardInterrupt)) as caught:
        call(module, tensors)
    return caught.value, time.monotonic() - began


@pytest.mark.parametrize(
    ("mishap", "timeout", "error", "text"),
    [
        (signal.SIGINT, "60", KeyboardInterrupt, ""),
        (signal.SIGKILL, "60", megaweave.Error, "rank 1"),
        (None, "2", megaweave.Error, "rank 1"),
    ],
)
def test_a_wait_ends(mishap, timeout, error, text):
    with ranks.Ranks(2, MEGAWEAVE_TIMEOUT=timeout) as fresh:
        (raised, waited), _ = fresh.run(call_alone, mishap)
    assert isinstance(raised, error)
    assert text in str(raised)
    assert waited < 2.3 if mishap else waited >= 2


def run_in_a_loader(rank, size):
    torch.set_num_threads(2)
    module = SMALL.module(ep_group=dist.group.WORLD)
    check_bits(dist.group.WORLD, module=module)
    alone, tensors = SMALL.module(), SMALL.inputs()
    wanted = call(alone, tensors)

    def collate(_):
        with pytest.raises(megaweave.Error, match="fork"):
            call(module, my_share(tensors, module, dist.group.WORLD))
        return torch.equal(call(alone, tensors), wanted)

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    assert list(torch.utils.data.DataLoader([0, 1], collate_fn=collate, **options)) == [True] * 2
    check_bits(dist.group.WORLD, module=module)


def test_a_data_loaders_workers_are_forked_after_use():
    with ranks.Ranks(2) as fresh:
        fresh.run(run_in_a_loader)


def test_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, __file__],
        check=False,
        env=environment,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("checked") == 2


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check_bits(dist.group.WORLD)
    dist.destroy_process_group()
    print("checked")


def reset_beside_a_call(rank, size):
    module = megaweave.MegaMoeExperts(8, 4, 2, 1, ep_group=dist.group.WORLD)
    workspace = module._layer.placement.workspace()
    megaweave.experts.reset(dist.group.WORLD)
    # Another thread may have got this far before the reset.
    for late in (workspace.stats, lambda: module._layer.create(workspace)):
        with pytest.raises(megaweave.Error, match="closed"):
            late()
    return module.workspace_stats()["launches"]


def test_a_reset_fails_another_threads_call_and_frees_nothing_under_it():
    assert ranks.run(2, reset_beside_a_call) == [0, 0]
