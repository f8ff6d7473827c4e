"""Whatever averages the other gradients, the experts' have the same scale."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import megaweave.hf
from hf.models import small_model
from megaweave import ExpertShard, MegaMoe, MegaMoeExperts
from support import ranks


class Model(nn.Module):
    def __init__(self, group):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.experts = nn.Linear(8, 8), MegaMoeExperts(8, 4, 4, 2, group)
        own = self.experts.local_experts
        parts = (torch.randn(4, 8, n)[own.start : own.stop].clone() for n in (8, 4))
        self.gate_up, self.down = (
            nn.Parameter(ExpertShard.from_local(each, 4, group) if group else each)
            for each in parts
        )

    def forward(self, x):
        routing = torch.tensor([[0, 3]] * len(x)), torch.ones(len(x), 2)
        return self.experts(self.first(x), *routing, (self.gate_up, self.down)).square().mean()


def train(rank, size, way):
    alone, model = Model(None), Model(dist.group.WORLD)
    mesh = init_device_mesh("cpu", (size,))
    if way == "fsdp":
        fully_shard(model, mesh=mesh, ignored_params={model.gate_up, model.down})
    elif way == "fsdp beside":
        fully_shard(model.first, mesh=mesh)
    elif way == "ddp beside":
        model.first = DistributedDataParallel(model.first)
    elif way == "replicate":
        replicate(model)
    x = torch.randn(size, 5, 8)
    alone(x.flatten(0, 1)).backward()
    model(x[rank]).backward()
    factor = size if way == "none" else 1
    torch.testing.assert_close(model.down.grad.full_tensor(), factor * alone.down.grad)


@pytest.mark.parametrize("way", ["fsdp", "fsdp beside", "ddp beside", "replicate", "none"])
def test_the_experts_gradient_is_a_mean_beside_a_wrapper(way):
    ranks.run(2, train, way)


def shard_late(rank, size):
    model = nn.Sequential(nn.Linear(8, 8))
    wrapped = DistributedDataParallel(model)
    model.append(MegaMoe(8, 4, 4, 2, dist.group.WORLD))
    with pytest.raises((ValueError, megaweave.Error), match="before wrapping"):
        wrapped(torch.randn(3, 8))


def test_sharding_inside_a_wrapper_is_refused():
    ranks.run(2, shard_late)


def save_alone(rank, size, folder):
    with pytest.raises(dcp.CheckpointException, match="written by fewer ranks"):
        dcp.save(Model(dist.group.WORLD).state_dict(), checkpoint_id=folder, no_dist=True)


def test_a_checkpoint_of_one_rank_is_refused(tmp_path):
    ranks.run(2, save_alone, tmp_path)


def save_experts_in_an_adapter(rank, size, folder):
    import peft

    model = megaweave.hf.shard_experts(small_model("qwen3_moe"), dist.group.WORLD)
    whole = model.model.layers[0].mlp.experts.down_proj.full_tensor()
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["experts"])
    peft.get_peft_model(model, config).save_pretrained(folder / str(rank))
    saved = load_file(folder / str(rank) / "adapter_model.safetensors")
    assert torch.equal(saved["base_model.model.model.layers.0.mlp.experts.down_proj"], whole)


def test_an_adapter_saves_all_experts(tmp_path):
    ranks.run(2, save_experts_in_an_adapter, tmp_path)
