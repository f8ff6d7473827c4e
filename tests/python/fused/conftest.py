import pytest
import torch

from support.threads import one_thread  # noqa: F401


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
