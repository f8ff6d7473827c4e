"""Leaves each rank with its own experts, and keeps the model's methods right afterwards."""

import weakref
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from . import _activation, _hook, _placement, _replicas, _save
from ._families import IMPLEMENTATION, Experts, check_parameters, find_experts, parameter_names
from ._placement import Placement, group_of, placement_of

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
    if not placement and place[1] > 1 and _replicas.is_wrapped(experts):
        raise ValueError("call shard_experts before wrapping the model in DistributedDataParallel")


def _check_call(experts: Experts, _: object) -> None:
    """A forward hook for what would silently take one rank's experts for all of them."""
    implementation = experts.config._experts_implementation
    if implementation != IMPLEMENTATION:
        raise ValueError(f'sharded experts run only with "megaweave", not "{implementation}"')
    if experts.__dict__.get("_is_fsdp_managed_module"):
        raise ValueError("FSDP would mix different ranks' experts: use megaweave.hf.data_parallel")


def _keep_local(experts: Experts, placement: Placement, done: set[int]) -> None:
    for name in parameter_names(experts):
        parameter = getattr(experts, name)
        if id(parameter) not in done:
            done.add(id(parameter))
            # In place, so that tied weights stay tied and an optimizer keeps its parameters.
            parameter.grad = None
            parameter.data = parameter.data[placement.local].clone()
    experts.register_forward_pre_hook(_check_call)
    experts.register_state_dict_post_hook(_placement.label_state)
    experts.register_load_state_dict_pre_hook(_placement.select_state)


def _any_rank_unfinished(model: nn.Module, finished: bool, synced: bool, **_: Any) -> bool:
    """Stands in for generate's own vote, which asks the whole world and not the model's group."""
    unfinished = torch.tensor(int(not finished))
    if synced:
        dist.all_reduce(unfinished, group=group_of(model))
    return bool(unfinished)


def _adapt_methods(model: nn.Module, sharded: set[Experts]) -> None:
    for part in {*model.modules(), *_models}:
        if isinstance(part, PreTrainedModel) and not sharded.isdisjoint(part.modules()):
            methods = vars(part)
            methods["save_pretrained"] = partial(_save.save_pretrained, part)
            if isinstance(part, GenerationMixin):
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
        return model

    totals = {path: len(experts.down_proj) for path, experts in found.items()}
    done: set[int] = set()
    for path, experts in found.items():
        before = placement_of(experts)
        total = before.num_experts if before else totals[path]
        placement = Placement.on(ep_group, path or type(experts).__name__, total)
        if not before:
            _keep_local(experts, placement, done)
        setattr(experts, _placement.ATTRIBUTE, placement)
        setattr(experts, _hook.ATTRIBUTE, None)
    _adapt_methods(model, set(found.values()))
    return model
