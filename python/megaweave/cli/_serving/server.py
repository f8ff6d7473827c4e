"""transformers' server, with a loader that gives it a Megaweave model."""

import argparse
import contextlib
import json
import logging
from functools import partial
from typing import Any

import torch
from fastapi.responses import JSONResponse
from transformers.cli.serve import Serve
from transformers.cli.serving import server
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import get_response_template

from megaweave import hf
from megaweave._errors import Error
from megaweave.cli import _ranks
from megaweave.cli._serving import answers, requests
from megaweave.cli._serving.generation import generate
from megaweave.hf._models import load_configs

_ranks_to_end = contextlib.ExitStack()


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
        is_greedy = not model.generation_config.do_sample
        model.generate = partial(generate, model.generate, model.config, is_greedy)
        return model


class _Handler:
    """Stands before one of transformers' handlers."""

    def __init__(self, inner: Any, kind: str) -> None:
        self._inner, self._kind = inner, kind
        inner.get_processor_inputs_from_messages = requests.whole_messages

    async def handle_request(self, given: dict[str, Any], request_id: str) -> Any:
        body, settings = requests.check(self._kind, given)
        engine = self._inner.model_manager.get_engine(body.get("model"))
        template = get_response_template(engine.processor, engine.model_config)
        if "tools" in body and not template:
            raise ValueError("tools need a tokenizer with a response_template, to read the calls")
        settings["is_parsed"] = bool(template) and self._kind == "chat"
        body["generation_config"] = json.dumps(settings)
        edit: answers.Edit = answers.Cutter(settings["stops"], settings["is_parsed"])
        if self._kind == "response":
            call = self._inner._build_generation_kwargs(body, engine.generation_config)
            edit = partial(answers.mark_truncation, call["max_new_tokens"])
        response = await self._inner.handle_request(body, request_id)
        if body.get("stream"):
            response.body_iterator = answers.edited(response.body_iterator, edit)
            return response
        edit(answer := json.loads(response.body))
        return JSONResponse(answer)


def _build_server(build: Any, manager: Any, chat: Any, **others: Any) -> Any:
    for kind in ("completion", "response"):
        others[f"{kind}_handler"] = _Handler(others[f"{kind}_handler"], kind)
    app = build(manager, _Handler(chat, "chat"), **others)
    # Clients do not show transformers' "detail".
    app.add_exception_handler(ValueError, lambda _, e: JSONResponse(answers.error_body(e), 400))
    return app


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
