"""Packed matrices of one format: their checks, their C descriptor, decoding and making them."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from megaweave import _abi, _loader, _plain, _storage
from megaweave._checks import check_size, check_tensor
from megaweave._launch import FLOATS

_SCALES = {**FLOATS, torch.uint8: _abi.Dtype.E8M0, torch.float8_e8m0fnu: _abi.Dtype.E8M0}
# What checkpoints store codes as.
_CODES = (torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn)
# GGUF files have these beside the quantised ones, and they are read in place just the same.
FLOAT_FORMATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# The elements that a thread packs at a time.
_BATCH = 1 << 20


@functools.cache
def traits_of(name: str) -> Any:
    if dtype := FLOAT_FORMATS.get(name):
        return _abi.FormatTraits(FLOATS[dtype], 1, dtype.itemsize)
    traits = _abi.FormatTraits()
    _loader.check(_loader.library().mw_format_named(_abi.encode(name), ctypes.byref(traits)))
    return traits


def _in_place(tensor: Tensor) -> Tensor:
    """Rows must be contiguous, and the axes before them evenly spaced."""
    is_usable = (
        tensor.dim() <= 3 and tensor.stride(-1) == 1 and tensor.stride(-2) >= tensor.size(-1)
    )
    return tensor if is_usable else tensor.contiguous()


def _strides(tensor: Tensor) -> tuple[int, int, int]:
    if tensor.is_contiguous():
        return 0, 0, 0
    return tensor.stride(0) if tensor.dim() == 3 else 0, max(tensor.stride(-2), 1), 1


def _scale_block(shape: tuple[int, ...], scales: Tensor, given: Any) -> tuple[int, int]:
    """Without a `given` one, only a block that divides the matrix is taken."""
    sizes, counts = shape[-2:], tuple(scales.shape[-2:])
    fits = scales.dim() == len(shape) and scales.shape[:-2] == shape[:-2] and 0 not in counts
    if given is None and fits and all(n % c == 0 for n, c in zip(sizes, counts, strict=True)):
        given = sizes[0] // counts[0], sizes[1] // counts[1]
        # 192 rows with two scales are 96 and 96, or the usual 128 and 64.
        if any(
            b != 128 and 1 < c == -(-n // 128) for n, c, b in zip(sizes, counts, given, strict=True)
        ):
            given = None
    if given is None and fits:
        raise ValueError(
            f"scales {list(scales.shape)} do not tell the blocks of a matrix {list(shape)}; pass "
            "block=(outputs, inputs)"
        )
    block = (1, 1) if given is None else tuple(check_size("block", each) for each in given)
    if not fits or counts != tuple(-(-n // b) for n, b in zip(sizes, block, strict=True)):
        each = f" in blocks of {list(block)}" if given else ""
        raise ValueError(f"scales {list(scales.shape)} do not fit a matrix {list(shape)}{each}")
    return block[0], block[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    format: str
    blocks: Tensor  # uint8 [..., N, bytes of a row]
    scales: Tensor | None = None
    block: tuple[int, int] = (0, 0)  # The outputs and inputs that share one of `scales`.
    is_part: bool = False  # It is a view of some of another's matrices.

    @staticmethod
    def checked(name: str, blocks: Tensor, scales: Tensor | None, block: Any) -> Piece:
        if not isinstance(name, str):
            raise TypeError(f"a format is a name such as 'q4_k', not {type(name).__name__}")
        piece = Piece(name, blocks, scales)
        traits = piece.traits
        if bool(traits.has_scales) != (scales is not None) or (block and scales is None):
            raise ValueError(f"{name} {'needs' if traits.has_scales else 'takes no'} scales")
        check_tensor(f"the blocks of {name}", blocks, _CODES if traits.has_scales else _CODES[:1])
        _plain.check_memory("blocks", blocks)
        if name == "mxfp4" and scales is not None and blocks.dim() == scales.dim() + 1:
            blocks = blocks.flatten(-2)
        if blocks.dim() < 2 or 0 in blocks.shape[-2:]:
            raise ValueError(f"blocks has shape {list(blocks.shape)}; it must be [..., N, bytes]")
        blocks = _in_place(blocks.detach()).view(torch.uint8)
        if blocks.shape[-1] % traits.block_bytes:
            raise ValueError(
                f"rows of {blocks.shape[-1]} bytes are not whole {name} blocks, which have "
                f"{traits.block_bytes}"
            )
        if name in FLOAT_FORMATS and any(n % traits.block_bytes for n in blocks.stride()[:-1]):
            blocks = blocks.contiguous()
        if scales is None:
            return Piece(name, blocks)
        check_tensor("scales", scales, tuple(_SCALES))
        _plain.check_memory("scales", scales)
        shape = Piece(name, blocks, scales).shape
        block = _scale_block(shape, scales, block)
        if block[1] % traits.group and block[1] < shape[-1]:
            raise ValueError(
                f"a scale for {block[1]} inputs does not fit {name}, which needs one for a "
                f"multiple of {traits.group} or for a whole row"
            )
        return Piece(name, blocks, _in_place(scales.detach().resolve_neg()), block)

    @property
    def traits(self) -> Any:
        """safetensors' MXFP4 has its nibbles in another order than ggml's."""
        return traits_of(
            "fp4" if self.format == "mxfp4" and self.scales is not None else self.format
        )

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        *others, size = self.blocks.shape
        return *others, size // self.traits.block_bytes * self.traits.block

    @property
    def tensors(self) -> list[Tensor]:
        return [self.blocks] if self.scales is None else [self.blocks, self.scales]

    @functools.cached_property
    def _forms(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        expert, output, inner = _strides(self.blocks)
        unit = self.traits.block_bytes if self.format in FLOAT_FORMATS else 1
        own = self.traits.dtype, expert // unit, output // unit, inner, 0
        if self.scales is None:
            return own, (0,) * 7
        return own, (_SCALES[self.scales.dtype], *self.block, *_strides(self.scales))

    def fields(self) -> tuple[int, ...]:
        """The scalars of an mw_weight."""
        own, scales = self._forms
        apart = () if self.scales is None else (self.scales.data_ptr(),)
        return self.blocks.data_ptr(), *own, *apart, *scales

    def describe(self) -> Any:
        f = self.fields()
        return _abi.Weight(*f[:2], f[2:5], f[5], (*f[6:10], f[10:]))

    def map(self, function: Callable[[Tensor], Tensor]) -> Piece:
        """`function` must keep the last two axes."""
        mapped = [_in_place(function(each)) for each in self.tensors]
        return Piece(self.format, mapped[0], mapped[1] if mapped[1:] else None, self.block)

    def rows(self, index: Tensor) -> Piece:
        """A copy of those rows of its only matrix."""
        scales = None if self.scales is None else self.scales[index // self.block[0]]
        return Piece(self.format, self.blocks[index], scales, (1, self.block[1]))

    def decode(self) -> Tensor:
        if dtype := FLOAT_FORMATS.get(self.format):
            return self.blocks.clone(memory_format=torch.contiguous_format).view(dtype).float()
        values = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        if values.numel():
            sizes = map(ctypes.c_int64, (math.prod(self.shape[:-2]), *self.shape[-2:]))
            place = ctypes.c_void_p(values.data_ptr())
            decode = _loader.library().mw_weight_decode
            _loader.check(decode(ctypes.byref(self.describe()), *sizes, place))
        return values


def empty(name: str, shape: tuple[int, ...]) -> Piece:
    """Room for `quantize_into`."""
    traits = traits_of(name)
    _quantize(torch.empty(0, shape[-1], device="cpu"), traits.dtype, 0)
    size = shape[-1] // traits.block * traits.block_bytes
    return Piece(name, _storage.own_pages((*shape[:-1], size), torch.uint8))


def _quantize(rows: Tensor, code: int, address: int) -> None:
    rows = rows.detach().resolve_neg().contiguous()
    view = _abi.View(rows.data_ptr(), FLOATS[rows.dtype], *rows.shape)
    quantize = _loader.library().mw_weight_quantize
    _loader.check(quantize(ctypes.byref(view), code, ctypes.c_void_p(address)))


def quantize_into(blocks: Tensor, name: str, values: Tensor) -> None:
    """On PyTorch's number of threads. Each copies no more than a batch."""
    check_tensor("the tensor to quantise", values, tuple(FLOATS))
    _plain.check_memory("the tensor to quantise", values)
    count = max(1, _BATCH // values.shape[-1])
    matrices = values.reshape(-1, *values.shape[-2:]) if values.numel() else ()
    sources = [rows for matrix in matrices for rows in matrix.split(count)]
    places = blocks.view(-1, blocks.shape[-1]).split([len(each) for each in sources])
    code = traits_of(name).dtype
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda rows, to: _quantize(rows, code, to.data_ptr()), sources, places))
