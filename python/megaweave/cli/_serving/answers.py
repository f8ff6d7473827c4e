"""Brings transformers' answers to the form that OpenAI's clients expect."""

import contextlib
import json
import re
from collections.abc import AsyncGenerator, Callable
from typing import Any

# Changes a whole answer, or the next chunk of one, in place.
Edit = Callable[[dict[str, Any]], None]


class Cutter:
    """Ends a choice's text before the first stop string, which may span several chunks."""

    def __init__(self, stops: list[str], is_parsed: bool = False) -> None:
        self._stops, self._pattern = stops, re.compile("|".join(map(re.escape, stops)))
        self._held, self._has_stopped = "", False
        # A parser strips a whole answer's content, but not that of a stream.
        self._strips = is_parsed

    def _release(self, text: str, is_last: bool) -> str:
        if self._has_stopped:
            return ""
        if self._strips:
            text = text.lstrip()
            self._strips = not text
        text = self._held + text
        if self._stops and (found := self._pattern.search(text)):
            self._has_stopped = True
            return text[: found.start()]
        starts = () if is_last else range(len(text))
        beginnings = (i for i in starts if any(s.startswith(text[i:]) for s in self._stops))
        end = next(beginnings, len(text))
        self._held = text[end:]
        return text[:end]

    def __call__(self, answer: dict[str, Any]) -> None:
        for choice in answer.get("choices", ()):
            holder = choice.get("message", choice.get("delta", choice))
            key, reason = "text" if holder is choice else "content", choice.get("finish_reason")
            text = self._release(holder.get(key) or "", is_last=bool(reason))
            if text or holder.get(key):
                holder[key] = text
            if self._has_stopped and reason == "length":
                choice["finish_reason"] = "stop"


def mark_truncation(limit: int, answer: dict[str, Any]) -> None:
    """transformers calls every response completed."""
    response = answer.get("response", answer)
    if response.get("status") == "completed" and response["usage"]["output_tokens"] >= limit:
        response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})


def error_body(message: object) -> dict[str, Any]:
    return {"error": {"message": str(message)}}


async def edited(stream: AsyncGenerator[str, None], edit: Edit) -> AsyncGenerator[str, None]:
    def rewrite(line: re.Match[str]) -> str:
        chunk = json.loads(line[0])
        if isinstance(chunk.get("error"), str):
            chunk = error_body(chunk["error"])
        edit(chunk)
        return json.dumps(chunk)

    async with contextlib.aclosing(stream):
        async for events in stream:
            yield re.sub(r"(?m)(?<=^data: )\{.*", rewrite, events)
    yield "data: [DONE]\n\n"
