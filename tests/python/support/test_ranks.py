"""Other tests pass only if the ranks' failures reach them."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from support import ranks


def total(rank, size, scale):
    value = torch.tensor([rank * scale])
    dist.all_reduce(value)
    return value, os.getpid()


def fail_on_one(rank, size):
    assert rank != 1, "only here"


def die_on_one(rank, size):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def test_ranks_share_a_group_and_are_reused():
    first, second = ranks.run(2, total, 3), ranks.run(2, total, 5)
    assert [int(value) for value, _ in first + second] == [3, 3, 5, 5]
    assert [pid for _, pid in first] == [pid for _, pid in second]


def test_a_failure_and_a_death_are_reported():
    with ranks.Ranks(2) as fresh:
        with pytest.raises(AssertionError, match="rank 1: AssertionError.'only here"):
            fresh.run(fail_on_one)
        survivor, victim = fresh.attempt(die_on_one)
    assert survivor is None
    assert victim.exitcode == -signal.SIGKILL
