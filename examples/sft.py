"""Trains a LoRA adapter with TRL's SFTTrainer, on one process or under torchrun.

    python examples/sft.py MODEL chats.jsonl OUTPUT [STEPS]

It evaluates and saves as it goes, and resumes from the last checkpoint in OUTPUT. It needs `trl`.
"""

import os
import sys

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import megaweave.hf


def main(name: str, chats: str, output: str, steps: str = "20") -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("gloo")
    arguments = SFTConfig(
        output,
        use_cpu=True,
        bf16=False,
        max_steps=int(steps),
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        per_device_train_batch_size=1,
        gradient_checkpointing=True,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
    )
    # torchrun leaves each rank one thread, and Megaweave's workers are PyTorch's threads.
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks_here))
    data = Dataset.from_json(chats).train_test_split(0.1, seed=0)
    trainer = SFTTrainer(
        megaweave.hf.load(name, dist.group.WORLD),
        arguments,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=megaweave.hf.load_tokenizer(name),
        peft_config=LoraConfig(
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        ),
    )
    trainer.train(get_last_checkpoint(output) if os.path.isdir(output) else None)
    trainer.save_model()


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
