import pytest

from support.threads import one_thread  # noqa: F401

from .subjects import prepare


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("generated"))
