"""transformers' server, with a loader that gives it a Megaweave model."""

import argparse
import contextlib
import logging
from functools import partial
from typing import Any

import torch
from transformers.cli.serve import Serve
from transformers.cli.serving import server
from transformers.cli.serving.model_manager import ModelLoader

from megaweave import _cancel, hf
from megaweave._errors import Error
from megaweave.cli import _ranks, _requests
from megaweave.hf._models import load_configs

_ranks_to_end = contextlib.ExitStack()


def _generate(generate: Any, is_greedy: bool, **call: Any) -> Any:
    """The server looks for a client's leaving only between tokens, and a prefill may be long."""
    streamer = call.get("streamer")
    # It would ignore a request's temperature for a model that is greedy by default.
    if is_greedy and call.get("temperature"):
        call["do_sample"] = True
    if penalties := call.pop("penalties", None):
        call["logits_processor"] = [_requests.Penalties(call["input_ids"].shape[1], *penalties)]

    def has_left() -> bool:
        if streamer is not None:
            return streamer.request_id in streamer.runner.cancelled_request_ids
        return any(each(call["input_ids"], None).all() for each in call["stopping_criteria"])

    try:
        with _cancel.when(has_left):
            return generate(**call)
    except Error:
        if has_left():
            raise ValueError("the request was cancelled") from None
        raise


class _Loader(ModelLoader):
    """The server pickles it, and loads the model in a process of its own."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(device="cpu")
        self.options = options

    def load_config(self, model_id: str) -> Any:
        config, settings = load_configs(self.options.model)
        if not settings.do_sample:
            # So that any temperature that arrives is the request's.
            settings.temperature = None
        return config, settings

    def load_processor(self, model_id: str) -> Any:
        return hf.load_tokenizer(self.options.model)

    def _load_model(self, model_id: str, *_: Any, **__: Any) -> Any:
        if self.options.threads:
            torch.set_num_threads(self.options.threads)
        # The other ranks last as long as this process.
        model = _ranks_to_end.enter_context(_ranks.loaded(self.options))
        logging.getLogger("megaweave").addHandler(logging.StreamHandler())
        logging.getLogger("megaweave").setLevel(logging.INFO)
        model.generate = partial(_generate, model.generate, not model.generation_config.do_sample)
        return model


def _build_server(build: Any, manager: Any, chat: Any, **others: Any) -> Any:
    for name, fields in ("completion", _requests.COMPLETION), ("response", _requests.RESPONSE):
        others[f"{name}_handler"] = _requests.Handler(others[f"{name}_handler"], fields)
    return build(manager, _requests.Handler(chat, _requests.CHAT), **others)


def serve(options: argparse.Namespace) -> None:
    class Server(Serve):
        def run(self, *args: Any, **kwargs: Any) -> None:
            self.loader = _Loader(options)
            super().run(*args, **kwargs)

    # The server takes no handlers from its caller.
    server.build_server = partial(_build_server, server.build_server)
    try:
        Server(force_model=options.model, device="cpu", host=options.host, port=options.port)
    except RuntimeError as error:
        raise Error(str(error)) from None
