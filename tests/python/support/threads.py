"""A fixture for the tests that compute. It holds wherever it is imported."""

from contextlib import contextmanager

import pytest
import torch


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def one_thread():
    """These problems are small, and on a busy machine OpenMP's threads wait long for each other."""
    with using_threads(1):
        yield
