"""The tensor type of quantised weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from megaweave import _plain
from megaweave._checks import check_tensor
from megaweave.packed._piece import Piece, empty, quantize_into

_PICKLE_VERSION = 1


class PackedTensor(Tensor):
    """Quantised matrices [..., N, K], which Megaweave reads where they lie. They are frozen.

    Args:
        format: One of ggml's types in lower case, such as "q4_k", or "fp8" or "int4".
        blocks: uint8 [..., N, bytes of a row]. It is not copied. With `scales`, it may have the
            dtype in which its checkpoint stores it.
        scales: [..., blocks along N, blocks along K], in a float dtype, or uint8 for powers of two.
            "fp8" and "int4" need them, and with them "mxfp4" is safetensors' form.
        block: The outputs and inputs that share a scale, where the shapes do not tell.

    It stands for its values in float32, or in the dtype that `to` gives it. Linear layers and
    embeddings run on it as it is, other operations see a decoded copy, and writing is refused.
    """

    # Two lie one after another along N, or row by row, as gate and up do in a transformers model.
    _pieces: tuple[Piece, ...]
    _is_interleaved: bool
    _is_transposed: bool
    _precision: str | None  # For PyTorch's own products.
    _dispatch: ClassVar[Callable[..., Any]]  # Set by `_operators`.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        format: str,
        blocks: Tensor,
        scales: Tensor | None = None,
        block: tuple[int, int] | None = None,
    ) -> PackedTensor:
        return wrap([Piece.checked(format, blocks, scales, block)])

    def __init__(self, *_: object, **__: object) -> None:
        pass

    @staticmethod
    def quantize(tensor: Tensor, format: str) -> PackedTensor:
        """Rounds floats [..., N, K] to "q8_0", "q4_0" or "mxfp4", as ggml does."""
        check_tensor("the tensor to quantise", tensor, None)
        if tensor.dim() < 2 or not tensor.shape[-2]:
            raise ValueError(f"the tensor has shape {list(tensor.shape)}; it must be [..., N, K]")
        piece = empty(format, tuple(tensor.shape))
        if isinstance(tensor, PackedTensor) or tensor.dtype == torch.float64:
            tensor = tensor.dequantize() if isinstance(tensor, PackedTensor) else tensor.float()
        quantize_into(piece.blocks, format, tensor)
        return wrap([piece])

    def dequantize(self) -> Tensor:
        """Its exact values, in a new float32 tensor."""
        parts = [piece.decode() for piece in self._pieces]
        values = parts[0] if len(parts) == 1 else self._join(parts, -2)
        return values.mT if self._is_transposed else values

    @property
    def format(self) -> str:
        return "+".join(dict.fromkeys(piece.format for piece in self._pieces))

    @property
    def blocks(self) -> Tensor:
        return self._only_piece().blocks

    @property
    def scales(self) -> Tensor | None:
        return self._only_piece().scales

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(each.nbytes for piece in self._pieces for each in piece.tensors)

    def _only_piece(self) -> Piece:
        if len(self._pieces) > 1:
            raise ValueError("this tensor joins several packed ones, each with its own blocks")
        return self._pieces[0]

    def _join(self, parts: list[Tensor], axis: int) -> Tensor:
        """What the pieces give along that axis, which is negative."""
        if self._is_interleaved:
            return torch.stack(parts, axis).flatten(axis - 1, axis)
        return torch.cat(parts, axis)

    def _form(self) -> dict[str, Any]:
        return {
            "dtype": self.dtype,
            "transposed": self._is_transposed,
            "interleaved": self._is_interleaved,
            "precision": self._precision,
        }

    def _like(self, pieces: Sequence[Piece] | None = None, **changes: Any) -> PackedTensor:
        return wrap(self._pieces if pieces is None else pieces, **(self._form() | changes))

    def _map(self, function: Callable[[Tensor], Tensor]) -> PackedTensor:
        return self._like([piece.map(function) for piece in self._pieces])

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedTensor({self.format!r}, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A shard must first be taken apart.
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        return cls._dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, PackedTensor):
            raise TypeError(f"a {self.format} tensor is frozen, and cannot take plain data")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._pieces, self._is_transposed = value._pieces, value._is_transposed
        self._is_interleaved = value._is_interleaved

    def _refuse_memory(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"a {self.format} tensor has no floats in memory to read or save. Save it with "
            "torch.save, or call dequantize()"
        )

    data_ptr = numpy = share_memory_ = __dlpack__ = storage = _refuse_memory

    def tolist(self) -> Any:
        return self.dequantize().to(self.dtype).tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self._map(Tensor.clone)
        return nn.Parameter(twin, False) if isinstance(self, nn.Parameter) else twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A slice of a mapped file would drag all of it along.
        own = self._map(lambda t: t if t.untyped_storage().nbytes() == t.nbytes else t.clone())
        pieces = [(each.format, each.blocks, each.scales, each.block) for each in own._pieces]
        return _unpickle, (_PICKLE_VERSION, pieces, self._form(), isinstance(self, nn.Parameter))


_plain.PACKED_CLASSES.append(PackedTensor)


def wrap(
    pieces: Sequence[Piece],
    dtype: torch.dtype = torch.float32,
    transposed: bool = False,
    interleaved: bool = False,
    precision: str | None = None,
) -> PackedTensor:
    # A view of an ordinary tensor is an ordinary tensor, in inference mode too.
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return wrap(pieces, dtype, transposed, interleaved, precision)
    *leading, _, inputs = pieces[0].shape
    shape = [*leading, sum(piece.shape[-2] for piece in pieces), inputs]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if transposed:
        shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
    tensor: PackedTensor = Tensor._make_wrapper_subclass(
        PackedTensor, shape, strides=strides, dtype=dtype, device=torch.device("cpu")
    )
    tensor._pieces, tensor._is_transposed, tensor._precision = tuple(pieces), transposed, precision
    tensor._is_interleaved = interleaved and len(pieces) > 1
    return tensor


def _unpickle(version: int, pieces: Any, form: dict[str, Any], is_parameter: bool) -> Tensor:
    if version != _PICKLE_VERSION:
        raise ValueError(
            f"this packed tensor has format version {version}: it takes a newer Megaweave"
        )
    tensor = wrap(
        [Piece.checked(a, b, c, block if all(block) else None) for a, b, c, block in pieces], **form
    )
    return nn.Parameter(tensor, False) if is_parameter else tensor


torch.serialization.add_safe_globals([_unpickle])
