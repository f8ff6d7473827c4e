"""transformers' ways of generating, on a fused model."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, pipeline

import megaweave.hf
from hf.models import tokens
from hf.saved import save_model
from megaweave import Error, _cancel
from megaweave.hf import path_of
from support import ranks

from .subjects import FAMILIES, fused, logits, stock

PADDED = {"input_ids": tokens(2, 9), "attention_mask": torch.tensor([[1] * 9, [0] * 3 + [1] * 6])}
REPEATING = {"input_ids": tokens(1, 4).repeat(1, 4)}
LONG = {"max_position_embeddings": 1 << 16}


def generate(model, **options):
    torch.manual_seed(1)
    return model.generate(**({"max_new_tokens": 24, "eos_token_id": None} | options))


@pytest.mark.oldest
@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize(
    "options",
    [
        PADDED,
        PADDED | {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        PADDED | {"num_beams": 3},
        PADDED | {"use_cache": False},
        REPEATING | {"prompt_lookup_num_tokens": 3},
        REPEATING | {"max_new_tokens": 200},
    ],
    ids=["greedy", "sampling", "beams", "no cache", "lookup", "growing"],
)
def test_the_tokens_are_those_of_transformers(case, options):
    model = fused(case, **LONG)
    actual = generate(model, **options)
    assert model.forward._reasons == {None}
    assert torch.equal(actual, generate(stock(case, **LONG), **options))


def test_a_prompt_of_embeddings_goes_on_as_one_launch_a_step():
    model = fused("mixtral")
    call = {"inputs_embeds": model.model.embed_tokens(tokens(1, 20))}
    assert torch.equal(generate(model, **call), generate(stock("mixtral"), **call))
    assert path_of(model).is_fused


def test_a_second_turn_reuses_the_cache():
    model = fused("mixtral")
    first = generate(model, input_ids=tokens(1, 5), return_dict_in_generate=True)
    ids = torch.cat([first.sequences, tokens(1, 6, seed=3)], 1)
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    warm = generate(model, **call, past_key_values=first.past_key_values)
    assert torch.equal(warm, generate(model, **call))


def test_a_pipeline(tmp_path):
    save_model(tmp_path, "granitemoe")
    model, tokenizer = megaweave.hf.load(tmp_path), megaweave.hf.load_tokenizer(tmp_path)
    options = {"do_sample": False, "max_new_tokens": 9}
    actual = pipeline("text-generation", model=model, tokenizer=tokenizer)("Warp", **options)
    assert actual == pipeline("text-generation", model=str(tmp_path))("Warp", **options)
    assert model.forward.last.is_fused


def test_threads_get_the_tokens_that_each_would_get_alone():
    model, prompts = fused("qwen3_moe"), [tokens(1, 3 + 9 * seed, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ids: generate(model, input_ids=ids), prompts))
    for ids, actual in zip(prompts, together, strict=True):
        assert torch.equal(actual, generate(model, input_ids=ids))


def test_a_prefill_that_is_stopped_leaves_the_cache_as_it_was():
    model, cache, ids = fused("olmoe", **LONG), DynamicCache(), tokens(1, 60_000)
    model(ids[:, :9], past_key_values=cache)

    @torch.no_grad()
    def prefill():
        model(ids[:, 9:], past_key_values=cache, logits_to_keep=1)

    def prefill_for_a_client_that_left():
        with _cancel.when(lambda: True):
            prefill()

    main = threading.main_thread().ident
    threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        prefill()
    with ThreadPoolExecutor(1) as pool, pytest.raises(Error, match="cancel"):
        pool.submit(prefill_for_a_client_that_left).result()
    warm = logits(model, ids[:, 9:12], past_key_values=cache)
    assert torch.equal(warm, logits(model, ids[:, :12])[:, 9:])


@torch.no_grad()
def on_a_rank(rank, size):
    group = torch.distributed.group.WORLD
    ids = tokens(1 + rank, (5, 1100, 40)[rank], rank)
    for case in FAMILIES:
        alone, model = fused(case, **LONG), fused(case, **LONG)
        megaweave.hf.shard_experts(model, group)
        assert torch.equal(logits(model, ids), logits(alone, ids)), case
    options = {"input_ids": ids[:, :5], "max_new_tokens": 4 + 3 * rank}
    assert torch.equal(generate(model, **options), generate(alone, **options))

    before = model.forward._vote.workspace_stats()["launches"]
    model(ids[:, :5])
    assert model.forward._vote.workspace_stats()["launches"] == before + 2

    model(ids, output_hidden_states=rank == 1)
    assert ("output_hidden" if rank == 1 else "rank 1") in path_of(model).reason
    with pytest.raises((ValueError, Error), match="outside the vocabulary"):
        model(ids + 1000 * (rank == 1))
    assert torch.equal(logits(model, ids), logits(alone, ids))


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_with_their_own_prompts_have_the_bits_of_one(size):
    ranks.run(size, on_a_rank)
