"""Leaves each rank with its own experts, and keeps the model's methods right afterwards."""

import weakref
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ..sharding import ExpertShard, _modules, _wrappers
from . import _activation, _hook, _peft, _placement
from ._families import IMPLEMENTATION, Experts, check_parameters, find_experts, parameter_names
from ._placement import Placement, placement_of

Model = TypeVar("Model", bound=nn.Module)

_models: weakref.WeakSet[PreTrainedModel] = weakref.WeakSet()


def note_model(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """A module registration hook. If a part is sharded, the models around it must know."""
    if isinstance(parent, PreTrainedModel):
        _models.add(parent)


def _check(path: str, experts: Experts, group: dist.ProcessGroup | None) -> None:
    if experts._is_expert_parallel:
        raise ValueError(f"{path} is already split by transformers' own expert parallelism")
    check_parameters(experts)
    _activation.identify(experts, _hook.sizes(experts)[2])
    place = (0, 1) if group is None else (group.rank(), group.size())
    placement = placement_of(experts)
    if placement and (placement.rank, placement.size) != place:
        raise ValueError(
            f"{path} holds only the experts of rank {placement.rank} of {placement.size}, so it "
            f"cannot become rank {place[0]} of {place[1]}"
        )
    if not placement and place[1] > 1 and _wrappers.is_wrapped(experts):
        raise ValueError("call shard_experts before wrapping the model in DistributedDataParallel")
    names = parameter_names(experts)
    if place[1] > 1 and not experts._parameters.keys() >= set(names):
        raise ValueError(f"{path} is pruned or parametrized, which must come after shard_experts")
    if place[1] > 1 and getattr(getattr(experts, "_hf_hook", None), "offload", False):
        raise ValueError(f"{path} is offloaded. Pass the device_map to load_sharded instead")


def _check_call(experts: Experts, _: object) -> None:
    """A forward hook for what would silently take one rank's experts for all of them."""
    implementation = experts.config._experts_implementation
    if implementation != IMPLEMENTATION:
        raise ValueError(f'sharded experts run only with "megaweave", not "{implementation}"')
    _wrappers.check_fsdp(experts, getattr(experts, _placement.ATTRIBUTE).size)
    if type(experts._parameters.get("down_proj")) is nn.Parameter:
        _modules.label_module(experts)


def _keep_local(experts: Experts, placement: Placement) -> None:
    share = placement.share
    for name in parameter_names(experts):
        parameter = getattr(experts, name)
        # A tied one has had its turn.
        if not isinstance(parameter, ExpertShard):
            _modules.become_shard(parameter, share.select(parameter.detach()).clone(), share)
    experts.register_forward_pre_hook(_check_call)
    experts.register_load_state_dict_pre_hook(_placement.select_state)


def _any_rank_unfinished(model: nn.Module, finished: bool, synced: bool, **_: Any) -> bool:
    """Stands in for generate's own vote, which asks the whole world and not the model's group. That
    may have only NCCL, so this goes through SHMEM."""
    unfinished = torch.tensor(int(not finished), device="cpu")
    if synced:
        placement = next(filter(None, map(placement_of, model.modules())))
        unfinished = placement.share.all_gather(unfinished, "each step of generate")
    return bool(unfinished.any())


def _adapt_methods(model: nn.Module, sharded: set[Experts]) -> None:
    for part in {*model.modules(), *_models}:
        if isinstance(part, GenerationMixin) and not sharded.isdisjoint(part.modules()):
            methods = vars(part)
            methods["generate"] = partial(part.generate, synced_gpus=True)
            methods["_has_unfinished_sequences"] = partial(_any_rank_unfinished, part)


def shard_experts(model: Model, ep_group: dist.ProcessGroup | None) -> Model:
    """Drops the other ranks' experts from `model`, switches it to Megaweave, and returns it.

    Rank r of R keeps experts r*E//R up to (r+1)*E//R. From then on forward, backward, generate,
    save_pretrained and gradient clipping are collective. With None or a group of one, the model is
    only checked and switched. A refused model is left as it was.
    """
    if ep_group is not None and not isinstance(ep_group, dist.ProcessGroup):
        raise TypeError(
            f"ep_group must be None or a torch.distributed group of this process, not {ep_group!r}"
        )
    found = find_experts(model)
    for path, experts in found.items():
        _check(path, experts, ep_group)
    for experts in found.values():
        experts.config._experts_implementation = IMPLEMENTATION
    if ep_group is None or ep_group.size() == 1:
        _peft.adopt_adapters(model)
        return model

    totals = {path: len(experts.down_proj) for path, experts in found.items()}
    for path, experts in found.items():
        before = placement_of(experts)
        total = before.num_experts if before else totals[path]
        placement = Placement.on(ep_group, path or type(experts).__name__, total)
        if not before:
            _keep_local(experts, placement)
        setattr(experts, _placement.ATTRIBUTE, placement)
        setattr(experts, _hook.ATTRIBUTE, None)
        _modules.label_module(experts)
    _peft.adopt_adapters(model)
    _adapt_methods(model, set(found.values()))
    return model
