import pytest

from experts.conftest import one_thread as one_thread
from megaweave.cli import main


@pytest.fixture
def command(capsys):
    """Runs `megaweave`, checks its exit status, and returns all that it printed."""

    def run(*words, status=0):
        found = main(list(map(str, words)))
        text = "".join(capsys.readouterr())
        assert found == status, text
        return text

    return run
