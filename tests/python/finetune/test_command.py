"""`megaweave finetune` and examples/sft.py, on a small model."""

import codecs
import json
import os
import re
import runpy
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune.runs import finetune, weights
from hf.models import assert_close
from hf.saved import TEMPLATE, TEXT, save_model
from megaweave import cli
from megaweave.cli._tuning import data, memory
from support import ranks

ROOT = Path(__file__).resolve().parents[3]
CHATS = ROOT / "examples/weaver.jsonl"


def test_a_family_that_never_calls_the_hook_is_refused(text, tmp_path, refusal):
    folder = save_model(tmp_path / "model", "jetmoe")
    assert "JetMoeForCausalLM has no experts" in refusal(folder, text, tmp_path / "out")


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, ()),
        (3, ()),
        (1, ("--dtype", "bfloat16", "--only", "layers")),
        (1, ("--lora", 8, "--quantize", "q8_0", "--recompute")),
        (2, ("--lora", 8, "--quantize", "q8_0")),
    ],
)
def test_finetune_learns_and_resumes_exactly(model, text, tmp_path, size, options):
    def run(output, steps):
        arguments = (model, text, tmp_path / output, "--steps", steps, "--save-every", 4)
        finetune(*arguments, *options, size=size)

    run("straight", 10)
    run("resumed", 3)
    # What a run leaves that is killed while it saves.
    (tmp_path / "resumed/.finetune-draft").mkdir()
    (tmp_path / "resumed/.finetune-draft/model.safetensors").write_text("half")
    run("resumed", 10)
    assert sorted(os.listdir(tmp_path / "resumed")) == ["latest", "step-10"]
    resumed = weights(tmp_path / "resumed")
    for name, value in weights(tmp_path / "straight").items():
        assert torch.equal(resumed[name], value), name
        assert value.dtype == torch.float32 or "layers" not in name

    ids = AutoTokenizer.from_pretrained(tmp_path / "resumed/latest")(TEXT, return_tensors="pt")
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder)(ids.input_ids, labels=ids.input_ids).loss
        for folder in (model, tmp_path / "resumed/latest")
    )
    assert after < (0.9 if "--lora" in options else 0.6) * before


def test_finetune_on_two_ranks_is_one_rank_with_twice_the_batch(tmp_path):
    model = save_model(tmp_path / "model", "mixtral", TEMPLATE, max_position_embeddings=512)
    options = ("--steps", 3, "--sequence-length", 200)
    finetune(model, CHATS, tmp_path / "one", *options, "--batch-size", 2)
    finetune(model, CHATS, tmp_path / "two", *options, size=2)
    actual = weights(tmp_path / "two")
    for name, value in weights(tmp_path / "one").items():
        assert_close(actual[name], value, 1e-3, name)


def test_finetune_trains_only_what_is_asked_and_resumes_only_the_same_run(
    model, text, tmp_path, refusal
):
    finetune(model, text, tmp_path, "--steps", 2, "--only", r"layers\.1\.mlp\.experts")
    initial = load_file(model / "model.safetensors")
    changed = [name for name, value in weights(tmp_path).items() if (value != initial[name]).any()]
    assert changed and all("layers.1.mlp.experts" in name for name in changed)

    assert "holds a run with only" in refusal(model, text, tmp_path, "--steps", 3)
    text.write_text("Another text")
    only = ("--only", r"layers\.1\.mlp\.experts")
    assert "holds a run with text" in refusal(model, text, tmp_path, "--steps", 3, *only)
    assert "matches no parameter" in refusal(model, text, tmp_path / "new", "--only", "loom")
    assert "Pass --lora" in refusal(model, text, tmp_path / "new", "--quantize", "q8_0")
    with mock.patch.object(memory, "available", return_value=100_000):
        assert "needs at least" in refusal(model, text, tmp_path / "new")


@pytest.mark.parametrize("only", [".", "layers"])
def test_a_bf16_model_resumes_exactly_and_loads_with_all_that_it_learnt(
    model, text, tmp_path, only
):
    shutil.copytree(model, base := tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16").save_pretrained(base)
    for name, steps in (("straight", 4), ("resumed", 2), ("resumed", 4)):
        finetune(base, text, tmp_path / name, "--steps", steps, "--dtype", "auto", "--only", only)
    assert all(map(torch.equal, *(weights(tmp_path / n).values() for n in ("straight", "resumed"))))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "resumed/latest").dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"mesages": []}'),
        ("a.txt", '[\n {\n  "id": 1,\n  "messages": []\n }\n]'),
        ("a.txt", '{"conversations": []}'),
    ],
)
def test_chats_in_another_form_are_not_learnt_as_text(name, content, model, tmp_path, refusal):
    (tmp_path / name).write_text(content)
    assert "line 1: " in refusal(model, tmp_path / name, tmp_path / "out")


def test_chats_lower_the_held_out_loss_and_the_adapter_generates(model, tmp_path, capsys):
    finetune(model, CHATS, tmp_path, "--lora", 4, "--steps", 30, "--sequence-length", 200)
    first, last = map(float, re.findall(r"held-out loss ([\d.]+)", capsys.readouterr().out))
    assert last < 0.8 * first
    texts = []
    for name in (model, tmp_path / "latest"):
        assert cli.main(["generate", str(name), "Why?", "--max-new-tokens", "9"]) == 0
        texts.append(capsys.readouterr())
    assert texts[0].out != texts[1].out and "own code" not in texts[1].err


def chat(*contents):
    roles = ("user", "assistant") * len(contents)
    return json.dumps(
        {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]},
        ensure_ascii=False,
    )


def test_the_loss_is_on_the_replies_and_their_text_stays_text(model):
    tokenizer, line = AutoTokenizer.from_pretrained(model), chat("a</s>", "b \u2028</s>é", "c", "d")
    [[row]], _ = data.read_chats(tokenizer, CHATS, f"\n{line}\n", 200, "2026-01-01")
    assert tokenizer.decode(row.ids) == tokenizer.apply_chat_template(
        json.loads(line)["messages"], tokenize=False
    )
    assert tokenizer.decode(row.ids[row.labels >= 0]) == "b \u2028</s>é</s>d</s>"
    assert (row.ids == tokenizer.eos_token_id).sum() == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (chat("a", "b")[:-1], "Expecting"),
        ('{"text": "a"}', 'a list "messages"'),
        (chat("a"), "no reply"),
        (chat("a", None), "message 2 needs a string"),
        (chat("a", "b").replace("assistant", "gpt"), 'message 2 needs a "role"'),
        (chat("a" * 50, "b"), "no reply begins within 48 tokens"),
        (chat("a", "b").replace('"b"', 'null, "tool_calls": [{}]'), 'leaves out the "tool_calls"'),
        (chat("a", "b").replace('"b"', '"b", "weight": 0'), "no reply"),
    ],
)
def test_a_bad_line_is_named(line, message, model, text, tmp_path, refusal):
    text.write_text(f"{chat('a', 'b')}\n\n{line}\n")
    assert re.search(f"text.txt, line 3: .*{message}", refusal(model, text, tmp_path / "out"))


def test_a_template_sees_the_date_of_the_first_run(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = "{{ strftime_now('%Y') }}" + TEMPLATE
    [[row]], _ = data.read_chats(tokenizer, CHATS, chat("a", "b"), 200, "1999-01-01")
    assert tokenizer.decode(row.ids).startswith("1999")


def run_sft(*arguments):
    import datasets

    with mock.patch.object(datasets.config, "HF_DATASETS_CACHE", arguments[2].parent / "cache"):
        runpy.run_path(str(ROOT / "examples/sft.py"))["main"](*map(str, arguments))


@pytest.mark.parametrize("size", [1, 2])
def test_trl_trains_evaluates_saves_and_resumes(model, tmp_path, size):
    def run(output, steps):
        arguments = model, CHATS, tmp_path / output, steps
        if size > 1:
            ranks.run(size, ranks.as_under_torchrun, run_sft, *arguments)
        else:
            ranks.as_under_torchrun(0, 1, run_sft, *arguments)

    run("straight", 12)
    shutil.copytree(tmp_path / "straight/checkpoint-10", tmp_path / "resumed/checkpoint-10")
    run("resumed", 12)
    history = json.loads((tmp_path / "resumed/checkpoint-12/trainer_state.json").read_text())
    assert any("eval_loss" in each for each in history["log_history"])
    straight, resumed = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("straight", "resumed")
    )
    assert any("experts" in key for key in straight)
    for key, value in straight.items():
        assert value.dim() == 2 and value.any()
        assert_close(resumed[key], value, 1e-5, key)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "utf-16"),
        (TEXT.encode("utf-32"), "utf-32"),
        (TEXT.replace("\n", "\r").encode("cp1252"), "cp1252"),
    ],
    ids=["marked", "windows", "big-endian", "utf-32", "named"],
)
def test_finetune_reads_text_as_editors_save_it(content, encoding, text):
    text.write_bytes(content)
    assert data.read_text(text, encoding) == TEXT


def test_finetune_keeps_all_of_the_text_as_text(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = [each.ids for each in data.cut_text(tokenizer, "ab</s>c", 3)]
    assert tokenizer.batch_decode(rows) == ["ab<", "/s>", "s>c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"loom\ncaf\xe9", "byte 0xe9 in position 8.*--encoding"),
        ("loom".encode("utf-16"), "--encoding utf-16"),
        ("loom".encode("utf-16-le"), "NUL"),
        (b"", "too little text"),
        (b" \n\n ", "too little text"),
    ],
)
def test_finetune_names_what_is_wrong_with_a_file(content, message, model, text, tmp_path, refusal):
    text.write_bytes(content)
    assert re.search(message, refusal(model, text, tmp_path / "out"))
