"""Ranks that each hold a slice of every matrix give the bits of one rank."""

import copy
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import StoppingCriteriaList

from hf.models import tokens
from hf.saved import save_model
from megaweave import Error, shmem
from megaweave.hf import load
from packed.test_loading import CASES as PACKED
from packed.test_loading import write
from support import ranks

from .subjects import CASES, FAMILIES, logits, stock

IDS = tokens(3, 21)
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def sliced(source, group=None, **options):
    return load(source, group or dist.group.WORLD, placement="slices", **options)


def assert_same(source, group=None, **options):
    ours, whole = sliced(source, group, **options), load(source, **options)
    mask = torch.ones_like(IDS)
    mask[1, :5] = 0
    assert torch.equal(logits(ours, IDS), logits(whole, IDS)), source
    how = {"attention_mask": mask, "max_new_tokens": 3, "num_beams": 2, "output_logits": True}
    steps = [m.generate(IDS, **how, return_dict_in_generate=True).logits for m in (ours, whole)]
    assert torch.equal(*map(torch.stack, steps)), source
    return ours, whole


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    for case in CASES:
        stock(case).save_pretrained(folder / case)
    wide = {"intermediate_size": 96, "hidden_size": 128, "tie_word_embeddings": True}
    for case in ("granitemoe", "gpt_oss"):
        stock(case, **wide).save_pretrained(folder / f"wide {case}")
    return folder


@torch.no_grad()
def every_family(rank, size, saved, transport):
    with mock.patch.dict(os.environ, MEGAWEAVE_TRANSPORT=transport):
        group = dist.new_group()
        for case in CASES if (size, transport) == (3, "local") else FAMILIES[size % 2 :: 2]:
            assert_same(saved / case, group)


@pytest.mark.parametrize("transport", ["local", "ucx"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_family_has_the_bits_of_one_rank(saved, size, transport):
    if not shmem.transports()[transport].startswith("available"):
        pytest.skip(f"needs {transport}")
    ranks.run(size, every_family, saved, transport)


@torch.no_grad()
def formats(rank, size, saved):
    for case in ("granitemoe", "gpt_oss"):
        for options in ({"dtype": "bfloat16"}, {"quantize": "q4_0"}, {"quantize": "q8_0"}):
            ours, whole = assert_same(saved / f"wide {case}", **options)
        held, total = (sum(each.nbytes for each in m.parameters()) for m in (ours, whole))
        assert held < (1 / size + 0.12) * total
        assert ours.lm_head.weight is ours.model.embed_tokens.weight


@pytest.mark.parametrize("size", [2, 3])
def test_formats_have_the_bits_of_one_rank_in_a_share_of_the_memory(saved, size):
    ranks.run(size, formats, saved)


@torch.no_grad()
def same_bits(rank, size, folder):
    assert_same(folder)


@pytest.mark.parametrize("family", PACKED)
def test_a_packed_checkpoint_has_the_bits_of_one_rank(family, tmp_path):
    write(tmp_path, family)
    ranks.run(3, same_bits, tmp_path)


@pytest.mark.parametrize("case", ["olmoe", "gpt_oss", "qwen3_moe"])
def test_an_adapter_has_the_bits_of_one_rank(saved, tmp_path, case):
    config = LoraConfig(
        target_modules=["q_proj", "v_proj", "o_proj"],
        **({"lora_bias": True} if case == "qwen3_moe" else {"target_parameters": EXPERTS}),
        init_lora_weights=False,
    )
    get_peft_model(load(saved / case), config).save_pretrained(tmp_path)
    ranks.run(2, same_bits, tmp_path)


@torch.no_grad()
def requests(rank, size, source):
    ours, how = sliced(source), {"max_new_tokens": 12, "do_sample": True, "temperature": 3.0}
    torch.manual_seed(0)
    wanted = load(source).generate(IDS, **how)
    torch.manual_seed(rank)
    assert torch.equal(ours.generate(IDS, **how), wanted)

    def stops(ids, _):
        return torch.full((len(ids),), rank == 1 and ids.shape[1] == 24)

    early = ours.generate(IDS, **how, stopping_criteria=StoppingCriteriaList([stops]))
    assert early.shape[1] == 24

    def fails(ids, scores):
        if rank == 1 and ids.shape[1] == 23:
            raise KeyError("of this rank")
        return scores

    with pytest.raises(KeyError if rank == 1 else Error, match="of this rank"):
        ours.generate(IDS, **how, logits_processor=[fails])
    with pytest.raises(KeyError if rank == 1 else Error, match="at the end"):
        streamer = mock.Mock(**{"end.side_effect": KeyError("at the end") if rank == 1 else None})
        ours.generate(IDS[:1], **how, streamer=streamer)
    with pytest.raises(Error, match="different tokens"):
        ours.generate(IDS, **how | {"max_new_tokens": 1, "do_sample": rank == 1})
    helper = sliced(source.with_name("olmoe"))
    for _ in range(3):
        ours.generate(IDS[:1], **how, assistant_model=helper, suppress_tokens=[0, 1, 2])
    with pytest.raises(Error, match="earlier inputs"):
        ours(IDS, past_key_values=[ours(each) for each in (IDS, IDS.flip(1))][rank].past_key_values)
    changed = sliced(source)
    changed.model.norm.weight = torch.nn.Parameter(changed.model.norm.weight + rank, False)
    with pytest.raises(Error, match="weights or adapters"):
        changed(IDS)
    for other in (IDS.flip(1), IDS[:, :4], tokens(40, 30)):
        with pytest.raises(Error, match="has an input of"):
            ours(other if rank else IDS)
    with pytest.raises(Error if rank else ValueError, match="asks for output_hidden_states"):
        ours(IDS, output_hidden_states=not rank)
    assert torch.equal(logits(ours, IDS), logits(load(source), IDS))


def test_ranks_sample_stop_and_fail_together(saved):
    ranks.run(2, requests, saved / "mixtral")


def refusals(rank, size, source, other, folder):
    ours = sliced(source)
    with pytest.raises(ValueError, match="needs gradients"):
        ours(IDS, labels=IDS)
    with pytest.raises(ValueError, match="needs gradients"):
        ours.eval().requires_grad_()(IDS)
    for attempt in (
        lambda: ours.save_pretrained(folder),
        lambda: pickle.dumps(ours.state_dict()),
        lambda: copy.deepcopy(ours),
        lambda: ours.model(IDS),
        ours.lm_head.weight.sum,
        ours.bfloat16,
    ):
        with pytest.raises(TypeError, match="only some rows"):
            attempt()
    assert not folder.exists()
    with pytest.raises(ValueError, match="has no graph for"):
        sliced(other)
    with pytest.raises(ValueError, match="its attention is"):
        sliced(source, attn_implementation="flex_attention")
    with pytest.raises(ValueError, match="configuration has output_router_logits"):
        sliced(source, output_router_logits=True)
    for adapter in folder.parent.glob("adapter *"):
        with pytest.raises(ValueError, match="its adapter reads or replaces whole weights"):
            sliced(adapter)


def test_what_needs_whole_weights_is_refused(saved, tmp_path):
    other = save_model(tmp_path / "other", "phimoe")
    for module, use_dora in (("q_proj", True), ("lm_head", False)):
        config = LoraConfig(target_modules=[module], use_dora=use_dora)
        get_peft_model(load(saved / "mixtral"), config).save_pretrained(
            tmp_path / f"adapter {module}"
        )
    ranks.run(2, refusals, saved / "mixtral", other, tmp_path / "out")
