"""Data parallelism around sharded experts.

A wrapper such as DistributedDataParallel keeps the other parameters the same on all ranks, and
averages their gradients. It must leave the shards alone, whose gradients need the same scale.
"""

import ctypes
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping as _composed
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from megaweave._operator import Tensors
from megaweave._stand_ins import Method, stands_in_for
from megaweave._workspace import Placement
from megaweave.sharding._modules import find_shards
from megaweave.sharding._tensor import ExpertShard, is_packed, to_local

# Set on each module inside a wrapper. FSDP sets the second itself.
_IN_DDP, _IN_FSDP = "_megaweave_in_ddp", "_is_fsdp_managed_module"
# Set on each parameter that DistributedDataParallel keeps the same on all ranks.
_REPLICATED = "_megaweave_replicated"

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
# By a module's id.
_parents: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# For each layer: how many wrappers there were when it last looked for one in its model.
_looked: weakref.WeakKeyDictionary[nn.Module, tuple[int, int]] = weakref.WeakKeyDictionary()


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, factor: float) -> Tensor:
        context.factor = factor
        # Autograd forbids writing to a view that a function returned, and models may write.
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


class _ScaleWeightGradient(ScaleGradient):
    @staticmethod
    def forward(context: Any, value: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return value.view_as(value)


def is_wrapped(module: nn.Module) -> bool:
    return any(module is inner for wrapper in _wrappers for inner in wrapper.modules())


def _check_world(ranks: int) -> None:
    if dist.get_world_size() != ranks:
        raise ValueError(
            f"FSDP or its like runs in a world of {dist.get_world_size()} ranks, but the experts "
            f"are sharded over {ranks}. Nothing would keep the copies of an expert the same"
        )


def check_fsdp(module: nn.Module, ranks: int) -> None:
    if getattr(module, _IN_FSDP, False):
        _check_world(ranks)


def _outermost(module: nn.Module) -> nn.Module:
    seen = {module}
    while (parent := _parents.get(id(module))) is not None and parent not in seen:
        if not any(child is module for child in parent.children()):
            break
        seen.add(module := parent)
    return module


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _averages(address: int) -> bool:
    """Takes a layer's id, which the compiler can pass. `fully_shard` and `replicate` have no hook,
    and may be applied to the layer's neighbours alone, so this looks through its whole model."""
    module: nn.Module = ctypes.cast(address, ctypes.py_object).value
    if getattr(module, _IN_DDP, False) or getattr(module, _IN_FSDP, False):
        return True
    count = len(_composed), len(_wrappers)
    if _looked.get(module, (0, 0)) == count:
        return False
    if is_wrapped(module):
        raise ValueError("shard the experts before wrapping the model in DistributedDataParallel")
    own = {module, *_outermost(module).parameters()}
    wrappers = (*_composed, *_wrappers)
    if any(not own.isdisjoint((*each.modules(), *each.parameters())) for each in wrappers):
        _check_world(module._layer.placement.size)  # type: ignore[union-attr, arg-type]
        setattr(module, _IN_DDP, True)
        return True
    _looked[module] = count
    return False


def averaged(module: nn.Module, placement: Placement, weights: Tensors) -> Tensors:
    """The experts' weights for a call of `module`, a layer on several ranks. It sums their
    gradients over the ranks, and beside a wrapper that sum must be a mean."""
    if not _averages(id(module)):
        return weights
    check_fsdp(module, placement.size)
    if any(getattr(each, _REPLICATED, False) for each in weights):
        raise ValueError(
            "DistributedDataParallel has taken this rank's experts for a copy of the other ranks'. "
            "Make their parameters from megaweave.ExpertShard.from_local"
        )
    return [
        _ScaleWeightGradient.apply(to_local(each, placement), 1 / placement.size)
        if isinstance(each, ExpertShard) and each.requires_grad
        else each
        for each in weights
    ]


def _ranks_of(shard: ExpertShard) -> list[int]:
    placement = shard._share.placement
    if isinstance(placement.group, dist.ProcessGroup):
        return sorted(dist.get_process_group_ranks(placement.group))
    return list(range(placement.size))


def only_shards_learn(model: nn.Module) -> bool:
    kinds = {isinstance(each, ExpertShard) for each in model.parameters() if each.requires_grad}
    return kinds == {True}


@stands_in_for("accelerate.accelerator", "Accelerator", "prepare_model")
def _prepare_model(
    stock: Method,
    accelerator: Any,
    model: nn.Module,
    device_placement: Any = None,
    evaluation_mode: bool = False,
) -> Any:
    """That mode only leaves DistributedDataParallel out."""
    if only_shards_learn(model):
        average_gradients(model)
        evaluation_mode = True
    return stock(accelerator, model, device_placement, evaluation_mode)


def _keep_shards_out_of_ddp(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """A module registration hook, which DDP calls before it broadcasts rank 0's parameters.

    DDP also reads names to ignore from the model, but those are wrong as soon as something else,
    such as torch.compile, stands between the two.
    """
    # Slicing a ModuleList registers modules, in the middle of a forward.
    if torch.compiler.is_compiling():
        return
    _parents[id(module)] = parent
    if not isinstance(parent, DistributedDataParallel) or name != "module" or module is None:
        return
    ranks = sorted(dist.get_process_group_ranks(parent.process_group))
    if only_shards_learn(module):
        raise ValueError(
            "only sharded experts learn, so DistributedDataParallel has nothing to average. Use "
            "megaweave.hf.data_parallel, or the model itself"
        )
    for path, shard in find_shards(module).items():
        if ranks != _ranks_of(shard):
            raise ValueError(
                f"DistributedDataParallel spans ranks {ranks}, but {path} is sharded over "
                f"{_ranks_of(shard)}. The two groups must have the same ranks"
            )
        # DDP spells a parameter of the outermost module both ways.
        parent.parameters_to_ignore.update((path, f".{path}"))
    # Nothing can be written to these, and nothing makes them differ.
    frozen = [
        path for path, each in module.named_parameters(remove_duplicate=False) if is_packed(each)
    ]
    parent.parameters_to_ignore.update(*((path, f".{path}") for path in frozen))
    for path, parameter in module.named_parameters() if average_gradients(module) else ():
        if path not in parent.parameters_to_ignore:
            setattr(parameter, _REPLICATED, True)
    _wrappers.add(parent)


def average_gradients(model: nn.Module) -> bool:
    """Has its layers on several ranks average from now on, and returns whether it has any."""
    found = False
    for module in model.modules():
        placement = getattr(vars(module).get("_layer"), "placement", None)
        if isinstance(placement, Placement) and placement.size > 1:
            setattr(module, _IN_DDP, found := True)
    return found


register_module_module_registration_hook(_keep_shards_out_of_ddp)
