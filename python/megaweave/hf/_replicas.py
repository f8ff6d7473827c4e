"""Data parallelism for the parameters that are not experts."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..sharding import ExpertShard
from ..sharding._modules import find_shards
from ..sharding._wrappers import average_gradients


def data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """What to call in training, so that every gradient is that of the mean of the ranks' losses.

    That is DistributedDataParallel over the model's `ep_group`, made with `options`, or the model
    itself if only its experts learn or there is one process. Collective.
    """
    shard = next(iter(find_shards(model).values()), None)
    if shard is None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError("the model's experts are not sharded: call shard_experts first")
        return model
    if all(isinstance(each, ExpertShard) for each in model.parameters() if each.requires_grad):
        average_gradients(model)
        return model
    group = shard._share.placement.group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("for data_parallel, the model's ep_group must be torch.distributed's")
    return DistributedDataParallel(model, process_group=group, **options)
