"""What keeps one rank's experts from being taken for another's, or for all."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from megaweave.experts._operands import PARTS

# The MegaMoe modules that are spread over several ranks.
_layers: weakref.WeakSet[Any] = weakref.WeakSet()


def track(layer: Any) -> None:
    if layer._layer.placement.size > 1:
        _layers.add(layer)


def parameters(model: nn.Module | None = None) -> Iterator[tuple[str, nn.Parameter, Any]]:
    """The path, parameter and group of each sharded one, in `model` or else in this process."""
    layers = [("", layer) for layer in _layers] if model is None else model.named_modules()
    for path, layer in layers:
        for part in PARTS if layer in _layers else ():
            if (parameter := getattr(layer, part)) is not None:
                yield f"{path}.{part}".lstrip("."), parameter, layer.ep_group


def refuse(model: nn.Module, what: str) -> None:
    for path, _, _ in parameters(model):
        raise ValueError(
            f"{what} would take one rank's experts for all of them: {path} belongs to a MegaMoe "
            "with an ep_group. Keep transformers' own block, and use megaweave.hf.shard_experts"
        )


def _refuse_ddp(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """A module registration hook, which DDP calls before it broadcasts rank 0's parameters."""
    if (
        _layers
        and isinstance(parent, DistributedDataParallel)
        and name == "module"
        and module is not None
    ):
        refuse(module, "DistributedDataParallel")


register_module_module_registration_hook(_refuse_ddp)


def label_state(layer: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """A state_dict hook. Shapes alone do not tell one rank's experts from another's."""
    metadata["megaweave_experts"] = (layer.local_experts.start, layer.local_experts.stop)


def select_state(
    layer: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """A load_state_dict hook: takes this rank's part of whole tensors, and no other rank's."""
    take_experts(
        state, [prefix + part for part in PARTS], metadata, layer.local_experts, layer.num_experts
    )


def take_experts(
    state: dict[str, Any], keys: list[str], metadata: dict[str, Any], local: Any, total: int
) -> None:
    """`local` is the range or the slice of this rank's experts."""
    start, stop = metadata.get("megaweave_experts", (local.start, local.stop))
    for key in keys:
        if key not in state:
            continue
        if state[key].shape[:1] == (total,):
            state[key] = state[key][local.start : local.stop]
        elif (start, stop) != (local.start, local.stop):
            raise ValueError(
                f"{key} holds experts {start}:{stop}, but this rank has {local.start}:{local.stop}."
                " A sharded model's state_dict is one rank's; a checkpoint of all experts loads on "
                "any rank"
            )
