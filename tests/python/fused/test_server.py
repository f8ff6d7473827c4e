"""`megaweave serve`, through the openai client."""

import contextlib
import itertools
import json
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import megaweave.hf
from fused.chats import reply, save_chat_model, user
from hf.saved import ALPHABET
from megaweave.cli._requests import Cutter
from stress.modules import quick_or_full

LETTERS = "abcdefgh"
OTHERS = [index for index, token in enumerate(ALPHABET) if token not in LETTERS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["1", "2"])
def client(folder, request):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [
        "serve",
        str(folder),
        "--port",
        str(port),
        "--threads",
        "1",
        "--ranks",
        request.param,
    ]
    server = subprocess.Popen([sys.executable, "-m", "megaweave", *arguments])
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        assert f"0100007F:{port:04X} 00000000:0000" in Path("/proc/net/tcp").read_text()
        # The oldest transformers has no server, and is tested without this.
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{port}/v1"
        yield openai.OpenAI(
            base_url=url, api_key="-", max_retries=0, timeout=60, http_client=direct
        )
    finally:
        server.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(20)
        server.kill()


def test_the_server_answers_several_clients_and_outlives_those_that_leave(client, folder):
    def ask(text, stream=False, **options):
        answer = client.chat.completions.create(
            model=str(folder), messages=[user(text)], max_tokens=16, stream=stream, **options
        )
        if not stream:
            return answer.choices[0].message.content
        return "".join(each.choices[0].delta.content or "" for each in answer if each.choices)

    def whole(text):
        return text.replace("\ufffd", "").strip()

    prompts = ["Warp", "and weft", "A café", "by the loom"]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, prompts, [False, True] * 2))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert whole(answer) == whole(reply(folder, [user(prompt)], 16))
    for temperature in (1, 5):
        assert len({ask("Warp", temperature=temperature, seed=seed) for seed in range(3)}) == 3
    # Only a launch says so.
    with pytest.raises(Exception, match="400") as refusal:
        client.completions.create(model=str(folder), prompt="")
    assert "no tokens" in refusal.value.response.text
    # Such a prefill would take many minutes, and the next client would time out behind it.
    for stream in (False, True):
        with pytest.raises(Exception, match="timed out"):
            ask("w" * 500_000, stream, timeout=2)
        assert ask("Warp") == answers[0]


def test_a_busy_server_answers_alike_while_some_clients_leave(client, folder):
    def ask(number):
        stream = client.chat.completions.create(
            model=str(folder),
            messages=[user("w" * (1 + number % 5 * 40))],
            max_tokens=24,
            stream=True,
        )
        with stream:
            chunks = itertools.islice(stream, 2 if number % 3 == 2 else None)
            return "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(ask, range(quick_or_full(30, 900))))
    for number, answer in enumerate(answers[15:], 15):
        assert answer == answers[number % 15] or number % 3 == 2


def spell(client, folder, kind, stream=False, max_tokens=16, **options):
    """The text of an answer that has a token for each letter, and why it ends."""
    letters = {"generation_config": json.dumps({"suppress_tokens": OTHERS})}
    options |= {"model": str(folder), "max_tokens": max_tokens, "extra_body": letters}
    if kind == "chat":
        answer = client.chat.completions.create(messages=[user("Warp")], stream=stream, **options)
    else:
        answer = client.completions.create(prompt="Warp", stream=stream, **options)
    choices = [each.choices[0] for each in (answer if stream else [answer])]
    if kind == "chat":
        texts = [(each.delta if stream else each.message).content for each in choices]
    else:
        texts = [each.text for each in choices]
    return "".join(filter(None, texts)), choices[-1].finish_reason


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["chat", "completion"])
def test_an_answer_ends_before_its_stop_string(client, folder, kind, stream):
    def ask(**options):
        return spell(client, folder, kind, stream, frequency_penalty=2, **options)

    text, reason = ask(stop=[])
    assert (len(text), reason) == (16, "length")
    before = text[: text.index(stop := text[5:8])]
    assert before and ask(stop=stop) == (before, "stop")
    assert ask(stop=["", "z", stop], max_tokens=len(before) + 3) == (before, "stop")
    assert ask(stop=text[-2:] + "z") == (text, "length")


def test_a_stop_string_is_found_however_the_text_is_chunked():
    draw = random.Random(0)

    def word(least, most):
        return "".join(draw.choices("ab.", k=draw.randint(least, most)))

    for _ in range(2000):
        stop, chunks = word(1, 4), [{"text": word(0, 3)} for _ in range(6)]
        expected = "".join(each["text"] for each in chunks).partition(stop)
        chunks[-1]["finish_reason"] = "length"
        cutter = Cutter([stop])
        for chunk in chunks:
            cutter.cut({"choices": [chunk]})
        assert "".join(each["text"] for each in chunks) == expected[0]
        assert chunks[-1]["finish_reason"] == ("stop" if expected[1] else "length")


@pytest.mark.parametrize(("frequency", "presence"), [(0.05, 0), (0, 0.3), (-0.02, 0.5)])
def test_penalties_are_subtracted_for_the_tokens_of_the_answer(client, folder, frequency, presence):
    model, ids = megaweave.hf.load(folder), [ALPHABET.index(each) for each in "Warp"]
    text = ""
    for _ in range(16):
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, -1]
        scores = {
            each: logits[ALPHABET.index(each)]
            - frequency * text.count(each)
            - presence * (each in text)
            for each in LETTERS
        }
        text += max(scores, key=scores.get)
        ids.append(ALPHABET.index(text[-1]))
    penalties = {"frequency_penalty": frequency, "presence_penalty": presence}
    assert spell(client, folder, "completion", **penalties)[0] == text
    assert spell(client, folder, "completion")[0] != text


def test_a_field_is_refused_unless_the_answer_obeys_it(client, folder):
    chat = client.chat.completions, {"messages": [user("Warp")], "max_tokens": 2}
    completion = client.completions, {"prompt": "Warp", "max_tokens": 2}
    response = client.responses, {"input": "Warp", "max_output_tokens": 2}
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}

    def ask(endpoint, **fields):
        return endpoint[0].create(model=str(folder), **endpoint[1], extra_body=fields)

    for endpoint, name, value, cause in [
        (chat, "n", 2, "n=2"),
        (chat, "logprobs", True, "logprobs"),
        (chat, "response_format", {"type": "json_object"}, "response_format"),
        (chat, "tool_choice", "required", "tool_choice"),
        (chat, "reasoning_effort", "low", "reasoning_effort"),
        (chat, "messages", [user([picture])], "image_url"),
        (chat, "presence_penalty", 3, "presence_penalty"),
        (chat, "stop", [1], "stop must"),
        (completion, "logprobs", 0, "logprobs=0"),
        (completion, "suffix", "weft", "suffix"),
        (completion, "logit_bias", {"5": 1}, "logit_bias"),
        (response, "previous_response_id", "resp_1", "previous_response_id"),
        (response, "input", [{"type": "input_file", "file_data": ""}], "input_file"),
    ]:
        with pytest.raises(Exception, match="400") as refusal:
            ask(endpoint, **{name: value})
        assert cause in refusal.value.response.json()["detail"]
    usual = {"n": 1, "logprobs": False, "tool_choice": "none", "user": "a", "audio": None}
    assert ask(chat, **usual).choices == ask(chat).choices
    assert ask(response, store=False).output_text == ask(chat).choices[0].message.content
