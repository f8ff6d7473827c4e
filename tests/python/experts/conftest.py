import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, OpenMP's barriers would take most of the time of these small layers."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
