"""One launch gives transformers' logits, and the same bits however the tokens reach it."""

import copy
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

from hf.models import assert_close, tokens
from megaweave import MegaMoeExperts
from megaweave.hf import _step, fuse, load
from support.threads import using_threads

from .subjects import CASES, FAMILIES, fused, logits, stock


def launches():
    return MegaMoeExperts(8, 8, 2, 1).workspace_stats()["launches"]


@pytest.mark.oldest
@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_transformers(case):
    ids, model = tokens(2, 41), fused(case)
    assert_close(logits(model, ids), stock(case)(ids).logits, 1e-5)
    before = launches()
    model(ids)
    assert launches() == before + 1


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_gives_the_bits_of_a_prefill(case, dtype):
    ids, model = tokens(1, 600), fused(case, dtype=dtype, max_position_embeddings=1000)
    whole, cache = logits(model, ids), DynamicCache(config=model.config)
    assert whole.dtype == dtype
    sizes = [1, 1, 30, 1, 222, 1, 1, 1, 3, 270, 1, 2, 66]
    for workers, part, wanted in zip(
        range(99), ids.split(sizes, 1), whole.split(sizes, 1), strict=False
    ):
        with using_threads(1 + workers % 4):
            assert torch.equal(logits(model, part, past_key_values=cache), wanted)


@pytest.mark.parametrize("case", FAMILIES)
def test_a_sequence_has_its_own_bits_in_any_batch_padding_and_chunks(case):
    ids, model = tokens(3, 300), fused(case, max_position_embeddings=1000)
    spans = [slice(0, 300), slice(13, 300), slice(0, 100)]
    mask = torch.zeros_like(ids)
    for row, span in enumerate(spans):
        mask[row, span] = 1
    call = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with mock.patch.object(_step, "CHUNK_TOKENS", 77):
        batch = logits(model, ids, **call)
        assert torch.equal(logits(model, ids, **call, logits_to_keep=2), batch[:, -2:])
    for row, span in enumerate(spans):
        assert torch.equal(batch[row, span], logits(model, ids[row : row + 1, span])[0])


@pytest.mark.parametrize("case", ["granitemoe", "mixtral"])
def test_the_loss_and_the_logits_of_padding_are_those_of_transformers(case):
    ids, mask = tokens(2, 12), torch.ones(2, 12, dtype=torch.bool)
    mask[0, :4] = mask[1, 9:] = False
    call = {"attention_mask": mask, "labels": ids.masked_fill(~mask, -100), "return_dict": False}
    actual, wanted = fused(case)(ids, **call), stock(case)(ids, **call)
    assert len(actual) == len(wanted)
    assert_close(actual[0], wanted[0])
    assert_close(actual[1], wanted[1])


@pytest.mark.parametrize("case", ["granitemoe", "gpt_oss"])
def test_a_position_of_100000_is_as_accurate_as_in_transformers(case):
    ids, positions = tokens(1, 9), torch.arange(100_000, 100_009)[None]
    wanted = stock(case)(ids, position_ids=positions).logits
    assert_close(logits(fused(case), ids, position_ids=positions), wanted)


def test_a_cache_cropped_behind_its_window_gives_a_cold_run():
    model, first, second = fused("gpt_oss"), tokens(1, 20), tokens(1, 15, seed=1)
    second[:, :10] = first[:, :10]
    cache = DynamicCache(config=model.config)
    model(first, past_key_values=cache)
    cache.crop(-10)
    warm = logits(model, second[:, 10:], past_key_values=cache)
    assert torch.equal(warm, logits(model, second)[:, 10:])


def test_a_sink_counts_once_where_keys_are_split_and_some_parts_are_masked():
    options = {"max_position_embeddings": 2000, "sliding_window": 300}
    model, ids = stock("gpt_oss", **options), tokens(1, 1100)
    for layer in model.model.layers:
        layer.self_attn.sinks += 6
    wanted, cache = model(ids).logits[:, -1:], DynamicCache()
    fuse(model)(ids[:, :-1], past_key_values=cache)
    with using_threads(4):
        assert_close(logits(model, ids[:, -1:], past_key_values=cache), wanted)


@pytest.mark.oldest
@pytest.mark.parametrize("case", ["qwen2_moe-window", "deepseek_v3", "deepseek_v3-direct"])
def test_a_cache_passes_between_launches_and_the_models_own_code(case):
    ours, theirs, ids = fused(case), stock(case), tokens(2, 44)
    wanted, cache = theirs(ids).logits, DynamicCache()
    for turn, part in enumerate(torch.arange(44).split([5, 30, 1, 4, 4])):
        model = ours if turn % 2 else theirs
        cache = copy.deepcopy(cache)
        assert_close(model(ids[:, part], past_key_values=cache).logits, wanted[:, part])
    assert cache.get_seq_length() == 44


@pytest.mark.parametrize("place", [3, 17, 38])
@pytest.mark.parametrize("case", ["olmoe", "gpt_oss", "deepseek_v3"])
def test_a_nan_reaches_no_earlier_token_and_no_other_sequence(case, place):
    model, ids = fused(case), tokens(2, 40).clamp(min=2)
    ids[0, place] = 1
    before = logits(model, ids)
    model.model.embed_tokens.weight[1] = torch.nan
    result = logits(model, ids)
    assert result[0, place:].isnan().all()
    assert torch.equal(result[1:], logits(model, ids[1:]))
    assert torch.equal(result[0, :place], before[0, :place]) and torch.equal(result[1], before[1])


def test_a_value_beyond_a_float16_cache_is_an_error(tmp_path):
    model = stock("mixtral", intermediate_size=32)
    model.model.layers[0].self_attn.v_proj.weight.mul_(1e7)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="too large for a float16 cache"):
        load(tmp_path, quantize="q8_0")(tokens(1, 5))
    assert logits(load(tmp_path, quantize="q8_0", precision="fp32"), tokens(1, 5)).isfinite().all()


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (tokens(1, 129), "has 129 tokens, and the model's context has 128"),
        (tokens(1, 0), "no tokens"),
        (torch.tensor([[5, 96]]), "id 96 is outside the vocabulary of 96"),
        (torch.tensor([[-1]]), "id -1 is outside"),
    ],
)
def test_a_bad_prompt_is_an_error_and_the_next_works(ids, message):
    model, cache = fused("olmoe"), DynamicCache()
    with pytest.raises(ValueError, match=message):
        model(ids, past_key_values=cache)
    good = tokens(1, 5)
    with pytest.raises(IndexError):
        model(good, past_key_values=cache, labels=good + 1000)
    assert torch.equal(logits(model, good, past_key_values=cache), logits(model, good))
