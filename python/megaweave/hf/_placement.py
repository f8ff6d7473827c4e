"""The record that a sharded experts module keeps of which experts it holds."""

from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from ..block._sharded import take_experts
from ._families import Experts, parameter_names

ATTRIBUTE = "_megaweave_placement"


@dataclass(frozen=True)
class Placement:
    name: str
    num_experts: int
    rank: int
    size: int
    in_world: bool
    process_group: dist.ProcessGroup | None

    @classmethod
    def on(cls, group: dist.ProcessGroup, name: str, num_experts: int) -> "Placement":
        return cls(name, num_experts, group.rank(), group.size(), group is dist.group.WORLD, group)

    def experts_of(self, rank: int) -> slice:
        total = self.num_experts
        return slice(rank * total // self.size, (rank + 1) * total // self.size)

    @property
    def local(self) -> slice:
        return self.experts_of(self.rank)

    @property
    def group(self) -> dist.ProcessGroup:
        if self.process_group is not None:
            return self.process_group
        world: dist.ProcessGroup | None = dist.group.WORLD if self.in_world else None
        if world is None or (world.rank(), world.size()) != (self.rank, self.size):
            raise ValueError(
                f"{self.name} was unpickled with the experts of rank {self.rank} of {self.size}. "
                "Call shard_experts with a group in which this process has that place"
            )
        return world

    # A process group can be neither copied nor pickled.
    def __deepcopy__(self, memo: object) -> "Placement":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, process_group=None))


def placement_of(module: nn.Module) -> Placement | None:
    placement: Placement | None = vars(module).get(ATTRIBUTE)
    return placement


def sharded_parameters(model: nn.Module) -> dict[str, tuple[nn.Parameter, Placement]]:
    """The parameters that differ from rank to rank, under every name that they have."""
    return {
        f"{path}.{name}".lstrip("."): (getattr(module, name), placement)
        for path, module in model.named_modules(remove_duplicate=False)
        if (placement := placement_of(module))
        for name in parameter_names(module)
    }


def group_of(model: nn.Module) -> dist.ProcessGroup | None:
    for module in model.modules():
        if placement := placement_of(module):
            return placement.group
    return None


def label_state(
    experts: Experts, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    """A state_dict hook. Shapes alone do not tell one rank's experts from another's."""
    local = getattr(experts, ATTRIBUTE).local
    metadata["megaweave_experts"] = (local.start, local.stop)


def select_state(
    experts: Experts, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """A load_state_dict hook: takes this rank's part of whole tensors, and no other rank's."""
    placement: Placement = getattr(experts, ATTRIBUTE)
    keys = [prefix + name for name in parameter_names(experts)]
    take_experts(state, keys, metadata, placement.local, placement.num_experts)
