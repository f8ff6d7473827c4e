"""Runs linear layers on Megaweave's kernels, wherever a model's own code calls them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _plain
from .._launch import FLOATS
from ..graph._product import multiply, weight_gradient
from ..packed import PackedTensor
from ..sharding import ExpertShard
from ._families import precision_of

_STOCK = nn.Linear.forward


def is_readable(tensor: Any) -> bool:
    return isinstance(tensor, ExpertShard) or _plain.are_plain([tensor])


def is_watched() -> bool:
    """Whether PyTorch must see each operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_torch_function_mode_enabled()
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, precision: Any) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.precision = precision
        return multiply(x, weight.T, bias, precision)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        dx = dw = None
        is_ours = not (torch.is_grad_enabled() or is_watched()) and _fits(dy, weight, x)
        if wants_x:
            dx = multiply(dy, weight, None, ctx.precision) if is_ours else dy @ weight.to(dy.dtype)
        if wants_weight:
            dw = weight_gradient(x, dy, weight.dtype) if is_ours else dy.T @ x
        return dx, dw, dy.sum(0) if wants_bias else None, None


def _fits(x: Tensor, weight: Tensor, other: Tensor | None) -> bool:
    tensors = [x, weight] if other is None else [x, weight, other]
    return (
        _plain.are_plain(tensors)
        and all(each.is_cpu and each.dtype in FLOATS for each in tensors)
        and not any(isinstance(each, PackedTensor) for each in (x, other))
        and weight.dim() == 2
        and (len(weight._pieces) == 1 if isinstance(weight, PackedTensor) else 1 in weight.stride())
    )


def _forward(module: Any, input: Tensor) -> Tensor:
    if is_watched() or type(module).forward is not _STOCK:
        return type(module).forward(module, input)  # type: ignore[no-any-return]
    weight, bias = module.weight, module.bias
    if isinstance(weight, PackedTensor) and weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"the {weight.format} weight of {module} is frozen: train an adapter on it"
        )
    is_usual = _fits(input, weight, bias) and input.shape[-1:] == weight.shape[1:]
    # Under autocast, the weight is read as it is, and is not rounded into a copy.
    casts = torch.is_autocast_enabled("cpu")
    is_usual = is_usual and (
        casts or all(t.dtype == input.dtype for t in (weight, bias) if t is not None)
    )
    if not is_usual or (bias is not None and bias.shape != weight.shape[:1]):
        return nn.functional.linear(input, weight, bias)
    x = input.reshape(-1, input.shape[-1])
    x = x.to(torch.get_autocast_dtype("cpu")) if casts else x
    if torch.is_grad_enabled():
        y: Tensor = _Product.apply(x, weight, bias, precision_of(module))
    else:
        y = multiply(x, weight.T, bias, precision_of(module))
    return y.view(*input.shape[:-1], len(weight))


def is_ours(forward: Any) -> bool:
    return isinstance(forward, partial) and forward.func is _forward


def install(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).forward is _STOCK and "forward" not in vars(module):
            module.forward = partial(_forward, module)
