import pytest

from finetune.runs import arguments_of
from hf.saved import TEMPLATE, TEXT, save_model
from megaweave import cli
from support.threads import one_thread  # noqa: F401


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_model(
        folder,
        "qwen3_moe",
        TEMPLATE,
        num_experts=5,
        moe_intermediate_size=32,
        max_position_embeddings=512,
        attention_dropout=0.1,
    )


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert cli.main(arguments_of(*arguments)) == 1
        return capsys.readouterr().err

    return run
