"""A process forks after it has used the modules, even while another thread still does."""

import contextlib
import itertools
import os
import signal
import threading
import traceback

import torch

import megaweave.experts
from megaweave import _workspace
from stress.modules import KINDS, Case, check_step, known_results, quick_or_full
from support import ranks

TOKENS = (1, 40, 200)


class Steps(torch.utils.data.Dataset):
    """Each item is a checked step of a module that was used before the fork."""

    def __init__(self):
        torch.set_num_threads(2)
        self.known = known_results(TOKENS)
        self.items = list(itertools.product(TOKENS, map(Case, KINDS)))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        tokens, case = self.items[index]
        check_step(case, tokens, self.known)
        return index


@contextlib.contextmanager
def busy_thread(steps):
    """It keeps the workspace launching, growing and starting anew."""
    done, failures = threading.Event(), []

    def work():
        try:
            while not done.is_set():
                megaweave.experts.reset()
                assert len(list(steps)) == len(steps)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert not failures


def load_data(rank, size):
    steps = Steps()
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 150}
    loader = torch.utils.data.DataLoader(steps, batch_size=None, **options)
    assert list(steps) == list(loader)
    with busy_thread(steps):
        for _ in range(quick_or_full(1, 30)):
            assert list(loader) == list(range(len(steps)))


def in_a_child(function):
    child = os.fork()
    if not child:
        signal.alarm(150)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def fork_twice(rank, size):
    """Unlike a DataLoader's workers, these children keep their two threads."""
    steps = Steps()

    def use_and_fork():
        list(steps)
        in_a_child(lambda: list(steps))

    megaweave.experts.reset()
    with _workspace._ALONE._lock:  # As if another thread were making the workspace.
        in_a_child(use_and_fork)
    with busy_thread(steps):
        for _ in range(quick_or_full(1, 30)):
            in_a_child(use_and_fork)


def test_a_data_loaders_workers_use_every_module():
    with ranks.Ranks(1) as fresh:
        fresh.run(load_data, timeout=1800)


def test_children_and_grandchildren_use_every_module():
    with ranks.Ranks(1) as fresh:
        fresh.run(fork_twice, timeout=1800)
