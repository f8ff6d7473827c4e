"""examples/finetune.py, on a small model."""

import codecs
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import ranks

from .models import assert_close
from .saved import save_model

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
TEXT = "A café by the loom.\nWarp and weft, warp and weft.\n" * 3


def execute(script, *arguments, run_name="__main__"):
    """Runs an example in this process, which saves importing transformers again."""
    with (
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
    ):
        example = runpy.run_path(str(EXAMPLES / script), run_name=run_name)
        if dist.is_initialized() and run_name != "__main__":
            example["finetune"](example["parse"](), dist.group.WORLD)
        return example


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_model(folder, "qwen3_moe", num_experts=5, attention_dropout=0.1)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def test_the_examples_refuse_a_family_that_never_calls_the_hook(text, tmp_path):
    folder = save_model(tmp_path / "model", "jetmoe")
    with pytest.raises(SystemExit, match="JetMoeForCausalLM has no experts"):
        execute("finetune.py", folder, text, "--output", tmp_path / "out")


def finetune(model, text, output, *arguments, run_name="__main__"):
    options = ("--output", output, "--sequence-length", 48, "--learning-rate", 0.01, *arguments)
    execute("finetune.py", model, text, *options, run_name=run_name)


def finetune_as_rank(rank, size, *arguments):
    finetune(*arguments, run_name="finetune")


def weights(output):
    return load_file(output / "latest" / "model.safetensors")


@pytest.mark.parametrize("size", [1, 3])
def test_finetune_learns_and_resumes_exactly(model, text, tmp_path, size):
    def run(output, steps):
        arguments = (model, text, tmp_path / output, "--steps", steps, "--save-every", 4)
        finetune(*arguments) if size == 1 else ranks.run(size, finetune_as_rank, *arguments)

    run("straight", 10)
    run("resumed", 3)
    # What a run leaves that is killed while it saves.
    (tmp_path / "resumed/step-4").mkdir()
    (tmp_path / "resumed/step-4/model.safetensors").write_text("half")
    run("resumed", 10)
    assert sorted(os.listdir(tmp_path / "resumed")) == ["latest", "step-10"]
    resumed = weights(tmp_path / "resumed")
    for name, value in weights(tmp_path / "straight").items():
        assert torch.equal(resumed[name], value), name

    ids = AutoTokenizer.from_pretrained(tmp_path / "resumed/latest")(TEXT, return_tensors="pt")
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder)(ids.input_ids, labels=ids.input_ids).loss
        for folder in (model, tmp_path / "resumed/latest")
    )
    assert after < 0.6 * before


def test_finetune_on_two_ranks_is_one_rank_with_twice_the_batch(text, tmp_path):
    model = save_model(tmp_path / "model", "mixtral")
    finetune(model, text, tmp_path / "one", "--steps", 3, "--batch-size", 2)
    ranks.run(2, finetune_as_rank, model, text, tmp_path / "two", "--steps", 3)
    actual = weights(tmp_path / "two")
    for name, value in weights(tmp_path / "one").items():
        assert_close(actual[name], value, 1e-3, name)


def test_finetune_trains_only_what_is_asked_and_resumes_only_the_same_run(model, text, tmp_path):
    finetune(model, text, tmp_path, "--steps", 2, "--only", r"layers\.1\.mlp\.experts")
    initial = load_file(model / "model.safetensors")
    changed = [name for name, value in weights(tmp_path).items() if (value != initial[name]).any()]
    assert changed and all("layers.1.mlp.experts" in name for name in changed)

    with pytest.raises(SystemExit, match="holds a run with only"):
        finetune(model, text, tmp_path, "--steps", 3)
    text.write_text("Another text")
    with pytest.raises(SystemExit, match="holds a run with text"):
        finetune(model, text, tmp_path, "--steps", 3, "--only", r"layers\.1\.mlp\.experts")
    with pytest.raises(SystemExit, match="matches no parameter"):
        finetune(model, text, tmp_path / "new", "--only", "loom")


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "utf-16"),
        (TEXT.encode("utf-32"), "utf-32"),
        (TEXT.replace("\n", "\r").encode("cp1252"), "cp1252"),
    ],
    ids=["marked", "windows", "big-endian", "utf-32", "named"],
)
def test_finetune_reads_text_as_editors_save_it(data, encoding, text):
    text.write_bytes(data)
    assert execute("finetune.py", run_name="finetune")["read_text"](text, encoding) == TEXT


def test_finetune_keeps_all_of_the_text_as_text(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = execute("finetune.py", run_name="finetune")["cut_sequences"](tokenizer, "ab</s>c", 3)
    assert tokenizer.batch_decode(rows) == ["ab<", "/s>", "s>c"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"loom\ncaf\xe9", "byte 0xe9 in position 8.*--encoding"),
        ("loom".encode("utf-16"), "--encoding utf-16"),
        ("loom".encode("utf-16-le"), "NUL"),
        (b"", "too little text"),
        (b" \n\n ", "too little text"),
    ],
)
def test_finetune_names_what_is_wrong_with_a_file(data, message, model, text, tmp_path):
    text.write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        finetune(model, text, tmp_path / "out")
