"""Optimizers, scalers and wrappers match one process, or are refused before any change."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch import optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from hf.models import assert_close, tokens
from megaweave import ExpertShard
from support import ranks

from .subjects import KINDS, assert_same_state, sharded_model, stock_model, train, whole

# With this epsilon, Adam's kin do not blow a tiny gradient's rounding up to a whole step.
OPTIMIZERS = [
    partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    partial(optim.AdamW, eps=1e-4, fused=True),
    partial(optim.AdamW, eps=1e-4, foreach=True, amsgrad=True),
    partial(optim.Adagrad, eps=1e-4),
    partial(optim.RMSprop, eps=1e-4, centered=True),
    partial(optim.NAdam, eps=1e-4),
    optim.Adafactor,
    transformers.Adafactor,
]


def compare(rank, size, model, make):
    stock = stock_model()
    initial = copy.deepcopy(stock.state_dict())
    train(model, make(model.parameters()), range(3), size, rank)
    train(stock, make(stock.parameters()), range(3), size)
    for key, value in whole(model.state_dict()).items():
        assert_close(value - initial[key], stock.state_dict()[key] - initial[key], 2e-3, key)
    return [value.tolist() for value in model.parameters() if not isinstance(value, ExpertShard)]


def optimizes(rank, size):
    return [compare(rank, size, sharded_model("hook"), make) for make in OPTIMIZERS]


def test_optimizers_match_one_process_and_keep_the_replicas_equal():
    first, *others = ranks.run(3, optimizes)
    assert all(each == first for each in others)


def clips(rank, size, kind, folder):
    return compare(rank, size, sharded_model(kind, folder), partial(optim.SGD, lr=0.1))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_trains_with_torchs_clipping(kind, size, generated):
    first, *others = ranks.run(size, clips, kind, generated)
    assert all(each == first for each in others)


def overflows(rank, size):
    def run(model, **place):
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=8)

        def step_with(loss, step):
            scaler.scale(loss).backward()
            gradient = model.model.layers[0].mlp.experts.down_proj.grad
            if step == 1 and place.get("rank", 1) == 1:
                (gradient.to_local() if place else gradient)[-1, 0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()

        train(model, optimizer, range(3), size, step_with=step_with, **place)
        assert scaler.get_scale() == 4
        return model.state_dict()

    assert_same_state(run(sharded_model("hook"), rank=rank), run(stock_model()), 1e-5)


def test_an_overflow_in_one_ranks_experts_skips_the_step_on_all():
    ranks.run(2, overflows)


def is_refused(rank, size):
    model = sharded_model("hook")
    with pytest.raises(ValueError, match="ExpertShard"):
        ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=0.1)
    optimizer = optim.LBFGS(model.parameters())

    def step_with(loss, _):
        loss.backward()
        optimizer.step(lambda: loss)

    with pytest.raises(NotImplementedError, match="shard"):
        train(model, optimizer, [0], size, rank, step_with)
    assert_same_state(model.state_dict(), stock_model().state_dict())


def test_optimizers_that_flatten_or_broadcast_are_refused():
    ranks.run(2, is_refused)


def under_fsdp(rank, size, kind):
    model, stock = sharded_model(kind), stock_model()
    shards = {each for each in model.parameters() if isinstance(each, ExpertShard)}
    fully_shard(
        model, mesh=dist.device_mesh.init_device_mesh("cpu", (size,)), ignored_params=shards
    )
    batch = tokens(size, 9)
    model(batch[rank, None], labels=batch[rank, None]).loss.backward()
    stock(batch, labels=batch).loss.backward()
    expected = dict(stock.named_parameters())
    for name, value in model.state_dict(keep_vars=True).items():
        assert_close(value.grad.full_tensor(), expected[name].grad, 2e-5, name)


@pytest.mark.parametrize("kind", ["hook", "block"])
def test_fsdp_around_the_experts_gives_all_gradients_one_scale(kind):
    ranks.run(2, under_fsdp, kind)


def adapted(model, **options):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options))


def adapts_attention(rank, size):
    models = [
        adapted(each, target_modules=["q_proj"]) for each in (sharded_model("hook"), stock_model())
    ]
    for model, place in zip(models, (rank, None), strict=True):
        train(model, optim.SGD(model.parameters(), lr=0.1), range(2), size, place)
    assert_same_state(models[0].state_dict(), models[1].state_dict(), 1e-5)


def test_lora_beside_the_experts():
    ranks.run(2, adapts_attention)
