"""Generates text greedily with a transformers MoE model whose experts run on Megaweave.

    python examples/generate.py ibm-granite/granite-3.1-1b-a400m-instruct "Why is the sky blue?"
    torchrun --standalone --nproc-per-node 2 examples/generate.py MODEL "One prompt" "Another"

Under torchrun each rank loads only its own experts, and the prompts are dealt out to the ranks.
The text goes to standard output, and the speed to standard error.
"""

import argparse
import sys
import time
from typing import Any

import common
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import BaseStreamer

import megaweave.hf


class Stopwatch(BaseStreamer):
    """Notes when generate hands over the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def report(self, prompt_tokens: int) -> str:
        start, first, *rest = self.times
        report = f"prefill: {prompt_tokens} tokens, {prompt_tokens / (first - start):.1f} tokens/s"
        if rest:
            report += f"; decode: {len(rest)} tokens, {len(rest) / (rest[-1] - first):.1f} tokens/s"
        return report


def encode(tokenizer: Any, prompt: str, raw: bool) -> Any:
    if raw or not tokenizer.chat_template:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    else:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    if inputs["input_ids"].numel() == 0:
        raise ValueError(f"the prompt {prompt!r} has no tokens")
    return inputs


def generate(options: argparse.Namespace, group: dist.ProcessGroup | None) -> None:
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompts = [encode(tokenizer, prompt, options.raw) for prompt in options.prompts]
    if options.stock:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    else:
        model = megaweave.hf.load_sharded(options.model, group, dtype=options.dtype)

    for first in range(0, len(prompts), ranks):
        # A rank without a prompt of its own must still serve its experts, so it repeats one.
        turn = prompts[first : first + ranks]
        inputs = turn[rank % len(turn)]
        length = inputs["input_ids"].shape[1]
        stopwatch = Stopwatch()
        tokens = model.generate(
            **inputs, max_new_tokens=options.max_new_tokens, do_sample=False, streamer=stopwatch
        )
        text = tokenizer.decode(
            tokens[0, length:], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        results = [(text, stopwatch.report(length))] * ranks
        if group:
            dist.all_gather_object(results, results[rank], group=group)
        if rank == 0:
            for text, speed in results[: len(turn)]:
                print(text, flush=True)
                print(speed, file=sys.stderr)


if __name__ == "__main__":
    parser = common.parser(__doc__, dtype="auto")
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument(
        "--max-new-tokens", type=common.positive, default=64, help="(default: %(default)s)"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--stock", action="store_true", help="use transformers' own experts")
    common.run(generate, parser.parse_args())
