"""Data parallelism for the parameters that are not experts."""

import weakref
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..block import _sharded as blocks
from ._placement import group_of, sharded_parameters

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def is_wrapped(module: nn.Module) -> bool:
    return any(module is inner for wrapper in _wrappers for inner in wrapper.modules())


def keep_experts_out_of_ddp(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """A module registration hook, which DDP calls before it broadcasts rank 0's parameters.

    DDP also reads names to ignore from the model, but those are wrong as soon as something else,
    such as torch.compile, stands between the two.
    """
    if not isinstance(parent, DistributedDataParallel) or name != "module" or module is None:
        return
    ranks = sorted(dist.get_process_group_ranks(parent.process_group))
    for path, (_, placement) in sharded_parameters(module).items():
        expert_ranks = sorted(dist.get_process_group_ranks(placement.group))
        if ranks != expert_ranks:
            raise ValueError(
                f"DistributedDataParallel spans ranks {ranks}, but {path} is sharded over "
                f"{expert_ranks}. The two groups must have the same ranks"
            )
        # DDP spells a parameter of the outermost module both ways.
        parent.parameters_to_ignore.update((path, f".{path}"))
    _wrappers.add(parent)


def data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """What to call in training, so that every gradient is that of the mean of the ranks' losses.

    That is DistributedDataParallel over the model's `ep_group`, made with `options`, or the model
    itself if only its experts learn or there is one process. Collective.
    """
    blocks.refuse(model, "data_parallel")
    group = group_of(model)
    if group is None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError("the model's experts are not sharded: call shard_experts first")
        return model
    sharded = {id(parameter) for parameter, _ in sharded_parameters(model).values()}
    if all(id(p) in sharded for p in model.parameters() if p.requires_grad):
        return model
    return DistributedDataParallel(model, process_group=group, **options)
