"""Single products in launches of their own, with the weights given for each call."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from megaweave import _abi
from megaweave._abi import PRECISIONS, Role
from megaweave._launch import FLOATS
from megaweave.experts._options import choose_precision
from megaweave.graph._builder import Builder
from megaweave.graph._program import Program, argument
from megaweave.graph._weights import describe
from megaweave.packed import PackedTensor


@functools.lru_cache(maxsize=256)
def _build(outputs: int, inputs: int, transposed: bool, precision: str) -> tuple[Program, Any]:
    g = Builder("linear")
    summed, columns = (outputs, inputs) if transposed else (inputs, outputs)
    x = g.input("x", summed)
    spec = _abi.LinearSpec(
        name=b"linear",
        in_=x._number,
        weight=g._tensor("weight", role=Role.WEIGHT, rows=outputs, columns=inputs),
        bias=g._tensor("bias", role=Role.WEIGHT, rows=1, columns=columns, optional=True),
        out=g._tensor("y", dtype=_abi.Dtype.ANY_DTYPE, columns=columns, like=x._number),
        transposed=transposed,
        precision=PRECISIONS.index(precision),
    )
    return g.compile(g._value(g._call("linear", spec))), spec


def multiply(x: Tensor, matrix: Tensor, bias: Tensor | None, precision: str | None) -> Tensor:
    """x [T, K] @ matrix [K, N] + bias, in the dtype of x and without autograd."""
    if isinstance(matrix, PackedTensor):
        transposed, precision = not matrix._is_transposed, choose_precision(precision, True)
    else:
        transposed = matrix.stride(0) != 1
        # The CPU's bfloat16 dot products then have nothing to round.
        is_exact = precision is None and x.dtype == matrix.dtype == torch.bfloat16
        precision = "bf16" if is_exact else choose_precision(precision, False)
    weight = matrix if transposed else matrix.T
    program, spec = _build(*weight.shape, transposed, precision)
    x = x.resolve_neg().contiguous()
    y = torch.empty(len(x), matrix.shape[1], dtype=x.dtype, device="cpu")
    arguments = [
        argument(spec.in_, x),
        argument(spec.out, y),
        _abi.Argument(spec.weight, weight=ctypes.pointer(describe("the weight", weight))),
    ]
    if bias is not None:
        bias = bias.resolve_neg().contiguous()
        arguments.append(_abi.Argument(spec.bias, (bias.data_ptr(), FLOATS[bias.dtype])))
    program._launch(arguments)
    return y


@functools.lru_cache(maxsize=256)
def _build_gradient(outputs: int, inputs: int) -> tuple[Program, Any]:
    g = Builder("linear gradient")
    x = g.input("x", inputs)
    spec = _abi.LinearGradientSpec(
        name=b"linear gradient",
        in_=x._number,
        dy=g.input("dy", outputs, like=x)._number,
        weight=g._tensor("weight", role=Role.GRADIENT, rows=outputs, columns=inputs),
    )
    g._call("linear_gradient", spec)
    return g.compile(), spec


def weight_gradient(x: Tensor, dy: Tensor, dtype: torch.dtype) -> Tensor:
    """dy.T @ x, without autograd."""
    x, dy = x.resolve_neg().contiguous(), dy.resolve_neg().contiguous()
    result = torch.empty(dy.shape[1], x.shape[1], dtype=dtype, device="cpu")
    program, spec = _build_gradient(*result.shape)
    place = _abi.Argument(spec.weight, weight=ctypes.pointer(describe("the gradient", result)))
    program._launch([argument(spec.in_, x), argument(spec.dy, dy), place])
    return result
