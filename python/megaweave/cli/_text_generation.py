"""What `megaweave generate` and `megaweave chat` do."""

import argparse
import contextlib
import importlib
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.generation.streamers import BaseStreamer

from megaweave import hf
from megaweave.cli import _job, _ranks
from megaweave.hf._fuse import CACHE, context_of


class Stopwatch(BaseStreamer):
    """Notes when generate hands over the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def report(self, prompt_tokens: int) -> str:
        start, first, *rest = self.times
        report = f"prefill: {prompt_tokens} tokens, {prompt_tokens / (first - start):.1f} tokens/s"
        if rest:
            report += f"; decode: {len(rest)} tokens, {len(rest) / (rest[-1] - first):.1f} tokens/s"
        return report


class Printer(Stopwatch):
    """Also prints each character as soon as all its bytes have come."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self.tokenizer, self.text = tokenizer.backend_tokenizer, ""
        self.stream = DecodeStream(skip_special_tokens=True)

    def put(self, value: Any) -> None:
        for token in value.flatten().tolist() if self.times else ():
            piece = self.stream.step(self.tokenizer, token) or ""
            self.text += piece
            print(piece, end="", flush=True)
        super().put(value)


def _apply_template(tokenizer: Any, messages: list[dict[str, str]]) -> Any:
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses this: {error}") from None


def _encode(tokenizer: Any, prompt: str, raw: bool) -> Any:
    prompt.encode()  # It raises for bytes that were no text in the locale.
    if raw or not tokenizer.chat_template:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    else:
        inputs = _apply_template(tokenizer, [{"role": "user", "content": prompt}])
    if inputs["input_ids"].numel() == 0:
        raise ValueError(f"the prompt {prompt!r} has no tokens")
    return inputs


def _room(model: Any, length: int, wanted: int) -> int:
    """The new tokens that fit the model's context."""
    if length >= (context := context_of(model.config)):
        raise ValueError(f"the prompt has {length} tokens, and the model's context has {context}")
    return min(wanted, context - length)


def generate(options: argparse.Namespace, group: _job.Group) -> None:
    tokenizer = hf.load_tokenizer(options.model)
    prompts = [_encode(tokenizer, prompt, options.raw) for prompt in options.prompts]
    with contextlib.ExitStack() as stack:
        model: Any
        if options.stock:
            model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
        elif group:
            model = _job.load_model(options, group)
        else:
            model = stack.enter_context(_ranks.loaded(options))
        _answer(model, tokenizer, prompts, options, group)


def _answer(
    model: Any, tokenizer: Any, prompts: list[Any], options: argparse.Namespace, group: _job.Group
) -> None:
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    if rank == 0 and not options.stock:
        _job.report_path(model)
    rooms = [_room(model, each["input_ids"].shape[1], options.max_new_tokens) for each in prompts]

    for first in range(0, len(prompts), ranks):
        # A rank without a prompt of its own must still serve its experts, so it repeats one.
        count = min(ranks, len(prompts) - first)
        own = first + rank % count
        length, stopwatch = prompts[own]["input_ids"].shape[1], Stopwatch()
        tokens = model.generate(
            **prompts[own],
            max_new_tokens=rooms[own],
            do_sample=False,
            num_beams=1,
            streamer=stopwatch,
        )
        text = tokenizer.decode(
            tokens[0, length:], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        results = [(text, stopwatch.report(length))] * ranks
        if group:
            dist.all_gather_object(results, results[rank], group=group)
        if rank == 0:
            for text, speed in results[:count]:
                print(text, flush=True)
                print(speed, file=sys.stderr)


class Conversation:
    """Each turn computes only the tokens that the cache does not hold yet."""

    def __init__(self, model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.clear()

    def clear(self) -> None:
        system = self.options.system
        self.messages = [{"role": "system", "content": system}] if system else []
        self.cached: tuple[Any, torch.Tensor] | None = None

    def _cache_for(self, ids: torch.Tensor) -> Any:
        """Only the cache of a fused model is sure to allow cropping."""
        if self.cached is None:
            return DynamicCache() if hf.path_of(self.model).is_fused else None
        (cache, held), self.cached = self.cached, None
        length = min(cache.get_seq_length(), len(ids) - 1)
        shared = int((held[:length] == ids[:length]).cumprod(0).sum())
        cache.crop(shared - cache.get_seq_length())
        return cache

    def reply(self, text: str) -> None:
        messages = [*self.messages, {"role": "user", "content": text}]
        inputs = _apply_template(self.tokenizer, messages)
        ids, printer = inputs["input_ids"][0], Printer(self.tokenizer)
        settings: dict[str, Any] = {"streamer": printer, "num_beams": 1}
        settings["max_new_tokens"] = _room(self.model, len(ids), self.options.max_new_tokens)
        if (temperature := self.options.temperature) is not None:
            settings |= {"do_sample": temperature > 0, "temperature": temperature or None}
        cache = self._cache_for(ids)
        fresh = len(ids) - (0 if cache is None else cache.get_seq_length())
        with contextlib.suppress(KeyboardInterrupt):
            tokens = self.model.generate(**inputs, **{CACHE: cache}, **settings)
            self.cached = None if cache is None else (cache, tokens[0])
        print(flush=True)
        if len(printer.times) > 1:
            self.messages = [*messages, {"role": "assistant", "content": printer.text}]
            print(printer.report(fresh), file=sys.stderr)


def chat(options: argparse.Namespace, _: _job.Group) -> None:
    tokenizer = hf.load_tokenizer(options.model)
    if not tokenizer.chat_template:
        raise ValueError(f"{options.model} has no chat template. Use `megaweave generate`")
    with _ranks.loaded(options) as model:
        _job.report_path(model)
        _converse(Conversation(model, tokenizer, options))


def _converse(conversation: Conversation) -> None:
    if is_terminal := sys.stdin.isatty():
        # It gives input() line editing.
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")
        print("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D ends.", file=sys.stderr)
    while True:
        try:
            text = input("> " if is_terminal else "")
            if text.strip() == "/clear":
                conversation.clear()
            elif text.encode().strip():
                conversation.reply(text)
        except EOFError:
            return
        except ValueError as error:
            print(f"megaweave chat: {error}", file=sys.stderr)
