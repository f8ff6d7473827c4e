"""A weight of which this rank holds some output rows."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from megaweave import _abi, _loader, _storage
from megaweave._workspace import Placement
from megaweave.packed._piece import Piece
from megaweave.packed._tensor import PackedTensor


def slice_of(count: int, grain: int, rank: int, ranks: int) -> range:
    function = _loader.library()["mw_slice_of"]
    function.restype = _abi.Slice
    own = function(ctypes.c_int64(count), ctypes.c_int64(grain), rank, ranks)
    return range(own.first, own.first + own.count)


def scaled(rows: range, factor: int, offset: int = 0) -> range:
    return range(rows.start * factor + offset, rows.stop * factor + offset)


def copy_rows(tensor: Tensor, axis: int, runs: Sequence[range]) -> Tensor:
    """Into pages that this process touches first, so that they lie on its NUMA node."""
    shape = [*tensor.shape]
    shape[axis] = sum(map(len, runs))
    copy = _storage.own_pages(shape, tensor.dtype)
    for run, place in zip(runs, copy.split([*map(len, runs)], axis), strict=True):
        place.copy_(tensor.narrow(axis, run.start, len(run)))
    return copy


def _copy_piece(piece: Piece, runs: Sequence[range]) -> Piece:
    blocks = copy_rows(piece.blocks, -2, runs)
    if piece.scales is None:
        return Piece(piece.format, blocks)
    # A block of scales is cut where the rows are.
    step = math.gcd(piece.block[0], *(run.start for run in runs), *map(len, runs[:-1]))
    index = torch.tensor([row // piece.block[0] for run in runs for row in run[::step]])
    return Piece(piece.format, blocks, piece.scales[..., index, :], (step, piece.block[1]))


def _copy_packed(tensor: PackedTensor, runs: Sequence[range]) -> PackedTensor:
    if len(tensor._pieces) > 1:
        own = runs[0]
        runs = [range(own.start // 2, own.stop // 2) if tensor._is_interleaved else own]
    return tensor._like([_copy_piece(piece, runs) for piece in tensor._pieces])


class RowSlice(Tensor):
    """It has the whole weight's shape and no operators, so only a graph can read it."""

    _local: Tensor
    _runs: Sequence[range]  # Of the outputs.
    _gathered: int  # The columns of the result that the ranks put together, or 0.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, local: Tensor, runs: Sequence[range], gathered: int) -> RowSlice:
        with torch.inference_mode(False):
            tensor: RowSlice = Tensor._make_wrapper_subclass(
                cls, like.shape, dtype=like.dtype, device=torch.device("cpu")
            )
        tensor._local, tensor._runs, tensor._gathered = local, runs, gathered
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    @staticmethod
    def cut(whole: Tensor, axis: int, runs: Sequence[range], gathered: int) -> RowSlice:
        whole = whole.detach()
        if isinstance(whole, PackedTensor):
            return RowSlice(whole, _copy_packed(whole, runs), runs, gathered)
        return RowSlice(whole, copy_rows(whole, axis, runs), runs, gathered)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._local.nbytes

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"RowSlice(shape={list(self.shape)}, outputs={list(self._runs)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return RowSlice(args[0], args[0]._local, args[0]._runs, args[0]._gathered)
        return refuse(str(func))

    def _refuse_memory(self, *_: object, **__: object) -> NoReturn:
        refuse("reading, copying or saving them")

    data_ptr = numpy = share_memory_ = __dlpack__ = storage = untyped_storage = _refuse_memory
    tolist = __deepcopy__ = __reduce_ex__ = _refuse_memory


def refuse(what: str, *_: object, **__: object) -> NoReturn:
    raise TypeError(
        f'with placement="slices", a rank holds only some rows of the weights, so {what} is '
        'refused. Load the model with placement="experts"'
    )


def local_of(tensor: Any) -> Any:
    return tensor._local if isinstance(tensor, RowSlice) else tensor


def gathered_of(tensor: Any) -> int:
    return tensor._gathered if isinstance(tensor, RowSlice) else 0


def own_rows(count: int, placement: Placement) -> range:
    return slice_of(count, _abi.SLICE_GRAIN, placement.rank, placement.size)
