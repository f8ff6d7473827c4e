"""Stands before transformers' handlers, so that each field of a request is obeyed or refused."""

import contextlib
import dataclasses
import json
import re
from collections.abc import AsyncGenerator
from typing import Any

import torch

_SHARED = """
    model stream stream_options temperature top_p seed generation_config
    user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention
"""
_COMPLETING = "max_tokens stop frequency_penalty presence_penalty"
# Fields that are obeyed, or that have no bearing on the answer.
CHAT = f"{_COMPLETING} messages tools max_completion_tokens logit_bias chat_template_kwargs"
COMPLETION = f"{_COMPLETING} prompt"
RESPONSE = "input instructions tools max_output_tokens"
# The value with which any other field asks for what the server does anyway.
_USUAL: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "background": False,
    "include": [],
    "truncation": "disabled",
}
_TEXT_TYPES = "text input_text output_text reasoning function_call function_call_output"


@dataclasses.dataclass
class Penalties:
    """OpenAI's two, which are subtracted from the logits of the tokens that the answer has."""

    prompt_length: int
    frequency: float
    presence: float

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        answer = ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, scores.new_ones(answer.shape))
        return scores - self.frequency * counts - self.presence * counts.sign()


def _check_fields(body: dict[str, Any], fields: list[str]) -> None:
    for name, value in body.items():
        # A completion's logprobs=0 asks for some, although it equals False.
        if name not in fields and json.dumps(value) != json.dumps(_USUAL.get(name)):
            raise ValueError(f"this server does not support {name}={json.dumps(value)}")


def _check_parts(items: object) -> None:
    """transformers would leave out a picture, a sound or a file."""
    for item in items if isinstance(items, list) else ():
        if not isinstance(item, dict):
            raise ValueError(f"{json.dumps(item)} is neither a message nor a part of one")
        if "role" in item:
            _check_parts(item.get("content"))
        elif item.get("type") not in _TEXT_TYPES.split():
            raise ValueError(f"the model reads only text, and not {item.get('type')!r}")


def _move_penalties(body: dict[str, Any]) -> None:
    """To the arguments of `generate`. transformers has no penalties of this kind."""
    penalties = {name: body.pop(name, 0) for name in ("frequency_penalty", "presence_penalty")}
    for name, value in penalties.items():
        if not (isinstance(value, int | float) and -2 <= value <= 2):
            raise ValueError(f"{name} must be a number from -2 to 2, not {json.dumps(value)}")
    if any(penalties.values()):
        settings = json.loads(body.get("generation_config", "{}"))
        body["generation_config"] = json.dumps(settings | {"penalties": [*penalties.values()]})


def _take_stops(body: dict[str, Any]) -> list[str]:
    stops = body.pop("stop", [])
    stops = stops if isinstance(stops, list) else [stops]
    if not all(isinstance(each, str) for each in stops):
        raise ValueError("stop must be a string or a list of strings")
    return [each for each in stops if each]


class Cutter:
    """Ends a choice's text before the first stop string, which may span several chunks."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._pattern = stops, re.compile("|".join(map(re.escape, stops)))
        self._held, self._has_stopped = "", False

    def _release(self, text: str, is_last: bool) -> str:
        if self._has_stopped:
            return ""
        text = self._held + text
        if found := self._pattern.search(text):
            self._has_stopped = True
            return text[: found.start()]
        starts = () if is_last else range(len(text))
        beginnings = (i for i in starts if any(s.startswith(text[i:]) for s in self._stops))
        end = next(beginnings, len(text))
        self._held = text[end:]
        return text[:end]

    def cut(self, answer: dict[str, Any]) -> dict[str, Any]:
        """Takes a whole answer, or the next chunk of one."""
        for choice in answer.get("choices", ()):
            holder = choice.get("message", choice.get("delta", choice))
            key, reason = "text" if holder is choice else "content", choice.get("finish_reason")
            text = self._release(holder.get(key) or "", is_last=bool(reason))
            if text or holder.get(key):
                holder[key] = text
            if self._has_stopped and reason == "length":
                choice["finish_reason"] = "stop"
        return answer

    async def cut_stream(self, stream: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        async with contextlib.aclosing(stream):
            async for events in stream:
                for event in filter(None, events.split("\n\n")):
                    data = event.removeprefix("data: ")
                    data = data if data == "[DONE]" else json.dumps(self.cut(json.loads(data)))
                    yield f"data: {data}\n\n"


class Handler:
    def __init__(self, inner: Any, fields: str) -> None:
        self._inner, self._fields = inner, f"{_SHARED} {fields}".split()

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        body = {name: value for name, value in body.items() if value is not None}
        if body.get("tool_choice") == "none":
            body = {name: body[name] for name in body.keys() - {"tools", "tool_choice"}}
        _check_fields(body, self._fields)
        _check_parts(body.get("messages", body.get("input")))
        _move_penalties(body)
        if stops := _take_stops(body):
            body["stop"] = stops
        response = await self._inner.handle_request(body, request_id)
        if not stops:
            return response
        if body.get("stream"):
            response.body_iterator = Cutter(stops).cut_stream(response.body_iterator)
            return response
        return Cutter(stops).cut(json.loads(response.body))
