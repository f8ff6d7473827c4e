"""What `megaweave finetune` leaves in its output folder, also when it is stopped."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from finetune.runs import arguments_of, finetune, weights
from megaweave import cli
from megaweave.cli._tuning import data
from megaweave.cli._tuning.checkpoints import claiming
from megaweave.cli._tuning.stops import deferring_stops
from support import ranks

# Version 0.1.0 wrote them on two ranks: a checkpoint, and the weights of a run that went on.
SAMPLES = Path(__file__).with_name("samples")


def test_a_checkpoint_of_0_1_0_goes_on_as_it_did_there(text, tmp_path):
    model, output = tmp_path / "model", tmp_path / "out"
    shutil.copytree(SAMPLES / "step-2", model, ignore=shutil.ignore_patterns("*.safetensors"))
    file = shutil.copytree(SAMPLES / "step-2", output / "step-2") / "finetune.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model": str(model)}))
    (output / "latest").symlink_to("step-2")
    finetune(model, text, output, "--steps", 4, "--only", "layers", size=2)
    torch.testing.assert_close(weights(output), load_file(SAMPLES / "step-4.safetensors"))


def test_a_checkpoint_of_the_first_version_resumes_exactly(model, text, tmp_path):
    finetune(model, text, tmp_path / "straight", "--steps", 4, "--held-out", 0)
    finetune(model, text, tmp_path / "old", "--steps", 2, "--held-out", 0)
    file = tmp_path / "old/latest/finetune.json"
    kept = "step batch_size sequence_length learning_rate max_norm only dtype seed model ranks text"
    file.write_text(json.dumps({key: json.loads(file.read_text())[key] for key in kept.split()}))
    finetune(model, text, tmp_path / "old", "--steps", 4)
    assert all(map(torch.equal, *(weights(tmp_path / n).values() for n in ("straight", "old"))))


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_copy_without_the_link_resumes(model, text, tmp_path, is_lost):
    finetune(model, text, tmp_path / "straight", "--steps", 4)
    finetune(model, text, tmp_path / "first", "--steps", 2)
    shutil.copytree(tmp_path / "first", tmp_path / "copy", ignore=lambda *_: ["latest"] * is_lost)
    with mock.patch.object(data, "draw", wraps=data.draw) as draw:
        finetune(f"{model}/", text, tmp_path / "copy", "--steps", 4, "--save-every", 1)
    assert draw.call_count == 2 and (tmp_path / "copy/latest").is_symlink()
    assert all(map(torch.equal, *(weights(tmp_path / n).values() for n in ("straight", "copy"))))


def signalled_in_step_2(number, arguments):
    """Only the last rank gets the signal."""
    draw = data.draw

    def signalling(sequences, first, count, seed):
        if first == count and dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(number)
        return draw(sequences, first, count, seed)

    with mock.patch.object(data, "draw", signalling):
        return cli.main(arguments)


@pytest.mark.parametrize(("size", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_stopped_run_saves_its_last_step(model, text, tmp_path, size, number):
    def arguments(output):
        return model, text, tmp_path / output, "--steps", 4, "--lora", 4, "--keep-checkpoints"

    stop = signalled_in_step_2, number, arguments_of(*arguments("stopped"))
    assert ranks.run(size, ranks.as_under_torchrun, *stop) == [130] * size
    for output in ("stopped", "straight"):
        finetune(*arguments(output), size=size)
    assert listed(tmp_path / "stopped") == ["latest", "step-2", "step-4"]
    for name, value in weights(tmp_path / "straight").items():
        assert torch.equal(weights(tmp_path / "stopped")[name], value), name


@pytest.mark.parametrize("options", [(), ("--lora", 4)])
def test_a_run_whose_output_is_closed_saves(model, text, tmp_path, options):
    draw, (reader, writer) = data.draw, os.pipe()

    def closing(sequences, first, count, seed):
        if first == count:
            os.close(reader)
            print("to nobody", file=sys.stderr)
        return draw(sequences, first, count, seed)

    with (
        open(writer, "w", buffering=1) as pipe,
        contextlib.redirect_stdout(pipe),
        contextlib.redirect_stderr(pipe),
        mock.patch.object(data, "draw", closing),
    ):
        assert cli.main(arguments_of(model, text, tmp_path / "out", *options)) == 130
    assert listed(tmp_path / "out") == ["latest", "step-2"] and weights(tmp_path / "out")


@pytest.mark.parametrize(
    ("under_torchrun", "second", "ends"),
    [
        (False, signal.SIGINT, True),
        (False, signal.SIGTERM, False),
        (True, signal.SIGTERM, True),
        (True, signal.SIGHUP, False),
    ],
)
def test_only_a_second_ctrl_c_ends_a_run_at_once(under_torchrun, second, ends):
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, second):
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        run = {"TORCHELASTIC_RUN_ID": "loom"} if under_torchrun else {}
        stack.enter_context(mock.patch.dict(os.environ, run))
        stops = stack.enter_context(deferring_stops())
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt) if ends else contextlib.nullcontext():
            signal.raise_signal(second)
    assert stops == [signal.SIGINT, second][: 2 - ends]


def listed(folder):
    return sorted(os.listdir(folder))


def test_a_run_does_not_begin_anew_because_its_checkpoint_was_moved(model, text, tmp_path, refusal):
    output = tmp_path / "out"
    finetune(model, text, output, "--steps", 2)
    (output / "step-2").rename(tmp_path / "away")
    assert "link to step-2, which is missing" in refusal(model, text, output, "--steps", 2)
    (output / "latest").unlink()
    finetune(model, text, output, "--steps", 2)
    assert listed(output / "latest") == listed(tmp_path / "away")


def test_a_folder_of_the_user_is_left_as_it_is(model, text, tmp_path):
    output = tmp_path / "out"
    base = shutil.copytree(model, output / "step-1")
    finetune(base, text, output, "--steps", 2, "--save-every", 1)
    assert listed(output) == ["latest", "step-1", "step-2"]
    assert listed(base) == listed(model)
    assert all(file.read_bytes() == (base / file.name).read_bytes() for file in model.iterdir())


def test_a_file_that_the_user_has_added_outlasts_its_checkpoint(model, text, tmp_path):
    output = tmp_path / "out"
    finetune(model, text, output, "--steps", 1)
    (output / "latest/scores.txt").write_text("0.9")
    finetune(model, text, output, "--steps", 2)
    assert listed(output / "step-1") == ["scores.txt"]


@pytest.mark.parametrize("name", ["step-1", "step-1-best", "step-1.2"])
def test_a_checkpoint_that_was_kept_or_renamed_stays(model, text, tmp_path, name):
    output = tmp_path / "out"
    finetune(model, text, output, "--steps", 1, *["--keep-checkpoints"] * (name == "step-1"))
    files = listed((output / "step-1").rename(output / name))
    (output / "latest").unlink()
    (output / "latest").symlink_to(name)
    finetune(model, text, output, "--steps", 3, "--save-every", 1)
    assert listed(output) == ["latest", name, "step-3"] and listed(output / name) == files


def test_a_read_only_checkpoint_stays(model, text, tmp_path):
    output = tmp_path / "out"
    finetune(model, text, output, "--steps", 1)
    (output / "step-1").chmod(0o555)
    finetune(model, text, output, "--steps", 2)
    assert listed(output / "step-1") == listed(output / "step-2")


def test_a_model_card_is_carried_on(model, text, tmp_path):
    finetune(model, text, tmp_path, "--lora", 4, "--steps", 1)
    (tmp_path / "latest/README.md").write_text("Woven by hand")
    finetune(model, text, tmp_path, "--lora", 4, "--steps", 3, "--save-every", 1)
    assert (tmp_path / "step-3/README.md").read_text() == "Woven by hand"


def test_a_checkpoint_stays_while_a_link_leads_to_it(model, text, tmp_path):
    finetune(model, text, tmp_path, "--steps", 1)
    (tmp_path / "latest").rename(tmp_path / "best")
    finetune(model, text, tmp_path, "--steps", 2)
    assert listed(tmp_path / "best") == listed(tmp_path / "step-2")


def test_a_file_that_is_edited_during_the_run_stays(model, text, tmp_path):
    draw = data.draw

    def editing(sequences, first, count, seed):
        if first == count:
            (tmp_path / "latest/chat_template.jinja").write_text("Woven by hand")
        return draw(sequences, first, count, seed)

    with mock.patch.object(data, "draw", editing):
        finetune(model, text, tmp_path, "--steps", 2, "--save-every", 1)
    assert listed(tmp_path / "step-1") == ["chat_template.jinja"]
    assert (tmp_path / "step-1/chat_template.jinja").read_text() == "Woven by hand"


@pytest.mark.parametrize("name", ["base/latest", "base/latest/", "link"])
def test_an_adapter_stays_with_its_base_when_that_moves_on(model, text, tmp_path, name):
    def adapt(output, steps):
        finetune(f"{tmp_path}/{name}", text, tmp_path / output, "--lora", 4, "--steps", steps)

    finetune(model, text, tmp_path / "base", "--steps", 1)
    (tmp_path / "link").symlink_to("base/latest")
    adapt("straight", 2)
    adapt("adapter", 1)
    finetune(model, text, tmp_path / "base", "--steps", 2)
    adapt("adapter", 2)
    straight, resumed = (weights(tmp_path / each).values() for each in ("straight", "adapter"))
    assert all(map(torch.equal, straight, resumed))
    config = json.loads((tmp_path / "adapter/latest/adapter_config.json").read_text())
    assert config["base_model_name_or_path"].endswith("base/step-1")


def test_an_adapter_does_not_go_on_with_other_weights(model, text, tmp_path, refusal):
    base = shutil.copytree(model, tmp_path / "base")
    finetune(base, text, tmp_path / "adapter", "--lora", 4, "--steps", 1)
    finetune(model, text, tmp_path / "tuned", "--steps", 1)
    shutil.copy(tmp_path / "tuned/latest/model.safetensors", base)
    assert "no longer holds" in refusal(base, text, tmp_path / "adapter", "--lora", 4)
    # Here `latest` is a folder, which the next checkpoint would take the place of.
    copy = shutil.copytree(tmp_path / "tuned", tmp_path / "copy")
    assert "rename that" in refusal(copy / "latest", text, tmp_path / "other", "--lora", 4)


def test_a_failed_save_leaves_the_checkpoint_before_and_no_draft(model, text, tmp_path, refusal):
    output = tmp_path / "out"
    finetune(model, text, output, "--steps", 1)
    with mock.patch.object(torch, "save", side_effect=Exception("no space")):
        assert f"step 2 in {output}: no space" in refusal(model, text, output, "--steps", 2)
    assert listed(output) == ["latest", "step-1"]


def test_a_run_whose_log_is_full_saves_and_says_so(model, text, tmp_path, refusal):
    with open("/dev/full", "w") as log, contextlib.redirect_stdout(log):
        arguments = model, text, tmp_path / "out", "--steps", 2
        assert "cannot write to /dev/full: No space" in refusal(*arguments)
    assert listed(tmp_path / "out") == ["latest", "step-1"]


def test_a_run_does_not_save_where_its_folder_was(model, text, tmp_path, refusal):
    output, draw = tmp_path / "out", data.draw

    def moving(*arguments):
        output.rename(tmp_path / "old")
        output.mkdir()
        return draw(*arguments)

    with mock.patch.object(data, "draw", moving):
        assert "was moved during the run" in refusal(model, text, output, "--steps", 1)
    assert not listed(output)


def test_a_damaged_or_missing_file_is_named(model, text, tmp_path, refusal):
    finetune(model, text, tmp_path, "--lora", 4, "--steps", 1)
    (tmp_path / "latest/optimizer-0.pt").write_text("")
    assert "optimizer-0.pt is damaged" in refusal(model, text, tmp_path, "--lora", 4)
    (tmp_path / "latest/adapter_model.safetensors").unlink()
    assert "adapter_model.safetensors is missing" in refusal(model, text, tmp_path, "--lora", 4)


def test_a_second_run_in_the_folder_is_refused(model, text, tmp_path, refusal):
    with claiming(tmp_path / "out", 0):
        assert "another run is using" in refusal(model, text, tmp_path / "out")


@pytest.mark.parametrize("content", ["", "[]"])
def test_a_damaged_checkpoint_is_named(model, text, tmp_path, refusal, content):
    (tmp_path / "step-4").mkdir()
    (tmp_path / "step-4/finetune.json").write_text(content)
    assert "step-4 has " in refusal(model, text, tmp_path)
