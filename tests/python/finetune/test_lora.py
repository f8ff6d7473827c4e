"""PEFT's LoRA gives on Megaweave what it gives alone."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainingArguments

from fused.subjects import logits, stock
from hf.models import assert_close, tokens
from megaweave import ExpertShard, MegaMoeExperts, PackedTensor
from megaweave.hf import data_parallel, fuse, load, path_of, shard_experts
from support import ranks

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
IDS = tokens(6, 11)


def config(**options):
    usual = {"r": 3, "target_modules": ["q_proj", "o_proj"], "target_parameters": EXPERTS}
    return LoraConfig(**usual | {"init_lora_weights": False} | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return get_peft_model(model, config(**options))


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("form", ["out_in", "in_out", "interleaved", "packed", "down", "gate_up"])
def test_the_layer_has_the_results_and_gradients_of_merged_weights(form, recompute):
    torch.manual_seed(0)
    H, I, E, R = 64, 96, 5, (3, 18)
    weights = [torch.randn(E, 2 * I, H) / 8, torch.randn(E, H, I) / 8]
    if form == "packed":
        given = [PackedTensor.quantize(w, "q4_0") for w in (*weights[0].chunk(2, 1), weights[1])]
        weights = [torch.cat([each.dequantize() for each in given[:2]], 1), given[2].dequantize()]
    else:
        given = [each.mT.contiguous() for each in weights] if form == "in_out" else weights
    adapters = [
        [torch.randn(E, r, w.shape[2]) / 8, torch.randn(E, w.shape[1], r) / 8]
        for w, r in zip(weights, R, strict=True)
    ]
    adapters = [None if form == ("down", "gate_up")[i] else each for i, each in enumerate(adapters)]
    routing, ids = torch.rand(70, E - 1).topk(2)
    x, dy = torch.randn(2, 70, H)
    learning = [t.requires_grad_() for t in (x, routing, *(t for a in adapters for t in a or ()))]
    how = {"interleaved": form == "interleaved", "recompute": recompute, "precision": "fp32"}
    layer = MegaMoeExperts(H, I, E, 2, **how)
    merged = [w if a is None else w + a[1] @ a[0] for w, a in zip(weights, adapters, strict=True)]
    results = layer(x, ids, routing, given, adapters=adapters), layer(x, ids, routing, merged)
    actual, wanted = ((y, *torch.autograd.grad(y, learning, dy)) for y in results)
    for index, pair in enumerate(zip(actual, wanted, strict=True)):
        assert_close(*pair, what=f"result {index}")
    alone = layer(x[5:6], ids[5:6], routing[5:6], given, adapters=adapters)
    assert torch.equal(alone, actual[0][5:6])


def test_factors_that_do_not_fit_are_named():
    layer, x = MegaMoeExperts(8, 4, 2, 1), torch.ones(1, 8)
    call = (
        x,
        torch.zeros(1, 1, dtype=torch.int64),
        x[:, :1],
        (torch.ones(2, 8, 8), torch.ones(2, 8, 4)),
    )
    with pytest.raises(ValueError, match=r"down_b has shape \[2, 8, 2\]; it must be \[2, 8, 3\]"):
        layer(*call, adapters=(None, (torch.ones(2, 3, 4), torch.ones(2, 8, 2))))
    with pytest.raises(TypeError, match="an entry for gate_up and one for down"):
        layer(*call, adapters=(None, (torch.ones(2, 3, 4), None)))


@pytest.mark.oldest
@pytest.mark.parametrize("case", ["granitemoe", "gpt_oss"])
def test_gradients_are_those_of_peft_without_a_merged_weight(case):
    ours, theirs = adapted(fuse(stock(case))), adapted(stock(case))
    theirs(IDS, labels=IDS).loss.backward()
    with mock.patch.object(torch, "baddbmm", side_effect=AssertionError("a merged weight")):
        ours(IDS, labels=IDS).loss.backward()
    assert gradients(ours).keys() == gradients(theirs).keys()
    for name, wanted in gradients(theirs).items():
        assert_close(gradients(ours)[name], wanted, 1e-4, name)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("gpt_oss", {"use_rslora": True}),
        ("granitemoe", {"r": 1, "target_modules": ["o_proj", "lm_head"]}),
        ("qwen3_moe", {"target_modules": "all-linear", "target_parameters": None}),
        ("qwen2_moe", {"target_modules": "all-linear", "target_parameters": None}),
        ("glm4_moe", {"target_modules": r".*(shared_experts|0\.mlp)\..*_proj"}),
    ],
)
@torch.no_grad()
def test_an_unmerged_adapter_is_one_launch(case, options):
    ours, theirs = (adapted(each, **options).eval() for each in (fuse(stock(case)), stock(case)))
    whole, cache = logits(ours, IDS), ours(IDS[:, :-1]).past_key_values
    assert_close(whole, theirs(IDS).logits)
    assert torch.equal(logits(ours, IDS[:, -1:], past_key_values=cache), whole[:, -1:])


@torch.no_grad()
def test_switching_disabling_loading_and_merging(tmp_path):
    ours, theirs = (adapted(each).eval() for each in (fuse(stock("mixtral")), stock("mixtral")))
    seen = []

    def check(is_fused=True):
        seen.append(ours(IDS).logits)
        assert_close(seen[-1], theirs(IDS).logits)
        assert path_of(ours).is_fused == is_fused, path_of(ours)

    check()
    save_file(get_peft_model_state_dict(ours), tmp_path / "plain.safetensors")
    with ours.disable_adapter(), theirs.disable_adapter():
        check()
    adapted(stock("mixtral"), r=2, lora_alpha=5).save_pretrained(tmp_path)
    for model in (ours, theirs):
        model.load_adapter(tmp_path, "second")
        model.set_adapter("second")
    check()
    for model in (ours, theirs):
        model.base_model.set_adapter(["default", "second"])
    check(is_fused=False)
    ours, theirs = ours.merge_and_unload(), theirs.merge_and_unload()
    check()
    assert len({float(each.sum()) for each in seen[:4]}) == 4


@torch.no_grad()
def test_a_variant_takes_the_path_of_peft():
    options = {"use_dora": True, "target_parameters": None}
    ours = adapted(fuse(stock("olmoe")), **options).eval()
    assert_close(ours(IDS).logits, adapted(stock("olmoe"), **options).eval()(IDS).logits)
    assert not path_of(ours).is_fused


def test_generating_before_a_fused_optimizers_step_changes_nothing():
    models = adapted(fuse(stock("olmoe"))), adapted(fuse(stock("olmoe")))
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1, fused=True) for each in models]
    for _ in range(2):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(IDS, labels=IDS).loss.backward()
            if model is models[0]:
                model.generate(IDS, max_new_tokens=1)
            optimizer.step()
    assert all(map(torch.equal, *(each.parameters() for each in models)))


def test_a_launch_follows_factors_that_change():
    ours, theirs = adapted(fuse(stock("olmoe"))), adapted(stock("olmoe"))

    def change(how):
        for model in (ours, theirs):
            for name, each in model.named_parameters():
                if "lora_B" in name:
                    how(each).mul_(-2)

    with torch.no_grad():
        ours(IDS)
        change(lambda each: each.data)
        first = [model(IDS) for model in (ours, theirs)]
        change(lambda each: each)
        second = [
            model(IDS[:, :1], past_key_values=out.past_key_values)
            for model, out in zip((ours, theirs), first, strict=True)
        ]
    assert path_of(ours).is_fused
    for results in (first, second):
        assert_close(results[0].logits, results[1].logits, 1e-4)


def test_a_quantised_base_trains_as_its_values_do_and_refuses_to_merge(tmp_path):
    stock("gpt_oss", intermediate_size=32).save_pretrained(tmp_path)
    base = load(tmp_path, quantize="q4_0", precision="fp32")
    twin = stock("gpt_oss", intermediate_size=32)
    twin.load_state_dict({key: value + 0 for key, value in base.state_dict().items()})
    ours, theirs = adapted(base), adapted(twin)
    for model in (ours, theirs):
        model(IDS, labels=IDS).loss.backward()
    for name, wanted in gradients(theirs).items():
        assert_close(gradients(ours)[name], wanted, 1e-4, name)
    with pytest.raises(NotImplementedError, match="frozen"):
        ours.merge_and_unload()
    assert gradients(ours).keys() == gradients(theirs).keys()


def test_a_compiled_model_keeps_the_factors():
    ours, theirs = adapted(fuse(stock("olmoe"))), adapted(stock("olmoe"))
    for model in (torch.compile(ours, backend="eager"), theirs):
        model(IDS, labels=IDS).loss.backward()
    for name, wanted in gradients(theirs).items():
        assert_close(gradients(ours)[name], wanted, 1e-4, name)


def fits(rank, size, folder, resume):
    with ranks.as_torchrun(rank, size):
        base = stock("granitemoe")
        model = adapted(
            shard_experts(base, dist.group.WORLD) if size > 1 else base, target_modules=[]
        )
        arguments = TrainingArguments(
            folder, use_cpu=True, max_steps=4, save_steps=2, learning_rate=0.01, adam_epsilon=1e-4,
            per_device_train_batch_size=6 // size, report_to=[],
        )  # fmt: skip
        rows = [{"input_ids": row, "labels": row} for row in IDS]
        Trainer(model, arguments, train_dataset=rows).train(resume and str(resume))
        model.save_pretrained(folder, is_main_process=rank == 0, state_dict=model.state_dict())


def test_trainer_moves_a_run_of_the_experts_alone_between_ranks_and_stock(tmp_path):
    def run(size, name, resume=None):
        ranks.run(size, fits, tmp_path / name, resume and tmp_path / resume / "checkpoint-2")
        return load_file(tmp_path / name / "adapter_model.safetensors")

    wanted = run(1, "stock")
    for found in (run(2, "two"), run(2, "to two", "stock"), run(1, "to stock", "two")):
        for name, value in wanted.items():
            assert_close(found[name], value, 1e-4, name)


def train_sharded(rank, size, case, shards_first, folder):
    def shard(model):
        return shard_experts(model, dist.group.WORLD)

    ours = adapted(shard(fuse(stock(case)))) if shards_first else fuse(shard(adapted(stock(case))))
    theirs, mine = adapted(stock(case)), IDS.chunk(size)[rank]
    factors = [
        each for name, each in ours.named_parameters() if "experts" in name and "lora" in name
    ]
    assert len(factors) == 8 and all(isinstance(each, ExpertShard) for each in factors)
    parallel = data_parallel(ours)
    with torch.no_grad():
        logits(ours, mine)
    parallel(mine, labels=mine).loss.backward()
    theirs(IDS, labels=IDS).loss.backward()
    for model in (ours, theirs):
        torch.optim.SGD(model.parameters(), lr=10).step()
        model.requires_grad_(False)
    ours.save_pretrained(folder, is_main_process=rank == 0)
    saved, wanted = (
        load_file(folder / "adapter_model.safetensors"),
        get_peft_model_state_dict(theirs),
    )
    assert saved.keys() == wanted.keys()
    for key, value in wanted.items():
        assert_close(saved[key], value, 1e-4, key)

    result = logits(ours, mine)
    assert_close(result, PeftModel.from_pretrained(stock(case), folder)(mine).logits, 1e-4)
    for base in (fuse(stock(case)), shard(fuse(stock(case)))):
        assert torch.equal(logits(PeftModel.from_pretrained(base, folder), mine), result)
    assert_close(ours.merge_and_unload()(mine).logits, result, 1e-4)


@pytest.mark.parametrize(
    ("size", "case", "shards_first"),
    [(2, "granitemoe", True), (2, "gpt_oss", False), (3, "gpt_oss", True), (3, "olmoe", False)],
)
def test_ranks_train_their_own_factors_and_save_a_whole_adapter(size, case, shards_first, tmp_path):
    ranks.run(size, train_sharded, case, shards_first, tmp_path)
