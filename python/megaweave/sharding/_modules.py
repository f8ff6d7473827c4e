"""Sharded parameters in modules: making them, finding them, and loading into them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from megaweave.sharding._share import Share
from megaweave.sharding._tensor import ExpertShard, label, own_part

# In the metadata of a state_dict of version 0.1.0: the start and stop of the experts that it holds.
_STORED_LABEL = "megaweave_experts"

# One for each kind of module that can be sharded. For such a module, it gives the names of the
# parameters that are spread, and this rank's share.
DESCRIBERS: list[Callable[[nn.Module], tuple[Sequence[str], Share] | None]] = []


def become_shard(parameter: nn.Parameter, local: Tensor, share: Share) -> None:
    """In place, so that tied weights stay tied and an optimizer keeps its parameters."""
    shard = nn.Parameter(label(local, share), parameter.requires_grad)
    hooks = {
        name: getattr(parameter, name)
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
    }
    # torch.utils.swap_tensors would refuse a parameter that an output's graph still refers to.
    torch._C._swap_tensor_impl(parameter, shard)
    parameter.__class__, shard.__class__ = shard.__class__, parameter.__class__
    vars(parameter).update(vars(shard))
    for name, registered in hooks.items():
        if registered:
            setattr(parameter, name, registered)


def _label(parameter: Any, share: Share) -> None:
    if isinstance(parameter, ExpertShard):
        if parameter._share.key == share.key:
            parameter._share = share
    elif type(parameter) is nn.Parameter and parameter.shape[:1] == (len(share.experts),):
        become_shard(parameter, parameter.detach(), share)


def label_module(module: nn.Module) -> None:
    """Makes shards of a sharded module's plain parameters, as a pickle of version 0.1.0 has them,
    and gives all its shards the module's group."""
    for names, share in filter(None, (describe(module) for describe in DESCRIBERS)):
        for name in names:
            _label(module._parameters.get(name), share)


def _label_assigned(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """A parameter registration hook: what a sharded module is given as its own is a shard."""
    for names, share in filter(None, (describe(module) for describe in DESCRIBERS)):
        if name in names:
            _label(parameter, share)


register_module_parameter_registration_hook(_label_assigned)


def find_shards(model: nn.Module) -> dict[str, ExpertShard]:
    """The sharded parameters, under every name that they have."""
    for module in model.modules():
        label_module(module)
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: each for name, each in parameters if isinstance(each, ExpertShard)}


def select_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    """For a load_state_dict hook. Makes this rank's shard of each entry that is known to hold this
    rank's experts, and refuses any other before the module changes."""
    label_module(module)
    for name, parameter in module._parameters.items():
        key = prefix + name
        if isinstance(parameter, ExpertShard) and isinstance(state.get(key), Tensor):
            state[key] = parameter.with_local(_select(key, state[key], metadata, parameter._share))


def _select(key: str, value: Tensor, metadata: dict[str, Any], share: Share) -> Tensor:
    if isinstance(value, ExpertShard):
        return own_part(value, share, key)
    if value.shape[:1] != (share.num_experts,) and _STORED_LABEL in metadata:
        start, stop = metadata[_STORED_LABEL]
        if range(start, stop) != share.experts:
            raise ValueError(f"{key} holds experts {start}:{stop}, but this rank has {share}")
        return value
    local = own_part(value, share, key)
    # As a parameter, a slice would keep all experts alive.
    return local.clone() if metadata.get("assign_to_params_buffers") else local
