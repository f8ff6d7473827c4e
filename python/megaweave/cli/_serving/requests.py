"""Checks a request, so that each of its fields is obeyed or refused."""

import json
import math
import secrets
from typing import Any

from transformers import GenerationConfig
from transformers.cli.serving.utils import BaseHandler

# The fields that are obeyed, each with its types, or with the range of a number.
_COUNT = (1, math.inf)
_SHARED: dict[str, Any] = {
    "model": str,
    "stream": bool,
    "stream_options": dict,
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "seed": (-(2**63), 2**63),
    "generation_config": str,
}
_COMPLETING = _SHARED | {
    "max_tokens": _COUNT,
    "stop": str | list,
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
_FIELDS = {
    "chat": _COMPLETING
    | {"messages": list, "tools": list, "max_completion_tokens": _COUNT}
    | {"logit_bias": dict, "chat_template_kwargs": dict},
    "completion": _COMPLETING | {"prompt": str},
    "response": _SHARED
    | {"input": str | list, "instructions": str, "tools": list, "max_output_tokens": _COUNT},
}
_REQUIRED = {"chat": "messages", "completion": "prompt", "response": "input"}
# These have no bearing on the answer.
_LABELS = """
    user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention
"""
# The value with which any other field asks for what the server does anyway.
_USUAL: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "background": False,
    "truncation": "disabled",
}
_TEXTS = ("text", "input_text", "output_text")
_ITEMS = ("reasoning", "function_call", "function_call_output")


def _check_field(name: str, value: Any, wanted: Any) -> None:
    if wanted is None:
        # A completion's logprobs=0 asks for some, although it equals False.
        if json.dumps(value) != json.dumps(_USUAL.get(name)):
            raise ValueError(f"this server does not support {name}={json.dumps(value)}")
    elif isinstance(wanted, tuple):
        if not (isinstance(value, int | float) and wanted[0] <= value <= wanted[1]):
            raise ValueError(f"{name} must be a number from {wanted[0]} to {wanted[1]}")
    elif not isinstance(value, wanted):
        raise ValueError(f"{name} must be of type {getattr(wanted, '__name__', wanted)}")


def _check_content(content: Any) -> None:
    """transformers would leave out a picture, a sound or a file."""
    _check_field("content", content, str | list)
    for part in content if isinstance(content, list) else ():
        _check_field("a part of a message", part, dict)
        if part.get("type") not in _TEXTS:
            raise ValueError(f"the model reads only text, and not {part.get('type')!r}")
        _check_field("a part's text", part.get("text"), str)


def _check_messages(messages: list[Any], others: tuple[str, ...] = ()) -> None:
    for index, message in enumerate(messages):
        _check_field("a message", message, dict)
        if "role" in message:
            _check_content(message.get("content") or "")
        elif message.get("type") in others:
            _check_content(message.get("output", ""))
        else:
            raise ValueError(f"message {index} has no role")


def _join_instructions(body: dict[str, Any]) -> None:
    """transformers would write them over a system message."""
    first, *others = body["input"]
    if first["role"] == "system" and body.get("instructions"):
        parts = first.get("content") or ""
        text = parts if isinstance(parts, str) else " ".join(each["text"] for each in parts)
        body["input"] = [first | {"content": f"{body.pop('instructions')}\n\n{text}"}, *others]


def _settle_generation(body: dict[str, Any]) -> dict[str, Any]:
    """Takes out the fields that become arguments of `generate`, and returns those."""
    settings = json.loads(body.pop("generation_config", "{}"))
    _check_field("what generation_config holds", settings, dict)
    # Other arguments of `generate` load and run code.
    if unknown := settings.keys() - GenerationConfig().to_dict().keys():
        raise ValueError(f"generation_config has no setting {min(unknown)!r}")
    _check_field("n", settings.get("num_return_sequences") or 1, None)
    # transformers has no penalties of this kind.
    penalties = [body.pop(name, 0) for name in ("frequency_penalty", "presence_penalty")]
    stops = body.pop("stop", [])
    stops = stops if isinstance(stops, list) else [stops]
    for stop in stops:
        _check_field("each stop", stop, str)
    return {**settings, "penalties": penalties, "stops": [each for each in stops if each]}


def check(kind: str, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the body as transformers takes it, and further arguments of `generate`."""
    body = {name: value for name, value in given.items() if value not in (None, [], {})}
    dropped = _LABELS.split()
    if body.get("tool_choice") == "none":
        dropped += ["tools", "tool_choice", "parallel_tool_calls"]
    elif "tools" not in body:
        dropped += ["parallel_tool_calls"]
    body = {name: value for name, value in body.items() if name not in dropped}
    if isinstance(body.get("prompt"), list) and len(body["prompt"]) == 1:
        body["prompt"] = body["prompt"][0]
    if _REQUIRED[kind] not in body:
        raise ValueError(f"the request has no {_REQUIRED[kind]}")
    for name, value in body.items():
        _check_field(name, value, _FIELDS[kind].get(name))
    body = {name: value for name, value in body.items() if name in _FIELDS[kind]}

    _check_messages(body.get("messages", []))
    if isinstance(items := body.get("input"), list):
        if isinstance(items[0], dict) and "role" not in items[0]:
            body["input"] = [{"role": "user", "content": items}]
        _check_messages(body["input"], _ITEMS)
        _join_instructions(body)
    for tool in body.get("tools", ()):
        if not (isinstance(tool, dict) and tool.get("type") == "function"):
            raise ValueError(f"this server's tools are functions, and not {json.dumps(tool)}")
    for token, bias in body.get("logit_bias", {}).items():
        _check_field("a logit_bias", bias, (-100, 100))
        body["logit_bias"][token] = float(bias)
    # Or the seed of an earlier request would decide this one's answer.
    body.setdefault("seed", secrets.randbits(63))
    return body, _settle_generation(body)


def whole_messages(messages: list[dict[str, Any]], modality: Any) -> list[dict[str, Any]]:
    """For the chat template. transformers would drop names, reasoning, and text beside a call."""
    convert = BaseHandler.get_processor_inputs_from_messages
    texts = convert([each | {"tool_calls": None} for each in messages], modality)
    return [
        converted
        | {"content": text["content"]}
        | {key: given[key] for key in ("name", "reasoning_content") if given.get(key)}
        for given, converted, text in zip(messages, convert(messages, modality), texts, strict=True)
    ]
