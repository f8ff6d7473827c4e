"""The library reads a tensor through its address, so its values must lie there.

Not every tensor's do: a lazy view negates them later, a wrapper holds other tensors, and a tracer's
tensor has no values. An address of null would pass for an operand that is absent.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_CLASSES = (Tensor, torch.nn.Parameter)
# Their memory is in tensors that they hold, and an operator that cannot read it refuses them.
PACKED_CLASSES: list[type] = []
_TRACERS = tuple(torch._C._TorchDispatchModeKey.__members__.values())


def are_plain(tensors: Sequence[Any]) -> bool:
    """A quick look, which is false in doubt. Every call takes it."""
    try:
        for each in tensors:
            if each is not None and (
                (each.is_neg() or not each.data_ptr())
                if type(each) in _CLASSES
                else type(each) not in PACKED_CLASSES
            ):
                return False
    except RuntimeError:
        return False
    return not (is_in_torch_dispatch_mode() or torch._C._is_tracing())


def are_traced(tensors: Sequence[Any]) -> bool:
    """Whether a tracer must see the call, which it does only through PyTorch's dispatcher."""
    if not all(each is None or isinstance(each, Tensor) for each in tensors):
        return False
    return (
        torch._C._is_tracing()
        or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACERS)
        or torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0
        or any(
            isinstance(each, FakeTensor) or torch._is_functional_tensor(each)
            for each in tensors
            if each is not None
        )
    )


def check_dense(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_memory(name: str, tensor: Tensor) -> None:
    check_dense(name, tensor)
    if type(tensor) in PACKED_CLASSES:
        raise TypeError(f"{name} is packed, and must be a plain tensor")
    if tensor.is_meta or not tensor.numel():
        return
    try:
        storage = tensor.untyped_storage()
        if storage.data_ptr():
            return
        is_freed = not storage.nbytes()
    except RuntimeError:
        is_freed = False
    if is_freed:
        raise ValueError(f"the memory of {name} has been freed")
    raise TypeError(
        f"{name} is a {type(tensor).__name__} without memory of its own. Pass a plain tensor: a "
        "DTensor's to_local(), and none from inside torch.func"
    )


def _settle(name: str, tensor: Any) -> Any:
    if not isinstance(tensor, Tensor) or type(tensor) in PACKED_CLASSES:
        return tensor
    if tensor._is_zerotensor():
        return tensor.clone()
    check_memory(name, tensor)
    return tensor.resolve_neg()


def settle(names: Iterable[str], tensors: Sequence[Any]) -> Sequence[Any]:
    """The same values in plain tensors, or an error that names one. What is no tensor passes."""
    if are_plain(tensors):
        return tensors
    return [_settle(name, each) for name, each in zip(names, tensors, strict=False)]


def forms(tensors: Sequence[Any]) -> list[Any]:
    return [each if each is None else (each.dtype, each.shape) for each in tensors]


def restore(names: Sequence[str], saved: Sequence[Any], wanted: list[Any]) -> Sequence[Any]:
    """Saved tensors in the `forms` that they had. A hook may hand back anything."""
    found = forms(saved)
    if found == wanted:
        return saved
    for name, now, before in zip(names, found, wanted, strict=False):
        if before and now[1] != before[1]:
            raise ValueError(
                f"{name} has shape {tuple(now[1])}, but had {tuple(before[1])} when it was saved "
                "for the backward pass"
            )
    return [form and each.to(form[0]) for each, form in zip(saved, wanted, strict=True)]
