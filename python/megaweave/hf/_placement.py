"""The record that a sharded experts module keeps of which experts it holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from .._workspace import Placement as Place
from .._workspace import _restore
from ..sharding import _modules
from ..sharding._share import Share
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

    @property
    def share(self) -> Share:
        group = self.process_group
        place = _restore(self.rank, self.size, self.in_world) if group is None else Place(group)
        return Share(self.num_experts, place)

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


def _describe(module: nn.Module) -> tuple[Sequence[str], Share] | None:
    placement = placement_of(module)
    return None if placement is None else (parameter_names(module), placement.share)


_modules.DESCRIBERS.append(_describe)


def group_of(model: nn.Module) -> dist.ProcessGroup | None:
    for module in model.modules():
        if placement := placement_of(module):
            return placement.group
    return None


def label_state(experts: Experts, state: dict[str, Any], prefix: str, _: object) -> None:
    """The state_dict hook in a pickle of version 0.1.0, whose parameters may still be plain."""
    _modules.label_module(experts)
    state.update(
        {prefix + name: getattr(experts, name).detach() for name in parameter_names(experts)}
    )


def select_state(
    experts: Experts, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """A load_state_dict hook."""
    _modules.select_state(experts, state, prefix, metadata)
