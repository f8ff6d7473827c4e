"""The workers are the threads that PyTorch has, and a fork that loses them hangs nothing."""

import ctypes.util
import os
import subprocess
import sys

import pytest

PRELUDE = """
import os, signal, sys, torch

def threads():
    return set(os.listdir("/proc/self/task"))

def check_layer():
    import megaweave
    torch.manual_seed(0)
    x, up, down = torch.randn(64, 16), torch.randn(4, 16, 16), torch.randn(4, 16, 8)
    weights, ids = x[:, :4].topk(2)
    layer = megaweave.MegaMoeExperts(16, 8, 4, 2)
    got = layer(x, ids, weights, (up, down))
    started = threads()
    torch.set_num_threads(1)
    assert got.any() and torch.equal(got, layer(x, ids, weights, (up, down)))
    torch.set_num_threads(2)
    return started

def check_one_team():
    torch.ones(1 << 20).exp_()
    before = threads()
    assert len(before) > 1 and check_layer() == before

def in_a_child(check):
    if not (child := os.fork()):
        signal.alarm(90)
        check()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

torch.set_num_threads(2)
"""


def run(script, **variables):
    command = [sys.executable, "-c", PRELUDE + script]
    done = subprocess.run(
        command,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr


def test_a_child_computes_whether_it_was_forked_before_the_import_or_after():
    run("""
torch.ones(1 << 20).exp_()
assert "megaweave" not in sys.modules
in_a_child(check_layer)
import megaweave
in_a_child(check_layer)
check_one_team()
""")


def test_a_preloaded_runtime_with_bound_threads_has_the_only_team():
    runtime = ctypes.util.find_library("omp")
    if not runtime:
        pytest.skip("needs LLVM's libomp")
    script = "check_one_team(); in_a_child(check_one_team)"
    run(script, LD_PRELOAD=runtime, KMP_AFFINITY="granularity=fine,compact,1,0", KMP_BLOCKTIME="1")
