"""Torch tensors that a program reads, or writes gradients to, where they lie."""

import dataclasses
from typing import Any

from torch import Tensor

from megaweave import _abi, _plain
from megaweave._checks import check_tensor
from megaweave._launch import FLOATS
from megaweave._workspace import Placement
from megaweave.sharding._tensor import ExpertShard, to_local


@dataclasses.dataclass(frozen=True)
class Bound:
    name: str
    source: Tensor
    is_vector: bool
    # Whether it has a matrix or a vector for each expert, and whether those are spread over ranks.
    is_grouped: bool
    is_sharded: bool
    shape: tuple[int, ...]
    is_gradient: bool = False
    accumulate: bool = False

    def place(self) -> tuple[Any, ...]:
        """It must be bound again when this changes."""
        source = self.source
        local = source._local if isinstance(source, ExpertShard) else source
        return local.data_ptr(), local.dtype, local.shape, local.stride()

    def local(self, placement: Placement) -> Tensor:
        """What this rank reads. It keeps the memory alive."""
        tensor = self.source.detach()
        if tuple(tensor.shape) != self.shape:
            raise ValueError(
                f"{self.name} had shape {list(self.shape)}, and now has {tensor.shape}"
            )
        if isinstance(tensor, ExpertShard):
            if not self.is_sharded:
                raise ValueError(f"{self.name} is a shard, which only the experts node takes")
            tensor = to_local(tensor, placement)
        elif self.is_sharded:
            share = placement.share(len(tensor))
            tensor = tensor[share.start : share.stop]
        check_tensor(self.name, tensor, tuple(FLOATS))
        _plain.check_memory(self.name, tensor)
        if tensor.is_neg():
            raise ValueError(f"{self.name} is a negated view, which cannot be read in place")
        return tensor

    def describe(self, local: Tensor) -> Any:
        """An mw_weight."""
        view = local.unsqueeze(-2) if self.is_vector else local
        view = view if self.is_grouped else view[None]
        # The stride of an axis with one entry means nothing.
        expert, output, inner = (
            s if n > 1 else 1 for s, n in zip(view.stride(), view.shape, strict=True)
        )
        if 1 not in (output, inner) or (self.is_vector and inner != 1):
            raise ValueError(
                f"{self.name} has strides {local.stride()}; its rows or columns must be contiguous"
            )
        strides = (0, 0, 0) if view.is_contiguous() else (expert, output, inner)
        return _abi.Weight(view.data_ptr(), FLOATS[view.dtype], strides)
