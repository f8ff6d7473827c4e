"""Trainer and accelerate train, save and resume a sharded model as they would a whole one."""

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from hf.models import small_model, tokens
from support import ranks

from .subjects import KINDS, assert_same_state, sharded_model, stock_model, whole

BATCH = 6
DATA = [{"input_ids": row, "labels": row} for row in tokens(4 * BATCH, 9)]


def fit(model, rank, size, folder, resume=None):
    with ranks.as_torchrun(rank, size):
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=4,
            save_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            learning_rate=0.01,
            adam_epsilon=1e-4,
            per_device_train_batch_size=BATCH // size,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:5])
        trainer.train(resume and str(resume))
        trainer.save_model(folder / "final")
    return whole(model.state_dict())


def fits(rank, size, kind, generated, folder, resume=None):
    return fit(sharded_model(kind, generated), rank, size, folder, resume)


@pytest.mark.parametrize(("kind", "size"), [("hook", 2), ("block", 2), ("generated", 3)])
def test_trainer_matches_one_process_and_resumes(kind, size, generated, tmp_path):
    def run(size, name, resume=None):
        return ranks.run(size, fits, kind, generated, tmp_path / name, resume)[-1]

    expected = fit(stock_model(), 0, 1, tmp_path / "stock")
    straight, checkpoint = run(size, "straight"), tmp_path / "straight/checkpoint-2"
    assert_same_state(straight, expected, 1e-4)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "straight/final")
    assert_same_state(saved.state_dict(), straight)
    assert_same_state(run(size, "resumed", checkpoint), straight, 1e-6)
    assert_same_state(run(5 - size, "moved", checkpoint), expected, 1e-4)


def test_trainer_resumes_the_experts_on_one_rank(tmp_path):
    expected = fit(small_model("mixtral"), 0, 1, tmp_path)
    resumed = fit(small_model("mixtral"), 0, 1, tmp_path / "resumed", tmp_path / "checkpoint-2")
    assert_same_state(resumed, expected)
    fit(small_model("mixtral", "eager"), 0, 1, tmp_path / "stock")
    with pytest.raises(ValueError, match="Trainer would resume without"):
        fit(small_model("mixtral"), 0, 1, tmp_path / "other", tmp_path / "stock/checkpoint-2")


def accelerates(rank, size, kind, generated, folder, steps):
    with ranks.as_torchrun(rank, size):
        accelerator = Accelerator(cpu=True)
        model = sharded_model(kind, generated) if size > 1 else stock_model()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        model, optimizer = accelerator.prepare(model, optimizer)
        if steps[0]:
            accelerator.load_state(folder / "state")
        for step in steps:
            batch = tokens(BATCH, 9, step).chunk(size)[rank]
            accelerator.backward(model(batch, labels=batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(folder / "state")
        accelerator.save_model(model, folder / "model")
        return accelerator.get_state_dict(model)


@pytest.mark.parametrize("kind", KINDS)
def test_accelerate_matches_one_process_and_resumes_on_other_ranks(kind, generated, tmp_path):
    expected = accelerates(0, 1, kind, generated, tmp_path / "stock", range(4))
    ranks.run(2, accelerates, kind, generated, tmp_path, range(2))
    for state in ranks.run(3, accelerates, kind, generated, tmp_path, range(2, 4)):
        assert_same_state(state, expected, 1e-4)
        assert_same_state(load_file(tmp_path / "model/model.safetensors"), state)
