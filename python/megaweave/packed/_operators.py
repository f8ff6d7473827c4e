"""What PyTorch's operators do with a packed tensor. One that has no rule here gets its values."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from megaweave._launch import FLOATS
from megaweave.packed._tensor import PackedTensor

aten = torch.ops.aten

# A rule returns None to pass.
Rule = Callable[..., Any]
_RULES: dict[Any, Rule] = {}


def _rule(*operators: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


@_rule(aten.detach.default, aten.alias.default)
def _alias(packed: PackedTensor) -> Tensor:
    return packed._like()


@_rule(aten.clone.default)
def _clone(packed: PackedTensor, memory_format: Any = None) -> Tensor | None:
    is_rearranged = packed._is_transposed and memory_format == torch.contiguous_format
    return None if is_rearranged else packed._map(Tensor.clone)


@_rule(aten._to_copy.default)
def _to(packed: PackedTensor, dtype: Any = None, device: Any = None, **_: Any) -> Tensor | None:
    stays = (dtype or packed.dtype) in FLOATS and (device is None or device.type == "cpu")
    return packed._map(Tensor.detach)._like(dtype=dtype or packed.dtype) if stays else None


@_rule(aten._has_compatible_shallow_copy_type.default)
def _is_compatible(*tensors: Tensor) -> bool:
    return all(isinstance(each, PackedTensor) for each in tensors)


@_rule(aten.is_pinned.default)
def _is_pinned(*_: Any) -> bool:
    return False


@_rule(aten.t.default, aten.transpose.int)
def _transpose(packed: PackedTensor, first: int = 0, second: int = 1) -> Tensor | None:
    axes = packed.dim()
    if {first % axes, second % axes} != {axes - 2, axes - 1}:
        return None
    return packed._like(transposed=not packed._is_transposed)


@_rule(aten.permute.default)
def _permute(packed: PackedTensor, order: Sequence[int]) -> Tensor | None:
    axes = list(range(packed.dim()))
    is_a_transposition = [axes[each] for each in order] == [*axes[:-2], axes[-1], axes[-2]]
    return packed._like(transposed=not packed._is_transposed) if is_a_transposition else None


def _along_experts(operator: Any) -> None:
    @_rule(operator)
    def _(packed: PackedTensor, axis: int = 0, *others: Any) -> Tensor | None:
        if axis % packed.dim() >= packed.dim() - 2:
            return None
        parts = [piece.map(lambda t: operator(t, axis, *others)) for piece in packed._pieces]
        return packed._like([dataclasses.replace(each, is_part=True) for each in parts])


_along_experts(aten.select.int)
_along_experts(aten.slice.Tensor)


def _form(packed: PackedTensor) -> Any:
    return (
        packed._is_transposed,
        packed._is_interleaved,
        [
            (piece.format, piece.block, [(each.shape, each.dtype) for each in piece.tensors])
            for piece in packed._pieces
        ],
    )


@_rule(aten.copy_.default)
def _copy(target: Tensor, source: Tensor, *_: Any) -> Tensor | None:
    """Loading a state. The old blocks may be a file's, so they are replaced and not written to."""
    if not (isinstance(target, PackedTensor) and isinstance(source, PackedTensor)):
        return None
    if target._pieces[0].is_part:
        return None
    if _form(target) != _form(source):
        raise ValueError(f"{source!r} cannot be copied into {target!r}")
    for old, new in zip(target._pieces, source._pieces, strict=True):
        for place, values in zip(old.tensors, new.tensors, strict=True):
            place.set_(values.clone())  # type: ignore[call-overload]
        vars(old).pop("_forms", None)
    return target


@_rule(aten.mm.default)
def _mm(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor | None:
    from megaweave.graph._product import multiply

    if isinstance(x, PackedTensor) or not isinstance(packed, PackedTensor):
        return None
    if x.dtype not in FLOATS or not x.is_cpu or x.shape[1] != len(packed):
        return None
    if len(packed._pieces) == 1:
        return multiply(x, packed, bias, packed._precision)
    if bias is not None or not packed._is_transposed:
        return None
    parts = [multiply(x, packed._like([each]), None, packed._precision) for each in packed._pieces]
    return packed._join(parts, -1)


@_rule(aten.addmm.default)
def _addmm(bias: Tensor, x: Tensor, packed: Tensor, **factors: Any) -> Tensor | None:
    is_a_bias = bias.shape == packed.shape[1:] and bias.dtype in FLOATS
    return _mm(x, packed, bias) if is_a_bias and not factors else None


@_rule(aten.embedding.default)
def _embedding(packed: PackedTensor, ids: Tensor, *_: Any) -> Tensor | None:
    if packed._is_transposed or len(packed._pieces) > 1 or packed.dim() != 2:
        return None
    if ids.numel() and not 0 <= ids.min() <= ids.max() < len(packed):
        raise IndexError(f"an index is outside the {len(packed)} rows of the embedding")
    rows = packed._pieces[0].rows(ids.flatten()).decode()
    return rows.to(packed.dtype).view(*ids.shape, packed.shape[1])


class _View(Tensor):
    """A view of a decoded copy. A write to it would be lost, so it is refused."""

    _decoded: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, values: Tensor) -> "_View":
        with torch.inference_mode(False):
            view: _View = Tensor._make_wrapper_subclass(
                cls, values.shape, strides=values.stride(), dtype=values.dtype, device=values.device
            )
        view._decoded = values
        return view

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._decoded)

    def tolist(self) -> Any:
        return self._decoded.tolist()

    def _refuse_memory(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("this is a view of a packed tensor, which has no floats: clone it first")

    data_ptr = numpy = share_memory_ = __dlpack__ = storage = _refuse_memory

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._decoded.clone()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        return _on_values(func, args, kwargs or {})


def _values_of(tensor: Tensor) -> Tensor:
    if isinstance(tensor, PackedTensor):
        return tensor.dequantize().to(tensor.dtype)
    return tensor._decoded if isinstance(tensor, _View) else tensor


def _on_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    schema = func._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = [
        each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    if any(
        isinstance(each, PackedTensor | _View) for each in tree_leaves([*map(given.get, written)])
    ):
        raise NotImplementedError(
            f"{func.overloadpacket} would write to a packed tensor, which is frozen. Change what "
            "dequantize() returns, and quantise that"
        )
    args, kwargs = tree_map_only(Tensor, _values_of, (args, kwargs))
    result = func(*args, **kwargs)
    return tree_map_only(Tensor, _View, result) if func.is_view else result


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = _RULES[func](*args, **kwargs) if func in _RULES else None
    if result is not None:
        return result
    # In inference mode, an operator that is made of others arrives whole.
    result = func.decompose(*args, **kwargs) if func not in _RULES else NotImplemented
    if result is not NotImplemented:
        return result
    return _on_values(func, args, kwargs)


PackedTensor._dispatch = staticmethod(_dispatch)
