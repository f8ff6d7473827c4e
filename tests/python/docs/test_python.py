"""The manual's Python and its commands run as they are written.

A small model stands in for the real one, in a folder of the real one's name. Commands run in this
process, or on the tests' ranks, which saves importing PyTorch for each.
"""

import contextlib
import glob
import io
import os
import re
import runpy
import shlex
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megaweave.hf
from hf.models import small_model, tokens
from hf.saved import REAL_MODEL, TEMPLATE, TEXT, save_model
from megaweave import MegaMoe, cli
from support import ranks
from support.threads import one_thread  # noqa: F401

from .pages import ROOT, blocks, execute, read

# Appended to a command's arguments, where they override the manual's.
BRIEFLY = {"finetune": ["--steps", "2", "--only", "layers"]}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_model(
        tmp_path_factory.mktemp("model"),
        "granitemoe",
        TEMPLATE,
        intermediate_size=32,
        max_position_embeddings=512,
    )


@pytest.fixture(autouse=True)
def folder(model_folder, tmp_path, monkeypatch):
    (tmp_path / REAL_MODEL).parent.mkdir()
    (tmp_path / REAL_MODEL).symlink_to(model_folder)
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


def run_page(page, **names):
    for code in blocks(page, "python"):
        execute(page, code, names)
    return names


def as_rank(rank, size, folder, function, *arguments):
    """Calls `function` as torchrun's rank would be, but in a group that exists and stays."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return ranks.as_under_torchrun(rank, size, function, *arguments)
    finally:
        os.chdir(before)


def on_two_ranks(function, *arguments):
    return ranks.run(2, as_rank, os.getcwd(), function, *arguments)


def run_example(*arguments):
    with mock.patch("sys.argv", [*arguments]):
        runpy.run_path(arguments[0], run_name="__main__")


def run_main(arguments):
    return cli.main([*arguments, *BRIEFLY.get(arguments[0], ())])


def run_command(line):
    """Returns what a `megaweave` command prints."""
    words = shlex.split(line.partition(" | ")[0], comments=True)
    match [found for word in words for found in sorted(glob.glob(word)) or [word]]:
        case ["torchrun", "--standalone", "--nproc-per-node", "2", "-m", "megaweave", *arguments]:
            assert on_two_ranks(run_main, arguments) == [0, 0], line
        case ["torchrun", "--standalone", "--nproc-per-node", "2", *example]:
            on_two_ranks(run_example, *example)
        case ["python", *example]:
            run_example(*example)
        case ["megaweave", *arguments]:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                assert run_main(arguments) == ("diff" in arguments), line
            return printed.getvalue()
        case _:
            pytest.fail(f"the test cannot run {line!r}")
    return ""


def run_commands(code):
    code = code.replace(f"MODEL={REAL_MODEL}\n", "").replace("$MODEL", REAL_MODEL)
    return [run_command(line) for line in code.replace("\\\n", "").splitlines()]


def test_the_readme(capsys, monkeypatch):
    assert megaweave.hf.path_of(run_page("README.md")["model"]).is_fused
    assert capsys.readouterr().out.startswith("The capital of France is")
    # The rest installs and builds, as CI and the tests of installation do.
    first, examples, _ = blocks("README.md", "sh")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    run_commands(first.splitlines()[-1] + "\n" + examples)
    assert capsys.readouterr().err.count("prefill: ") == 2


def test_models(capsys):
    run_page("docs/models.md", name=REAL_MODEL)
    assert capsys.readouterr().out == "one launch a step\n"


def test_quantised():
    assert run_page("docs/quantised.md")["x"].grad.any()


def test_experts():
    names = run_page("docs/experts.md")
    assert all(each.any() for each in (names["gate_up"].grad, *names["buffers"]))


def test_mhc():
    assert run_page("docs/mhc.md")["boundaries"][0].phi.grad.any()


def test_hypermulticore():
    names = run_page("docs/hypermulticore.md")
    assert (names["y"].shape, names["y"].dtype) == (names["x"].shape, torch.bfloat16)


def test_shmem(capsys):
    run_page("docs/shmem.md")
    assert capsys.readouterr().out == "rank 0 got 0.0\n"


def train_a_block(code):
    torch.manual_seed(0)
    model = MegaMoe(16, 8, 4, 2, dist.group.WORLD)
    loss = model(torch.randn(3 + dist.get_rank(), 16)).sum()
    names = {"torch": torch, "megaweave": megaweave, "group": dist.group.WORLD}
    execute("docs/gate.md", code, {**names, "model": model, "loss": loss})
    return model.gate.weight.grad.tolist()


def test_gate():
    first, sharded, adopting, in_place = blocks("docs/gate.md", "python")
    names = {"model": small_model("qwen3_moe")}
    execute("docs/gate.md", first + adopting + in_place, names)
    assert names["y"].shape == (4, 16, 1024)
    assert names["layer"].gate.weight is names["block"].gate.weight
    assert len(set(map(str, on_two_ranks(train_a_block, sharded)))) == 1


def shard_and_train():
    mine = tokens(1, 5, seed=dist.get_rank())
    given = {"inputs_of_this_rank": {"input_ids": mine}, "batches_of_this_rank": [mine]}
    names = run_page(
        "docs/transformers.md", name=REAL_MODEL, os=os, torch=torch, dist=dist, **given
    )
    return names["tokens"].shape[1]


def test_finetuning():
    run_commands(*blocks("docs/finetuning.md", "sh"))
    assert Path("tuned/latest/model.safetensors").exists()
    assert Path("weaver/latest/adapter_model.safetensors").exists()
    run_page("docs/finetuning.md", name=REAL_MODEL, batch=tokens(1, 5))
    assert Path("adapter/adapter_model.safetensors").exists()


def test_transformers():
    assert min(on_two_ranks(shard_and_train)) > 5
    assert Path("tuned/model.safetensors").exists()


def load_and_expand():
    names = run_page("docs/codegen.md", checkpoint=REAL_MODEL, dist=dist, function=textwrap.indent)
    assert "indent" in names["text"]
    return names["model"](tokens(1, 4)).logits.tolist()


def test_codegen():
    run_commands(*blocks("docs/codegen.md", "sh"))
    first, second = on_two_ranks(load_and_expand)
    assert first == second


def test_the_graph_in_the_tutorial(capsys):
    assert run_page("docs/graphs.md")["y"].shape == (5, 7, 256)
    assert "layer 0/experts/gate_up" in capsys.readouterr().out


def test_the_plan_in_the_tutorial():
    text, drawing = run_commands(blocks("docs/graphs.md", "sh")[-1])
    [excerpt] = blocks("docs/graphs.md", "")
    assert excerpt in text
    assert drawing.startswith("digraph")


def test_diagnostics():
    model = small_model("qwen3_moe", num_hidden_layers=1)
    given = {"tokens": tokens(1, 4), "batches": [tokens(1, 2)] * 21, "train": model, "rank": 0}
    assert run_page("docs/diagnostics.md", model=model, **given)["piece"].values() is not None
    assert len(glob.glob("rank0-step*.json.gz")) == 1


def test_the_hunts_find_what_the_page_says():
    page = "docs/diagnostics.md"
    printed = "".join(run_command(line) for line in re.findall(r"(?m)^\$ (.*)", read(page)))
    # These processes have made layers before.
    printed = re.sub(r'"experts \d+"', '"experts 0"', printed)
    # Not the times, nor values whose last bits depend on the instruction set.
    findings = re.findall(r"(?m)^First .*?column \d+|48.9% of the flops", read(page))
    assert len(findings) == 5
    assert not [finding for finding in findings if finding not in printed]
