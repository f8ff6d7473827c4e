"""Saves a sharded model as an ordinary checkpoint."""

import inspect
import os
import threading
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from .._errors import Error
from ..block import _sharded as blocks
from ..experts import MegaMoeExperts
from ._placement import Placement, sharded_parameters

_RULE = "every rank must call save_pretrained on a sharded model, not rank 0 alone"
_SECONDS_BEFORE_WARNING = 20


def _meet(group: dist.ProcessGroup) -> None:
    """Runs a layer without tokens. Unlike a gloo call, it names a rank that does something else."""
    layer = MegaMoeExperts(
        1, 1, group.size(), 1, ep_group=group, layout="out_in", name="save_pretrained"
    )
    nothing = torch.zeros(0, 1, dtype=torch.float32)
    weights = (nothing.new_zeros(1, 2, 1), nothing.new_zeros(1, 1, 1))
    reminder = threading.Timer(_SECONDS_BEFORE_WARNING, warnings.warn, [f"waiting: {_RULE}"])
    reminder.start()
    try:
        layer(nothing, nothing.long(), nothing, weights)
    except Error as error:
        error.args = (f"{_RULE}: {error}", *error.args[1:])
        raise
    finally:
        reminder.cancel()


def _own_parts(
    state: dict[str, Tensor], placements: dict[str, Placement], group: dist.ProcessGroup
) -> dict[str, Tensor]:
    """This rank's experts in `state`. The ranks must agree, as gloo aborts on a wrong size."""
    parts = {}
    outline = {}
    for key, placement in placements.items():
        if key in state:
            local = placement.local
            is_whole = len(state[key]) == placement.num_experts
            part = parts[key] = state[key][local] if is_whole else state[key]
            outline[key] = (len(part) == local.stop - local.start, part.shape[1:], part.dtype)
    outlines = [outline] * group.size()
    dist.all_gather_object(outlines, outline, group=group)
    for key in placements:
        entries = {each.get(key) for each in outlines}
        if len(entries) > 1 or any(entry and not entry[0] for entry in entries):
            raise ValueError(f"the ranks' state_dicts do not add up to all experts of {key}")
    return parts


def _gather(part: Tensor, placement: Placement, writer: int) -> Tensor:
    """All experts on the rank `writer`. The others get their own part back."""
    if placement.rank != writer:
        if len(part):
            dist.send(part.contiguous(), group=placement.group, group_dst=writer)
        return part
    whole = part.new_empty(placement.num_experts, *part.shape[1:])
    for rank in range(placement.size):
        place = whole[placement.experts_of(rank)]
        if rank == writer:
            place.copy_(part)
        elif len(place):
            dist.recv(place, group=placement.group, group_src=rank)
    return whole


@torch.no_grad()
def save_pretrained(
    model: PreTrainedModel, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> None:
    """Stands in for the model's own method. Collective; returns once the files are written."""
    blocks.refuse(model, "save_pretrained")
    stock = type(model).save_pretrained
    call = inspect.signature(stock).bind(model, save_directory, *args, **kwargs)
    sharded = sharded_parameters(model)
    group = next(iter(sharded.values()))[1].group
    _meet(group)
    ranks = dist.get_process_group_ranks(group)
    if 0 not in ranks:
        raise ValueError(
            f"transformers writes checkpoints from rank 0 only, and this model is on ranks {ranks}"
        )
    writer = ranks.index(0)

    given = call.arguments.get("state_dict")
    state = dict(model.state_dict() if given is None else given)
    # Tied experts must stay one tensor, or the checkpoint would hold them twice.
    gathered: dict[int, Tensor] = {}
    placements = {key: placement for key, (_, placement) in sharded.items()}
    for key, part in _own_parts(state, placements, group).items():
        identity = id(sharded[key][0])
        if identity not in gathered:
            gathered[identity] = _gather(part, placements[key], writer)
        state[key] = gathered[identity]

    failure: list[str | None] = [None]
    try:
        if group.rank() == writer:
            # transformers only logs this.
            if os.path.isfile(save_directory):
                raise NotADirectoryError(f"{save_directory} is a file, not a folder")
            call.arguments["state_dict"] = state
            stock(*call.args, **call.kwargs)
    except BaseException as error:
        failure[0] = repr(error)
        raise
    finally:
        dist.broadcast_object_list(failure, src=0, group=group)
    if failure[0]:
        raise OSError(f"rank 0 could not save to {save_directory}: {failure[0]}")
