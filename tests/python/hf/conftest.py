import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """On models this small, PyTorch's threads only wait for each other and for the ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
