"""Torch tensors that a program reads, or writes gradients to, where they lie."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from megaweave import _abi, _plain
from megaweave._checks import check_tensor
from megaweave._launch import FLOATS
from megaweave._workspace import Placement
from megaweave.experts._options import choose_precision
from megaweave.packed._tensor import PackedTensor
from megaweave.sharding._slice import local_of
from megaweave.sharding._tensor import ExpertShard, is_packed, to_local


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
        if isinstance(tensor, PackedTensor):
            return tensor
        check_tensor(self.name, tensor, tuple(FLOATS))
        _plain.check_memory(self.name, tensor)
        if tensor.is_neg():
            raise ValueError(f"{self.name} is a negated view, which cannot be read in place")
        return tensor

    def describe(self, local: Tensor) -> Any:
        return describe(self.name, local, self.is_vector)


def describe(name: str, tensor: Tensor, is_vector: bool = False) -> Any:
    """The mw_weight of one matrix or vector, or of one for each expert."""
    if isinstance(tensor, PackedTensor):
        if is_vector or tensor._is_transposed:
            raise ValueError(f"{name} is packed, so it must be matrices that are not transposed")
        return tensor._only_piece().describe()
    view = tensor.unsqueeze(-2) if is_vector else tensor
    view = view if view.dim() == 3 else view[None]
    # The stride of an axis with one entry means nothing.
    expert, output, inner = (
        s if n > 1 else 1 for s, n in zip(view.stride(), view.shape, strict=True)
    )
    if 1 not in (output, inner) or (is_vector and inner != 1):
        raise ValueError(
            f"{name} has strides {tensor.stride()}; its rows or columns must be contiguous"
        )
    strides = (0, 0, 0) if view.is_contiguous() else (expert, output, inner)
    return _abi.Weight(view.data_ptr(), FLOATS[view.dtype], strides)


def precision_code(given: str | None, *weights: Tensor | None) -> int:
    return _abi.PRECISIONS.index(
        choose_precision(given, any(is_packed(local_of(each)) for each in weights))
    )


class Places:
    """Where some tensors lie. Each call looks, so the loops are those of built-in functions."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        tensors = list(tensors)
        self._shards = [each for each in tensors if isinstance(each, ExpertShard)]
        self._locals = [each._local for each in self._shards]
        local = [*self._locals, *(each for each in tensors if not isinstance(each, ExpertShard))]
        self._packed = [each for each in local if isinstance(each, PackedTensor)]
        self._plain = [each for each in local if not isinstance(each, PackedTensor)]
        self._blocks = [t for each in self._packed for piece in each._pieces for t in piece.tensors]
        self._found = self._find()

    def _find(self) -> list[Any]:
        return [
            *map(id, map(operator.attrgetter("_local"), self._shards)),
            *map(operator.attrgetter("_pieces"), self._packed),
            *map(Tensor.data_ptr, self._blocks),
            *map(Tensor.data_ptr, self._plain),
            *map(Tensor.stride, self._plain),
            *map(operator.attrgetter("dtype", "shape"), self._plain),
        ]

    def hold(self) -> bool:
        try:
            return self._find() == self._found
        except (AttributeError, RuntimeError, TypeError):
            # One has been swapped for a tensor of another kind.
            return False
