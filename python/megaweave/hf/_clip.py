"""Gradient norms that count every rank's experts."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import clip_grad

from ..block import _sharded as blocks
from ._placement import sharded_parameters

_local_norm = torch.nn.utils.get_total_norm

# A gradient does not know its parameter, so the sharded modules that have run are kept here.
_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@torch.no_grad()
@functools.wraps(_local_norm)
def _global_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    groups = {
        id(parameter.grad): placement.group
        for module in _modules
        for parameter, placement in sharded_parameters(module).values()
        if parameter.grad is not None
    }
    groups.update({id(p.grad): group for _, p, group in blocks.parameters() if p.grad is not None})
    parts: dict[dist.ProcessGroup | None, list[Tensor]] = {}
    for tensor in tensors:
        parts.setdefault(groups.get(id(tensor)), []).append(tensor)
    if parts.keys() <= {None}:
        return _local_norm(tensors, norm_type, error_if_nonfinite, *args, **kwargs)

    if not all(group is None or isinstance(group, dist.ProcessGroup) for group in parts):
        raise ValueError("to clip a MegaMoe's gradients, its ep_group must be torch.distributed's")

    norms = []
    for group, part in parts.items():
        # A rank may hold no experts, and the largest of no values is an error.
        norm = _local_norm([t for t in part if t.numel()], norm_type, False, *args, **kwargs)
        gathered = [norm.double()]
        if group is not None:
            gathered = [torch.empty((), dtype=torch.float64) for _ in range(group.size())]
            dist.all_gather(gathered, norm.double(), group=group)
        norms += gathered
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    total: Tensor = _local_norm(norms, norm_type, error_if_nonfinite)
    return total.to(kwargs.get("dtype") or dtype)


def register(experts: nn.Module) -> None:
    """Makes PyTorch's own clipping global for this sharded module's gradients.

    A local norm would silently let the replicas drift apart, and PyTorch has no hook here. Its
    clip_grad_norm_ looks this function up at each call, so it does not matter who imported what.
    """
    _modules.add(experts)
    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = _global_norm


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clips by the norm that one process would see, and returns that norm. Collective."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = _global_norm(gradients, norm_type, error_if_nonfinite)
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
