"""A file as sequences of tokens with their labels, and the order in which they are learnt."""

import datetime
import json
import os
import random
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import chat_template_utils

IGNORED = -100
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_HELD_OUT = 64
# Characters of a private plane, which stand for a message's control tokens while it is rendered.
_FIRST_MARK = 0x10F000


class Sequence(NamedTuple):
    ids: Tensor
    labels: Tensor

    @property
    def targets(self) -> int:
        return int((self.labels[1:] != IGNORED).sum())


def read_text(path: Path, encoding: str) -> str:
    advice = "If it is text, name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        text = path.read_text(encoding)
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{path}: {error}. {advice}") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters. {advice}")
    return text.removeprefix("\ufeff")


def is_chat(path: Path, text: str) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    return bool(re.match(r'(?s)[\s\[]*\{\s*(".{,1000}?)?"(messages|conversations)"\s*:', text))


def cut_text(tokenizer: Any, text: str, length: int) -> list[Sequence]:
    # What looks like one of the model's control tokens is still text.
    ids = tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
    if len(ids) < 2 or not text.strip():
        raise ValueError("the file has too little text to learn from: it takes two tokens")
    length = min(length, len(ids))
    starts = [*range(0, len(ids) - length, length), len(ids) - length]
    return [Sequence(row, row) for row in torch.tensor(ids).unfold(0, length, 1)[starts]]


def _is_learnt(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _read_chat(line: str) -> dict[str, Any]:
    chat = json.loads(line)
    messages = chat.get("messages") if isinstance(chat, dict) else None
    if not isinstance(messages, list):
        raise ValueError('it must be an object with a list "messages"')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ValueError(f'message {number} needs a "role" among {", ".join(_ROLES)}')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f'message {number} needs a string as its "content"')
        if message.get("weight", 1) not in (0, 1):
            raise ValueError(f'the "weight" of message {number} must be 0 or 1')
        message["content"] = message.get("content") or ""
    if not any(map(_is_learnt, messages[1:])):
        raise ValueError("it has no reply of the assistant to learn from")
    return {"messages": messages, "tools": chat.get("tools")}


class _Renderer:
    """Turns chats into tokens under the model's template, with labels on the replies."""

    def __init__(self, tokenizer: Any, today: str) -> None:
        self.tokenizer = tokenizer
        self.clock = SimpleNamespace(now=lambda: datetime.datetime.fromisoformat(today))
        added = tokenizer.added_tokens_decoder.values()
        control = sorted((each.content for each in added if each.special), key=len, reverse=True)
        self.marks = {text: chr(_FIRST_MARK + index) for index, text in enumerate(control)}
        self.literals = {ord(mark): text for text, mark in self.marks.items()}
        self.control = re.compile("|".join(map(re.escape, control)) or "(?!)")

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(self._hide, value)]
        if not isinstance(value, str):
            return value
        if value.encode().decode().translate(self.literals) != value:
            raise ValueError(f"it has a private character from U+{_FIRST_MARK:X} on")
        return self.control.sub(lambda found: self.marks[found[0]], value)

    def _render(self, chat: dict[str, Any], count: int, opens_reply: bool = False) -> str:
        how = {"add_generation_prompt": opens_reply, "tools": chat["tools"], "tokenize": False}
        with mock.patch.object(chat_template_utils, "datetime", self.clock):
            text: str = self.tokenizer.apply_chat_template(chat["messages"][:count], **how)
        return text

    def _tokens(self, text: str) -> Iterator[tuple[int, int]]:
        """Each id, and where its text ends. Those that cover a mark become the text that it hid."""
        how = {"add_special_tokens": False, "verbose": False}
        encoded, done = self.tokenizer(text, return_offsets_mapping=True, **how), 0
        for token, (start, end) in zip(
            encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            if text[start:end].translate(self.literals) == text[start:end]:
                yield token, end
            elif end > done:
                literal = text[max(start, done) : end].translate(self.literals)
                ids = self.tokenizer(literal, split_special_tokens=True, **how)["input_ids"]
                yield from ((each, end) for each in ids)
            done = max(done, end)

    def _check_calls(self, chat: dict[str, Any], index: int) -> None:
        bare = {key: value for key, value in chat["messages"][index].items() if key != "tool_calls"}
        without = chat | {"messages": [*chat["messages"][:index], bare]}
        if self._render(chat, index + 1) == self._render(without, index + 1):
            raise ValueError(
                f'the model\'s template leaves out the "tool_calls" of message {index + 1}'
            )

    def sequences(self, chat: dict[str, Any]) -> Iterator[Sequence]:
        """One, unless the template writes a reply differently once others follow it."""
        chat = self._hide(chat)
        replies: dict[str, list[range]] = {}
        for index, message in reversed([*enumerate(chat["messages"])][1:]):
            if message.get("tool_calls"):
                self._check_calls(chat, index)
            if not _is_learnt(message):
                continue
            prompt, text = self._render(chat, index, True), self._render(chat, index + 1)
            if not text.startswith(prompt):
                prompt = os.path.commonprefix([prompt, text])  # noqa: RUF071
            whole = next((each for each in replies if each.startswith(text)), text)
            replies.setdefault(whole, []).append(range(len(prompt) + 1, len(text) + 1))
        for text, spans in replies.items():
            ids, ends = zip(*self._tokens(text), strict=True)
            is_reply = torch.tensor([any(end in span for span in spans) for end in ends])
            yield Sequence(torch.tensor(ids), torch.tensor(ids).masked_fill(~is_reply, IGNORED))


def read_chats(
    tokenizer: Any, path: Path, text: str, length: int, today: str
) -> tuple[list[list[Sequence]], int]:
    """Each line's sequences, and how many were cut to `length`."""
    if not tokenizer.chat_template:
        raise ValueError(f"{path} holds chats, and the model has no chat template")
    renderer, chats, cut = _Renderer(tokenizer, today), [], 0
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            whole = [*renderer.sequences(_read_chat(line.removeprefix("\ufeff")))]
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}. Each line must be a whole JSON object"
            raise ValueError(f"{path}, line {number}: {problem}") from None
        except (TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        cut += any(len(each.ids) > length for each in whole)
        kept = [Sequence(each.ids[:length], each.labels[:length]) for each in whole]
        chats.append([each for each in kept if each.targets])
        if not chats[-1]:
            raise ValueError(
                f"{path}, line {number}: no reply begins within {length} tokens. Raise "
                f"--sequence-length to {max(len(each.ids) for each in whole)}"
            )
    if not chats:
        raise ValueError(f"{path} has no chats")
    return chats, cut


def split(items: list[list[Sequence]], share: float, seed: int) -> list[list[Sequence]]:
    """The sequences to learn, and those held out. A text's last two overlap, so they both stay."""
    count = min(max(1, round(share * len(items))), _MAX_HELD_OUT, len(items) - 2) if share else 0
    held = set(random.Random(seed).sample(range(max(0, len(items) - 2)), max(0, count)))
    return [
        [each for index, item in enumerate(items) if (index in held) == is_held for each in item]
        for is_held in (False, True)
    ]


def draw(sequences: list[Sequence], first: int, count: int, seed: int) -> list[Sequence]:
    """Part of an endless stream that is shuffled anew each epoch. It has no state to save."""
    rows = []
    for position in range(first, first + count):
        epoch, index = divmod(position, len(sequences))
        generator = torch.Generator().manual_seed(hash((seed, epoch)))
        rows.append(sequences[torch.randperm(len(sequences), generator=generator)[index]])
    return rows


def batch_of(rows: list[Sequence]) -> dict[str, Tensor]:
    """Padding on the right needs no mask, since no token sees a later one."""
    return {
        "input_ids": pad_sequence([each.ids for each in rows], batch_first=True),
        "labels": pad_sequence([each.labels for each in rows], True, IGNORED),
    }
