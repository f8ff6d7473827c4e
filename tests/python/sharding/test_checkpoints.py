"""Each way of saving a sharded model keeps all experts, or fails."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, load_model, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import megaweave
from hf.models import experts_of, small_model, tokens
from megaweave import ExpertShard
from megaweave.hf import load_sharded
from support import ranks

from .subjects import KINDS, assert_same_state, sharded_model, stock_model, train, whole

# Version 0.1.0 saved them on two ranks: for a transformers model and for a MegaMoe, the module, its
# state_dict, an input and the result.
SAMPLES = Path(__file__).with_name("samples")


def adam(model):
    return torch.optim.AdamW(model.parameters(), eps=1e-4)


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def saves_with_dcp(rank, size, kind, generated, folder):
    model = sharded_model(kind, generated)
    optimizer = adam(model)
    train(model, optimizer, [0], size, rank)
    dcp.save(checkpoint_of(model, optimizer), checkpoint_id=folder)
    return whole(model.state_dict())


def resumes_with_dcp(rank, size, kind, generated, folder):
    model = sharded_model(kind, generated) if size > 1 else stock_model()
    optimizer = adam(model)
    state = checkpoint_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    loaded = whole(model.state_dict())
    train(model, optimizer, [1], 3, rank if size > 1 else None)
    return loaded, whole(model.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", KINDS)
def test_a_distributed_checkpoint_resumes_on_other_rank_counts(kind, generated, tmp_path):
    stock = stock_model()
    optimizer = adam(stock)
    train(stock, optimizer, [0], 2)
    train(stock, optimizer, [1], 3)
    saved, _ = ranks.run(2, saves_with_dcp, kind, generated, tmp_path)
    resumed = ranks.run(3, resumes_with_dcp, kind, generated, tmp_path)
    if kind != "block":
        resumed.append(resumes_with_dcp(0, 1, kind, generated, tmp_path))
    for loaded, trained in resumed:
        assert_same_state(loaded, saved)
        assert_same_state(trained, stock.state_dict(), 1e-5)


def saves_in_the_background(rank, size, folder):
    model = sharded_model("hook", experts=2)
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    state = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
    dcp.load(state, checkpoint_id=folder)
    assert_same_state(state, stock_model(2).state_dict())


def test_an_asynchronous_checkpoint_where_a_rank_has_no_experts(tmp_path):
    ranks.run(3, saves_in_the_background, tmp_path)


def saves_pretrained(rank, size, kind, generated, folder):
    sharded_model(kind, generated).save_pretrained(folder)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_save_pretrained_reloads_in_stock_transformers(kind, size, generated, tmp_path):
    ranks.run(size, saves_pretrained, kind, generated, tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_state(loaded.state_dict(), stock_model().state_dict())


def saves_its_own(rank, size, kind, folder):
    model = sharded_model(kind, experts=4)
    optimizer = adam(model)
    train(model, optimizer, [0], size, rank)
    state, expected = model.state_dict(), whole(model.state_dict())

    with pytest.raises(TypeError, match="shard has no memory of the whole"):
        save_file(state, folder / "half.safetensors")
    with pytest.raises(megaweave.Error, match="torch.save|all_gather"):
        model(tokens(1, 3)) if rank else torch.save(state, folder / "half.pt")

    torch.save((state, optimizer.state_dict()), folder / f"{rank}.pt")
    dist.barrier()
    own, other = (torch.load(folder / f"{each}.pt") for each in (rank, 1 - rank))
    unlabelled = {k: v.to_local() if isinstance(v, ExpertShard) else v for k, v in own[0].items()}
    for wrong, message in (
        (other[0], "holds experts .:. of 4"),
        (unlabelled, "nothing says which"),
    ):
        for assign in (False, True):
            with pytest.raises(ValueError, match=message):
                copy.deepcopy(model).load_state_dict(wrong, assign=assign)
    for right in (own[0], expected):
        for assign in (False, True):
            fresh = sharded_model(kind, experts=4)
            fresh.load_state_dict(right, assign=assign)
            assert_same_state(fresh.state_dict(), expected)
            assert torch.equal(fresh(tokens(1, 3)).logits, model(tokens(1, 3)).logits)
    save_file(expected, folder / f"whole{rank}.safetensors")
    load_model(fresh := sharded_model(kind, experts=4), folder / f"whole{rank}.safetensors")
    assert_same_state(fresh.state_dict(), expected)

    stripped = copy.deepcopy(own[1])
    for moments in stripped["state"].values():
        moments.update({k: v.to_local() for k, v in moments.items() if isinstance(v, ExpertShard)})
    for wrong in (other[1], stripped):
        optimizer.load_state_dict(wrong)
        with pytest.raises(ValueError, match="the optimizer's exp_avg"):
            train(model, optimizer, [1], size, rank)
        assert_same_state(model.state_dict(), expected)


@pytest.mark.parametrize("kind", ["hook", "block"])
def test_a_part_loads_only_where_its_label_says(kind, tmp_path):
    ranks.run(2, saves_its_own, kind, tmp_path)


def opens_the_releases(rank, size, folder):
    def load(owner=rank):
        return torch.load(SAMPLES / f"rank{owner}-0.1.0.pt", weights_only=False)

    def check(module, given, expected):
        result = module(given)
        assert_close(getattr(result, "logits", result), expected)
        assert sum(isinstance(each, ExpertShard) for each in module.parameters()) in (2, 4)

    for (module, state, *call), (_, others, *_) in zip(load(), load(1 - rank), strict=True):
        check(module, *call)
        with pytest.raises(ValueError, match="holds experts .:., but this rank has"):
            module.load_state_dict(others)
        # As a file without labels is opened.
        own = module.state_dict()
        labelled = {
            key: own[key].with_local(value) if isinstance(own[key], ExpertShard) else value
            for key, value in state.items()
        }
        for each in (state, labelled):
            for parameter in module.parameters():
                parameter.detach().zero_()
            module.load_state_dict(each)
            check(pickle.loads(pickle.dumps(module)), *call)
    for module, _, *call in load():
        check(DistributedDataParallel(module), *call)
    assert sum(isinstance(each, ExpertShard) for each in load()[0][0].state_dict().values()) == 2
    model, _, ids, logits = load()[0]
    model.save_pretrained(folder)
    assert_close(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, logits)


def test_what_the_release_saved_on_two_ranks_opens(tmp_path):
    ranks.run(2, opens_the_releases, tmp_path)


def offloads(rank, size, family, folder):
    places = {"model.layers.0": "disk"}
    for name in (
        "model.embed_tokens",
        "model.layers.1",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
    ):
        places[name] = "cpu"
    options = {"device_map": places, "offload_folder": folder / "offload"}
    model = load_sharded(folder / "model", dist.group.WORLD, **options)
    batch = tokens(1, 9, rank)
    with torch.no_grad():
        assert_close(model(batch).logits, small_model(family)(batch).logits)
    assert model.model.layers[0].self_attn.q_proj.weight.is_meta
    start = f"{experts_of(model)[0].down_proj.to_local().data_ptr():x}-"
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert any(line.startswith(start) and str(folder / "offload") in line for line in maps)
    model.save_pretrained(folder / "saved")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_layers_on_disk_with_one_folder_for_all_ranks(family, tmp_path):
    small_model(family).save_pretrained(tmp_path / "model")
    ranks.run(2, offloads, family, tmp_path)
    assert_same_state(
        *(load_file(tmp_path / each / "model.safetensors") for each in ("saved", "model"))
    )
