"""Sharded models: loading, inference and saving."""

import copy
import pickle
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    DistributedConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
    core_model_loading,
)
from transformers.activations import ACT2FN

import megaweave
from megaweave.hf import load_sharded, shard_experts
from support import ranks
from support.layers import local

from .models import FAMILIES, assert_close, experts_of, recorded_launches, small_model, tokens


def run(body, *arguments):
    return ranks.run(2, body, *arguments)


def sharded_model(family="qwen3_moe", **changes):
    return shard_experts(small_model(family, "eager", **changes), dist.group.WORLD)


@torch.no_grad()
def shards_and_runs(rank, size, family, total):
    whole = small_model(family, num_experts=total, num_experts_per_tok=min(total, 2))
    model = shard_experts(copy.deepcopy(whole), dist.group.WORLD)
    for part, full in zip(experts_of(model), experts_of(whole), strict=True):
        for name, parameter in part.named_parameters(recurse=False):
            own = getattr(full, name)[rank * total // size : (rank + 1) * total // size]
            assert parameter.shape == getattr(full, name).shape
            assert torch.equal(parameter.to_local(), own)
            assert parameter.to_local().untyped_storage().nbytes() == own.nbytes
    batch = tokens(1 + rank, 9 - 5 * rank, seed=rank)
    assert torch.equal(model(batch).logits, whole(batch).logits)


@pytest.mark.parametrize(
    ("family", "total"),
    [("qwen3_moe", 6), ("gpt_oss", 7), ("ergo", 5), ("nemotron_h", 6), ("mixtral", 1)],
)
def test_each_rank_keeps_its_experts_and_gets_the_same_bits(family, total):
    run(shards_and_runs, family, total)


def generates(rank, size, options):
    prompt = tokens(1, 3 + 4 * rank, seed=rank)
    steps = 2 + 7 * rank
    options = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False, **options}
    model = sharded_model()
    expected = small_model("qwen3_moe", "eager").generate(prompt, **options)
    for _ in range(2):
        assert torch.equal(model.generate(prompt, **options), expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"synced_gpus": True}])
def test_ranks_have_their_own_prompts_and_stop_at_their_own_steps(options):
    run(generates, options)


def generates_in_a_subgroup(rank, size):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(TypeError, match="group of this process"):
            shard_experts(small_model("mixtral"), group)
        return
    options = {"max_new_tokens": 3 * rank, "min_new_tokens": 3 * rank}
    model = shard_experts(small_model("mixtral"), group)
    expected = small_model("mixtral", "eager").generate(tokens(1, 3, rank), **options)
    assert torch.equal(model.generate(tokens(1, 3, rank), **options), expected)
    with pytest.raises(ValueError, match="must have the same ranks"):
        torch.nn.parallel.DistributedDataParallel(model)


def test_a_subgroup_generates_without_the_rest_of_the_world():
    ranks.run(3, generates_in_a_subgroup)


def loads(rank, size, folders):
    materialise = core_model_loading._materialize_copy
    for folder in folders:
        expected = shard_experts(AutoModelForCausalLM.from_pretrained(folder), dist.group.WORLD)
        read = []

        def count(*arguments, read=read):
            read.append(materialise(*arguments))
            return read[-1]

        with mock.patch.object(core_model_loading, "_materialize_copy", count):
            model = load_sharded(folder, dist.group.WORLD)
        state = model.state_dict()
        for key, value in expected.state_dict().items():
            assert torch.equal(state[key], value), f"{folder.name}: {key}"
        held = {value.data_ptr(): value.numel() for value in map(local, state.values())}
        assert 0 < sum(map(torch.numel, read)) <= sum(held.values()), folder.name
        for experts in experts_of(model):
            down = experts.down_proj.to_local()
            assert down.untyped_storage().nbytes() == down.nbytes


def test_a_rank_reads_only_its_own_experts_from_every_form_of_checkpoint(tmp_path):
    forms = set()
    for family in FAMILIES:
        # Eleven experts split unevenly, and sort wrongly as text.
        model = small_model(family, num_experts=11)
        stored = core_model_loading.revert_weight_conversion(model, model.state_dict())
        form = frozenset(re.sub(r"\.\d+\.", ".", key) for key in stored if ".experts." in key)
        if form not in forms or family == "mixtral":
            forms.add(form)
            model.save_pretrained(tmp_path / family)
    assert len(forms) > 8
    mixtral = small_model("mixtral")
    mixtral.save_pretrained(tmp_path / "fused", save_original_format=False)
    mixtral.save_pretrained(tmp_path / "many-files", max_shard_size=20_000)
    mixtral.config.save_pretrained(tmp_path / "pickled")
    torch.save(mixtral.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    assert any(".experts.10." in key for key in load_file(tmp_path / "mixtral/model.safetensors"))
    run(loads, sorted(tmp_path.iterdir()))


def as_mxfp4(key, value):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: value}
    shape = (len(value), value.shape[2], value.shape[1] // 32)
    return {
        f"{key}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{key}_scales": torch.randint(120, 125, shape, dtype=torch.uint8),
    }


def as_fp8(key, value):
    if ".experts." not in key:
        return {key: value}
    return {key: value.to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.rand(2, 2)}


def dequantises(rank, size, folder, quantisation):
    options = {"quantization_config": quantisation, "output_loading_info": True}
    whole, _ = AutoModelForCausalLM.from_pretrained(folder, **options)
    model, report = load_sharded(folder, dist.group.WORLD, **options)
    assert not any(report.values())
    expected = shard_experts(whole, dist.group.WORLD).state_dict()
    for key, value in model.state_dict().items():
        assert torch.equal(value, expected[key]), key


@pytest.mark.parametrize(
    ("family", "convert", "kind", "settings"),
    [
        ("gpt_oss", as_mxfp4, Mxfp4Config, {}),
        ("mixtral", as_fp8, FineGrainedFP8Config, {"weight_block_size": (16, 16)}),
    ],
)
def test_a_quantised_checkpoint_loads_dequantised(family, convert, kind, settings, tmp_path):
    model = small_model(family, intermediate_size=32).bfloat16()
    model.save_pretrained(tmp_path / "plain")
    model.config.quantization_config = kind(**settings)
    model.config.save_pretrained(tmp_path)
    state = {}
    for key, value in load_file(tmp_path / "plain/model.safetensors").items():
        state |= convert(key, value)
    save_file(state, tmp_path / "model.safetensors")
    run(dequantises, tmp_path, kind(dequantize=True, **settings))


def refuses_to_load(rank, size, folder):
    with pytest.raises(ValueError, match="5 tensors like .*experts.0.w2.weight, not 6"):
        load_sharded(folder, dist.group.WORLD)


def test_a_checkpoint_that_lacks_an_expert_is_refused(tmp_path):
    small_model("mixtral").save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    del state["model.layers.1.block_sparse_moe.experts.1.w2.weight"]
    save_file({key: value.clone() for key, value in state.items()}, tmp_path / "damaged")
    (tmp_path / "damaged").replace(tmp_path / "model.safetensors")
    run(refuses_to_load, tmp_path)


def saves(rank, size, family, total, way, folder):
    model = small_model(family, num_experts=total, num_experts_per_tok=1)
    whole = copy.deepcopy(model.state_dict())
    shard_experts(model.model.layers if way == "sharded inside" else model, dist.group.WORLD)
    model.save_pretrained(folder, state_dict=whole if way == "whole state" else None)
    assert (folder / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("family", "total", "way"),
    [
        ("mixtral", 7, "plain"),
        ("gpt_oss", 6, "plain"),
        ("granitemoe", 1, "plain"),
        ("olmoe", 5, "whole state"),
        ("olmoe", 6, "sharded inside"),
    ],
)
def test_save_pretrained_writes_what_one_stock_process_would(family, total, way, tmp_path):
    run(saves, family, total, way, tmp_path / "sharded")
    stock = small_model(family, "eager", num_experts=total, num_experts_per_tok=1)
    stock.save_pretrained(tmp_path / "stock")
    written = {path.name: path.read_bytes() for path in (tmp_path / "sharded").iterdir()}
    assert written == {path.name: path.read_bytes() for path in (tmp_path / "stock").iterdir()}


def saves_wrongly(rank, size, folder):
    model = sharded_model()
    with pytest.raises(megaweave.Error, match="rank 0 called" if rank else "save_pretrained"):
        model.save_pretrained(folder / "alone") if rank == 0 else model(tokens(1, 3))
    assert not (folder / "alone").exists()
    with pytest.raises(OSError, match="Not a directory"):
        model.save_pretrained(folder / "file" / "below")
    with pytest.raises(OSError, match="is a file"):
        model.save_pretrained(folder / "file")
    with pytest.raises(ValueError, match="different shards, which do not add up"):
        model.save_pretrained(folder / "half", state_dict={} if rank else model.state_dict())
    model.save_pretrained(folder / "together")
    assert (folder / "together" / "model.safetensors").exists()


def test_a_save_that_rank_0_makes_alone_or_that_fails_is_an_error_everywhere(tmp_path):
    (tmp_path / "file").touch()
    run(saves_wrongly, tmp_path)


@torch.no_grad()
def copies(rank, size):
    model = sharded_model()
    batch = tokens(1, 5, rank)
    expected = model(batch).logits
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.lm_head.weight.neg_()
        assert torch.equal(twin(batch).logits, -expected)
        first = twin.generate(batch, max_new_tokens=1 + rank)[0, 5]
        assert first == expected[0, -1].argmin()

    whole = small_model("qwen3_moe").state_dict()
    for state in (whole, copy.deepcopy(model.state_dict())):
        experts_of(model)[0].down_proj.zero_()
        model.load_state_dict(state)
        assert torch.equal(model(batch).logits, expected)

    theirs = [None, None]
    dist.all_gather_object(theirs, (model, model.state_dict()))
    other_model, other_state = theirs[1 - rank]
    with pytest.raises(ValueError, match="holds experts .:. of .*, but this rank has"):
        model.load_state_dict(other_state)
    with pytest.raises(ValueError, match=f"experts of rank {1 - rank} of 2"):
        other_model(batch)


def test_copies_and_state_dicts_keep_their_rank():
    run(copies)


def misuses(rank, size):
    model = small_model("qwen3_moe", "eager")
    experts_of(model)[1].act_fn = ACT2FN["relu"]
    with pytest.raises(ValueError, match="ReLU"):
        shard_experts(model, dist.group.WORLD)
    assert type(experts_of(model)[0].down_proj) is torch.nn.Parameter
    assert model.config._experts_implementation == "eager"

    model = shard_experts(sharded_model(), dist.group.WORLD)
    assert len(experts_of(model)[0].down_proj.to_local()) == 3
    with pytest.raises(ValueError, match="cannot become rank 0 of 1"):
        shard_experts(model, None)
    model.set_experts_implementation("grouped_mm")
    with pytest.raises(ValueError, match='not "grouped_mm"'):
        model(tokens(1, 3))
    model.set_experts_implementation("megaweave")

    with pytest.raises(megaweave.Error, match=r"layers\.0\.mlp\.experts"):
        model.model.layers[rank].mlp(torch.ones(1, 1, 32))
    expected = model(tokens(1, 3)).logits
    if rank == 1:
        experts_of(model)[0].act_fn = ACT2FN["relu"]
    with pytest.raises(ValueError if rank == 1 else megaweave.Error, match="ReLU|rank 1"):
        model(tokens(1, 3))
    experts_of(model)[0].act_fn = ACT2FN["silu"]
    assert torch.equal(model(tokens(1, 3)).logits, expected)


def test_misuse_is_refused_and_the_model_lives_on():
    run(misuses)


def runs_under_transformers_own(rank, size, folder, style):
    layout = DistributedConfig(tp_size=2, tp_plan={}, ep_size=2, ep_implementation=style)
    model = AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="megaweave", distributed_config=layout
    )
    stock = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    batch = tokens(2, 6)
    with recorded_launches() as launches:
        actual, expected = model(batch, labels=batch), stock(batch, labels=batch)
    assert launches.call_count == 2
    assert_close(actual.logits, expected.logits)
    (actual.loss + expected.loss).backward()
    for part, whole in zip(experts_of(model), experts_of(stock), strict=True):
        assert len(part.down_proj.to_local()) == 3
        assert_close(part.down_proj.grad.full_tensor(), whole.down_proj.grad)
    with pytest.raises(ValueError, match="transformers' own expert parallelism"):
        shard_experts(model, dist.group.WORLD)


@pytest.mark.parametrize("style", ["all_reduce", "all_to_all"])
def test_transformers_own_expert_parallelism(style, tmp_path):
    small_model("qwen3_moe").save_pretrained(tmp_path)
    run(runs_under_transformers_own, tmp_path, style)
