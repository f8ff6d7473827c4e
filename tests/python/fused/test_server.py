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
from types import SimpleNamespace

import pytest
import torch

import megaweave.hf
from fused.chats import reply, save_chat_model, user
from hf.saved import ALPHABET
from megaweave.cli._serving.answers import Cutter
from stress.modules import quick_or_full

LETTERS = "abcdefgh"
OTHERS = [index for index, token in enumerate(ALPHABET) if token not in LETTERS]
TOOL = {"type": "function", "function": {"name": "weave", "parameters": {}}}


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
    # The prompt ends in "p".
    assert ask(stop="p" + text[0]) == (text, "length")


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
            cutter({"choices": [chunk]})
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
    result = {"type": "function_call_output", "call_id": "a", "output": "weft"}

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
        (chat, "stop", [1], "each stop must"),
        (chat, "messages", None, "no messages"),
        (chat, "messages", [{"content": "Warp"}], "no role"),
        (chat, "messages", [user(5)], "content must"),
        (chat, "max_tokens", 0, "max_tokens"),
        (chat, "tools", [TOOL], "response_template"),
        (chat, "generation_config", '{"custom_generate": "."}', "custom_generate"),
        (chat, "generation_config", '{"num_return_sequences": 2}', "n=2"),
        (completion, "logprobs", 0, "logprobs=0"),
        (completion, "suffix", "weft", "suffix"),
        (completion, "logit_bias", {"5": 1}, "logit_bias"),
        (response, "previous_response_id", "resp_1", "previous_response_id"),
        (response, "input", [{"type": "input_file", "file_data": ""}], "input_file"),
        (response, "input", [user("Warp"), result | {"output": [picture]}], "image_url"),
        (response, "input", [result], "function_call_output"),
    ]:
        with pytest.raises(Exception, match="400") as refusal:
            ask(endpoint, **{name: value})
        assert cause in str(refusal.value)
    usual = {"n": 1, "logprobs": False, "tool_choice": "none", "user": "a", "audio": None}
    usual |= {"logit_bias": {}, "parallel_tool_calls": False}
    assert ask(chat, **usual).choices == ask(chat).choices
    assert ask(response, store=False).output_text == ask(chat).choices[0].message.content
    assert ask(completion, prompt=["Warp"]).choices == ask(completion).choices
    biased = ask(chat, logit_bias={ALPHABET.index("q"): 100})
    assert biased.choices[0].message.content == "qq"


def test_generation_ends_at_a_stop_string_on_every_rank(client, folder):
    call = {"messages": [user("Warp")], "logit_bias": {ALPHABET.index("q"): 100}}
    for stop, count in ("qqq", 3), ("qqqqq", 5):
        answer = client.chat.completions.create(model=str(folder), stop=stop, **call)
        assert (answer.choices[0].message.content, answer.usage.completion_tokens) == ("", count)


def test_a_seed_holds_for_its_own_request_alone(client, folder):
    def pair():
        return [spell(client, folder, "chat", temperature=5, seed=seed) for seed in (1, None)]

    first, second = pair(), pair()
    assert first[0] == second[0] and first[1] != second[1]


def test_sampling_is_not_limited_to_the_best_fifty(client, folder):
    def ask(**settings):
        body = {"generation_config": json.dumps(settings)}
        call = {"prompt": "Warp", "max_tokens": 16, "temperature": 5, "seed": 0}
        return client.completions.create(model=str(folder), extra_body=body, **call).choices

    assert ask() == ask(top_k=len(ALPHABET)) != ask(top_k=50)


def test_a_response_keeps_its_input_and_says_that_it_was_cut(client, folder):
    def ask(system, **options):
        items = [{"role": "system", "content": system}, user("Warp")]
        call = {"model": str(folder), "input": items, "max_output_tokens": 2}
        return client.responses.create(**call, **options)

    answer = ask("weft", instructions="Weave.")
    assert answer.usage.input_tokens == ask("Weave.\n\nweft").usage.input_tokens
    for each in answer, [*ask("weft", stream=True)][-1].response:
        assert (each.status, each.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_an_error_in_a_stream_names_its_cause(client, folder):
    with pytest.raises(Exception, match="no tokens"):
        list(client.completions.create(model=str(folder), prompt="", stream=True))


def test_the_template_gets_all_of_a_message():
    from transformers.cli.serving.utils import Modality

    from megaweave.cli._serving.requests import whole_messages

    message = {"role": "assistant", "name": "loom", "content": "Ok.", "reasoning_content": "Hm."}
    given, wanted = ({"function": {"name": "weave", "arguments": each}} for each in ("{}", {}))
    converted = whole_messages([message | {"tool_calls": [given]}], Modality.LLM)
    assert converted == [message | {"tool_calls": [wanted]}]


@pytest.mark.parametrize(
    ("stop", "made", "unmade"),
    [
        ("END", "<think>END</think>a END", " b"),
        ("\n\n", "<think>a</think>\n\nb\n\nc", "d"),
        ("\n", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>', ""),
        ("b: ", "a b: c", "d"),
        ("</s>", "a</s>", "b"),
    ],
)
def test_only_a_reasoning_model_s_content_stops_it(folder, stop, made, unmade):
    from megaweave.cli._serving.generation import generate

    tokenizer = megaweave.hf.load_tokenizer(folder)
    prompt = "<|im_start|>assistant\n"
    ids = tokenizer(prompt + made + unmade, return_tensors="pt").input_ids

    def scripted(stopping_criteria, **_):
        ends = range(len(prompt) + 1, ids.shape[1] + 1)
        end = next((end for end in ends if stopping_criteria[0](ids[:, :end], None)), None)
        return tokenizer.decode(ids[0, len(prompt) : end])

    call = {"input_ids": ids[:, : len(prompt)], "tokenizer": tokenizer, "is_parsed": True}
    config = SimpleNamespace(model_type="qwen3_moe")
    assert generate(scripted, config, True, stops=[stop], **call) == made
