"""Memory follows the work, and does not follow the number of calls."""

import ctypes
import gc
import os
import random
import re
from pathlib import Path

import pytest

import megaweave.experts
from stress.modules import KINDS, Case, E, quick_or_full
from support import ranks

TOKENS = 512
LIBC = ctypes.CDLL(None)
PR_SET_THP_DISABLE = 41


def workspace_bytes(kind, tokens, experts):
    megaweave.experts.reset()
    case = Case(kind, experts)
    case.step(tokens)
    stats = Case("experts").module.workspace_stats()
    return stats["private_bytes"] + stats["saved_bytes"]


@pytest.mark.parametrize("kind", KINDS)
def test_ten_times_the_tokens_or_experts_take_at_most_ten_times_the_workspace(kind):
    usual = workspace_bytes(kind, TOKENS, E)
    assert usual < workspace_bytes(kind, 10 * TOKENS, E) <= 10 * usual
    # Only a gate has a value for each token and expert.
    most = 10 if kind in ("gate", "block") else 1.05
    assert workspace_bytes(kind, TOKENS, 10 * E) <= most * usual


class MallInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def malloc_kib():
    """In use, on the heap and in mappings of their own."""
    LIBC.mallinfo2.restype = MallInfo
    counts = LIBC.mallinfo2().counts
    return (counts[7] + counts[4]) >> 10


def footprint():
    gc.collect()
    status = Path("/proc/self/status").read_text()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "objects": len(gc.get_objects()),
        "malloc KiB": malloc_kib(),
        "resident KiB": int(re.search(r"RssAnon:\s*(\d+)", status)[1]),
    }


def soak(rank, size, steps):
    # The kernel would fill gaps in the resident pages with huge ones, at times of its own.
    LIBC.prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    choices = random.Random(0)
    cases = [Case(kind) for kind in KINDS]

    def run(count):
        for _ in range(count):
            index = choices.randrange(len(cases))
            if choices.random() < 0.02:
                cases[index] = Case(cases[index].kind)
            cases[index].step(choices.randrange(64))
        return footprint()

    for case in cases:
        case.step(64)
    # Otherwise the list of all objects, which a footprint makes, would itself take megabytes.
    gc.collect()
    gc.freeze()
    # Frozen objects are not counted, so replacing a frozen case would look like growth.
    cases[:] = map(Case, KINDS)
    return run(steps // 5), run(steps - steps // 5)


def test_many_steps_of_changing_shapes_leave_nothing_behind():
    with ranks.Ranks(1) as fresh:
        [(first, last)] = fresh.run(soak, quick_or_full(500, 50_000), timeout=1800)
    print(f"\nafter a fifth: {first}\nat the end:    {last}")
    slack = {
        "descriptors": 0,
        "threads": 0,
        "objects": 100,
        "malloc KiB": 256,
        "resident KiB": 2048,
    }
    assert all(last[name] <= first[name] + slack[name] for name in slack)
