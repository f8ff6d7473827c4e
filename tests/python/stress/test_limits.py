"""Past a limit of docs/limits.md, a module refuses before it takes memory."""

import re
import resource
from pathlib import Path

import pytest
import torch

import megaweave
from stress.modules import KINDS, Case, H
from support import ranks

WIDEST, MAX_EXPERTS = 1 << 28, 1 << 18

# A module, its sizes, and the limit that one of them exceeds by one.
PAST = [
    ("MegaMoeExperts", (WIDEST + 1, 8, 8, 2), WIDEST),
    ("MegaMoeExperts", (8, 8, MAX_EXPERTS + 1, 2), MAX_EXPERTS),
    ("MegaGate", (WIDEST + 1, 8, 2), WIDEST),
    ("MegaGate", (8, WIDEST + 1, 2), WIDEST),
    ("MegaMoe", (WIDEST, WIDEST + 1, 8, 2), WIDEST),
    ("MegaMoe", (4096, 8, MAX_EXPERTS + 1, 2), MAX_EXPERTS),
    ("MegaMhc", (WIDEST + 1,), WIDEST),
    ("MegaMhc", (WIDEST, 9), 8),
]


def under_a_cap(rank, size):
    cases = [Case(kind) for kind in KINDS]
    before = [case.step(5) for case in cases]
    x = torch.zeros(1 << 20, H)
    ids, routing = torch.zeros(len(x), 2, dtype=torch.int32), torch.zeros(len(x), 2)
    mapped = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    # The experts' output fits, and their workspace does not.
    resource.setrlimit(resource.RLIMIT_AS, (mapped + x.nbytes + (32 << 20), resource.RLIM_INFINITY))

    for module, sizes, limit in PAST:
        with pytest.raises(ValueError, match=rf"\b{limit + 1}\b.*\b{limit}\b"):
            getattr(megaweave, module)(*sizes)
    with pytest.raises(megaweave.Error, match="out of memory"):
        cases[0].module(x, ids, routing, tuple(cases[0].parameters))
    for case, results in zip(cases, before, strict=True):
        assert all(map(torch.equal, case.step(5), results))


def test_refusals_are_clear_under_a_memory_cap_and_the_next_call_works():
    with ranks.Ranks(1) as fresh:
        fresh.run(under_a_cap)
