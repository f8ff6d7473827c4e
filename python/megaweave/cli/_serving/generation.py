"""A request's call of `generate`, in the model's process."""

import dataclasses
import queue
from functools import cached_property
from typing import Any

import torch
from transformers.cli.serving.utils import Detokenizer, build_response_parser

from megaweave import _cancel
from megaweave._errors import Error
from megaweave.cli._ranks import SharedCriterion


@dataclasses.dataclass
class _Penalties:
    """OpenAI's two, which are subtracted from the logits of the tokens that the answer has."""

    prompt_length: int
    frequency: float
    presence: float

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        answer = ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, scores.new_ones(answer.shape))
        return scores - self.frequency * counts - self.presence * counts.sign()


@dataclasses.dataclass
class _Stops(SharedCriterion):
    """Looks in the answer's content alone: not in the prompt, the reasoning or a tool call."""

    stops: list[str]
    tokenizer: Any
    prompt: torch.Tensor
    config: Any
    is_parsed: bool

    def __post_init__(self) -> None:
        self._text, self._length = "", self.prompt.shape[1]
        controls = self.tokenizer.added_tokens_decoder.items()
        self._ends = {id for id, each in controls if each.special and each.content in self.stops}

    @cached_property
    def _reader(self) -> tuple[Any, Any]:
        items: Any = queue.SimpleQueue()
        parser = None
        if self.is_parsed:
            parser = build_response_parser(self.tokenizer, self.config, self.prompt)
        return Detokenizer(self.tokenizer.backend_tokenizer, items, parser), items

    def __call__(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        # Beams run to their end, and the answer is cut all the same.
        tokens = ids[0, self._length :].tolist() if len(ids) == 1 else []
        self._length += len(tokens)
        reader, items = self._reader
        for token in tokens:
            reader.put_token(token)
        while not items.empty():
            if type(item := items.get()) is str:
                self._text += item
        # A parser strips the content, which must not take a part of the stop string with it.
        text = self._text.strip() if self.is_parsed else self._text
        is_over = any(each in text for each in self.stops) or not self._ends.isdisjoint(tokens)
        return torch.full((len(ids),), is_over)


def generate(own_generate: Any, config: Any, is_greedy: bool, **call: Any) -> Any:
    prompt, streamer = call["input_ids"], call.get("streamer")
    cancellations = call.get("stopping_criteria", [])
    # The server would ignore a request's temperature for a model that is greedy by default.
    if is_greedy and call.get("temperature"):
        call["do_sample"] = True
    if call.get("do_sample"):
        # Where the model names none, transformers would sample from the best 50.
        call.setdefault("top_k", 0)
    if any(penalties := call.pop("penalties", ())):
        call["logits_processor"] = [_Penalties(prompt.shape[1], *penalties)]
    is_parsed = call.pop("is_parsed", False)
    if stops := call.pop("stops", None):
        criterion = _Stops(stops, call["tokenizer"], prompt, config, is_parsed)
        call["stopping_criteria"] = [*cancellations, criterion]

    # The server looks for a client's leaving only between tokens, and a prefill may be long.
    def has_left() -> bool:
        if streamer is not None:
            return streamer.request_id in streamer.runner.cancelled_request_ids
        return any(each(prompt, None).all() for each in cancellations)

    try:
        with _cancel.when(has_left):
            return own_generate(**call)
    except Error:
        if has_left():
            raise ValueError("the request was cancelled") from None
        raise
