"""`megaweave generate` and `chat`, on a small model and on a real one."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import megaweave.hf
from fused.chats import reply, save_chat_model, user
from hf.saved import real_model, save_model
from megaweave import cli
from megaweave.cli import _text_generation, _topology
from megaweave.cli._text_generation import Printer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


def command(*arguments):
    return cli.main([*map(str, arguments)])


def test_generate_prints_stock_text_and_its_speed(folder, capsys):
    arguments = ("generate", folder, "Warp", "and weft", "--max-new-tokens", 5, "--raw")
    assert command(*arguments, "--stock") == 0
    expected = capsys.readouterr().out
    assert command(*arguments) == 0
    printed = capsys.readouterr()
    assert printed.out == expected and "own code" not in printed.err
    assert re.search(r"prefill: 8 tokens, [\d.]+ tokens/s; decode: 4 tokens, [\d.]+ ", printed.err)


@pytest.mark.parametrize(
    ("family", "prompt", "status", "message"),
    [
        ("jetmoe", "Warp", 1, "JetMoeForCausalLM has no experts"),
        ("olmoe", "", 1, "has no tokens"),
        ("olmoe", "w" * 128, 1, "has 128 tokens, and the model's context has 128"),
        ("olmoe", "w" * 126, 0, "decode: 1 tokens"),
        ("phimoe", "Warp", 0, "no graph for PhimoeForCausalLM"),
    ],
)
def test_generate_says_what_is_the_matter(family, prompt, status, message, tmp_path, capsys):
    assert command("generate", save_model(tmp_path, family), prompt) == status
    assert message in capsys.readouterr().err


def test_generate_names_what_a_path_lacks(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("run/latest").mkdir(parents=True)
    Path("link").symlink_to("step-4")
    shutil.copytree(folder, "weights", ignore=shutil.ignore_patterns("token*"))
    for path, message in (
        ("run", "The newest is run/latest"),
        ("link", "link is a link to step-4, which is missing"),
        ("weights", "weights has no tokenizer"),
        ("run/last", "run/last is no file or folder here"),
    ):
        assert cli.main(["generate", path, "Warp"]) == 1
        assert message in capsys.readouterr().err


def test_a_chat_remembers_its_turns_and_computes_only_what_is_new(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Warp\n\nand weft\n"))
    assert command("chat", folder, "--max-new-tokens", 12) == 0
    printed = capsys.readouterr()
    # Random bytes may end in half a character, which is not printed.
    first = reply(folder, [user("Warp")], 12).rstrip("\ufffd")
    turns = [user("Warp"), {"role": "assistant", "content": first}, user("and weft")]
    assert printed.out == f"{first}\n{reply(folder, turns, 12).rstrip(chr(0xFFFD))}\n"
    lengths = [int(each) for each in re.findall(r"prefill: (\d+)", printed.err)]
    assert lengths[1] <= len(first.encode()) + len("_user: and weft_assistant: ")


def test_a_character_of_several_tokens_is_printed_whole(folder, capsys):
    tokenizer = megaweave.hf.load_tokenizer(folder)
    printer, pieces = Printer(tokenizer), []
    for token in [0, *tokenizer.encode("é織🧶")]:
        printer.put(torch.tensor([token]))
        pieces.append(capsys.readouterr().out)
    assert [*filter(None, pieces)] == ["é", "織", "🧶"]


def test_a_chat_on_ranks_samples_what_one_process_does(folder, monkeypatch, capsys):
    def chat(*options):
        torch.manual_seed(0)
        monkeypatch.setattr(sys, "stdin", io.StringIO("Warp\nand weft\n/clear\nLoom\n"))
        assert command("chat", folder, "--max-new-tokens", 9, "--temperature", 3, *options) == 0
        return capsys.readouterr().out

    cpus = os.sched_getaffinity(0)
    assert chat("--ranks", 3) == chat("--ranks", 1)
    assert os.sched_getaffinity(0) == cpus and not dist.is_initialized()


@pytest.mark.parametrize(("family", "ranks"), [("olmoe", 2), ("phimoe", 1)])
def test_the_default_is_a_rank_on_each_node(family, ranks, tmp_path, monkeypatch):
    cpus = sorted(os.sched_getaffinity(0))
    nodes, seen = [{cpus[-1]}, {cpus[0]}], []
    monkeypatch.setattr(_topology, "count_nodes", lambda: 2)
    monkeypatch.setattr(_topology, "cpus_of", lambda rank, _: nodes[rank])

    def look(model, *_):
        if ranks == 2:
            with pytest.raises(ValueError, match="only generates"):
                model(torch.ones(1, 1).long())
        seen.extend(os.sched_getaffinity(pid) for pid in [os.getpid(), *followers(os.getpid())])

    monkeypatch.setattr(_text_generation, "_answer", look)
    assert command("generate", save_model(tmp_path, family), "Warp") == 0
    assert seen == (nodes if ranks == 2 else [{*cpus}])


def test_the_ranks_share_this_machine_out():
    shares = [_topology.cpus_of(rank, 2) for rank in range(2)]
    assert shares[0] | shares[1] == os.sched_getaffinity(0) and _topology.count_nodes() >= 1
    assert not shares[0] & shares[1] or len(os.sched_getaffinity(0)) == 1


def followers(parent):
    files = Path(f"/proc/{parent}/task").glob("*/children")
    children = [int(each) for file in files for each in file.read_text().split()]
    return [pid for pid in children if b"cli._ranks" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def test_a_rank_that_dies_ends_the_command_with_its_name(folder):
    arguments = ["-m", "megaweave", "chat", folder, "--ranks", "2", "--max-new-tokens", "1"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *arguments], **pipes, bufsize=0) as chat:
        chat.stdin.write(b"Warp\n")
        chat.stdout.readline()
        os.kill(*followers(chat.pid), signal.SIGKILL)
        assert chat.wait(30) == 1
        assert b"rank 1 has died of SIGKILL" in chat.stderr.read()


@pytest.mark.real
def test_a_real_model_under_torchrun_writes_stock_text(capsys):
    prompts = ("What is the capital of France? Answer in one word.", "Why is the sky blue?")
    arguments = ["generate", real_model(), *prompts, "--dtype", "float32", "--max-new-tokens", "8"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    result = subprocess.run(
        [*torchrun, *meeting, "--local-addr", "127.0.0.1", "-m", "megaweave", *arguments],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert command(*arguments, "--stock") == 0
    assert result.stdout == capsys.readouterr().out
    assert "Paris" in result.stdout and "own code" not in result.stderr
    assert result.stderr.count("tokens/s") == 4


QUANTIZE = """
import re, sys, megaweave.hf, transformers.models.granitemoe.modeling_granitemoe
def memory(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
tokenizer = megaweave.hf.load_tokenizer(sys.argv[1])
before = memory("VmRSS")
model = megaweave.hf.load(sys.argv[1], quantize="q4_0")
ids = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=3)
size = sum(each.nbytes for each in model.parameters())
print((memory("VmHWM") - before) / size, tokenizer.decode(ids[0]))
"""


@pytest.mark.real
def test_a_real_model_quantised_as_it_loads_takes_little_more_than_its_size():
    printed = subprocess.check_output([sys.executable, "-c", QUANTIZE, real_model()], text=True)
    assert "Paris" in printed and float(printed.split()[0]) <= 1.2, printed
