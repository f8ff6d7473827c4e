"""The native layer behind a module: one foreign call for each pass."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from megaweave import _compiled, _cuda, _launch, _loader, _saved, _storage
from megaweave._operator import Flags, Handle, Operator, Tensors
from megaweave._workspace import Placement, Workspace
from megaweave.experts._operands import ALL_PARTS, PARTS, Binder, pack_gradients
from megaweave.experts._options import Options

Buffers = tuple[Tensor | None, ...]
NO_BUFFERS: Buffers = (None,) * 4


def gradient_strides(parameter: Tensor) -> tuple[int, ...]:
    """Dense, and transposed where the parameter is, so that autograd need not copy."""
    if parameter.dim() == 2:
        return parameter.shape[1], 1
    _, rows, columns = parameter.shape
    is_transposed = parameter.stride(1) == 1 and parameter.stride(2) != 1
    return (rows * columns, 1, rows) if is_transposed else (rows * columns, columns, 1)


def _new_gradient(parameter: Tensor) -> Tensor:
    """PyTorch pools a GPU's memory itself."""
    if parameter.is_cpu:
        return _storage.empty(parameter.shape, gradient_strides(parameter), parameter.dtype)
    return parameter.new_empty_strided(parameter.shape, gradient_strides(parameter))


def dense_gradient(gradient: Tensor | None, like: Tensor) -> Tensor:
    """Autograd passes None for zeros."""
    return like.new_zeros(like.shape) if gradient is None else gradient.to(like.dtype).contiguous()


def _routing_dtype(routing: Tensor) -> torch.dtype:
    """Of the gradient that the library writes for these routing weights."""
    return routing.dtype if routing.dtype in _launch.FLOATS else torch.float32


class Layer(Operator):
    """Its one flag says whether the backward pass computes the first product again."""

    title = "MegaMoeExperts"
    names = ("x", "topk_ids", "topk_weights", *ALL_PARTS)
    options: Options

    def __init__(self, options: Options, placement: Placement) -> None:
        super().__init__(options, placement)
        self.local_experts = placement.share(options.num_experts)
        self.binder = Binder(options, self.local_experts)
        self._gpu_binder = Binder(options, self.local_experts, on_gpu=True)
        self._variants: dict[tuple[object, ...], Layer] = {}

    def variant(self, has_packed: bool, separate_up: bool, ranks: tuple[int, int]) -> Layer:
        """The same layer for other kinds of weights. It takes ALL_PARTS."""
        key = has_packed, separate_up, ranks
        if key not in self._variants:
            options = dataclasses.replace(
                self.options,
                has_packed=has_packed,
                separate_up=separate_up,
                adapter_ranks=ranks,
                interleaved=self.options.interleaved and not separate_up,
            )
            self._variants[key] = Layer(options, self.placement)
        return self._variants[key]

    def create(self, workspace: Workspace) -> Handle:
        return Handle("moe", workspace, self.options.to_struct(), 5, 6)

    def _gpu_binder_for(self, device: int, operands: Tensors) -> Binder:
        _cuda.check_call(device, self.names[: len(operands)], operands)
        return self._gpu_binder

    def check_buffers(self, operands: Tensors, buffers: Buffers) -> None:
        binder, device = self.binder, _cuda.device_of(operands[0])
        if device is not None:
            binder = self._gpu_binder_for(device, operands)
            _cuda.check_call(device, (f"the buffer for {part}" for part in PARTS), buffers)
        binder.check_buffers(operands, buffers)

    def forward(
        self, operands: Tensors, flags: Flags, saves: bool
    ) -> tuple[tuple[Tensor], Tensor | None]:
        native, binder, device = self.open(), self.binder, _cuda.device_of(operands[0])
        try:
            if device is not None:
                binder, native = self._gpu_binder_for(device, operands), self.open_on(device)
            inputs, _kept = binder.inputs(operands, bool(flags[0]))
            y = torch.empty_like(operands[0], memory_format=torch.contiguous_format)
        except Exception as error:
            self.refuse_for(error)
            raise
        saved = ctypes.c_void_p() if saves else None
        place = None if saved is None else ctypes.byref(saved)
        status = native.forward(native.address, inputs, _cuda.options(device), y.data_ptr(), place)
        ticket = _saved.issue(saved, native, self) if saved else None
        if status:
            _loader.check(status)
        return (y,), ticket

    def backward(
        self,
        operands: Tensors,
        flags: Flags,
        kept: Tensors,
        ticket: Tensor,
        gradients: Tensors,
        wanted: Sequence[bool],
        buffers: Buffers = NO_BUFFERS,
        accumulate: bool = False,
    ) -> list[Tensor | None]:
        """The result has None for a gradient that went to its buffer."""
        native, binder, device = self.open(), self.binder, _cuda.device_of(operands[0])
        x, _, routing, *parameters = operands
        results: list[Tensor | None] = [None] * len(operands)
        try:
            if device is not None:
                binder, native = self._gpu_binder_for(device, operands), self.open_on(device)
            inputs, _kept = binder.inputs(operands, False)
            if buffers is not NO_BUFFERS:
                # They may have been resized since the forward pass.
                self.check_buffers(operands, buffers)
            dy = dense_gradient(gradients[0], x)
            if wanted[0]:
                results[0] = torch.empty_like(dy)
            if wanted[2]:
                results[2] = routing.new_empty(routing.shape, dtype=_routing_dtype(routing))
            targets = [results[0], results[2]]
            for part, (parameter, buffer) in enumerate(itertools.zip_longest(parameters, buffers)):
                if buffer is None and parameter is not None and wanted[3 + part]:
                    results[3 + part] = _new_gradient(parameter)
                targets.append(results[3 + part] if buffer is None else buffer)
            adding = [accumulate and buffer is not None for buffer in buffers]
            packed = pack_gradients(targets, adding, binder.layout(operands[3], operands[4]))
        except Exception as error:
            self.refuse_for(error)
            raise
        saved = _saved.redeem(ticket, native)
        status = native.backward(
            native.address, inputs, saved, dy.data_ptr(), _cuda.options(device), packed
        )
        if status:
            _loader.check(status)
        if buffers is not NO_BUFFERS:
            torch.autograd.graph.increment_version([b for b in buffers if b is not None])
        return results

    @staticmethod
    def fake_outputs(operands: Tensors, flags: Flags) -> Sequence[Tensor]:
        return [operands[0].new_empty(operands[0].shape)]

    @staticmethod
    def fake_gradient(index: int, operand: Tensor) -> Tensor:
        if index >= 3:
            return operand.new_empty_strided(operand.shape, gradient_strides(operand))
        return operand.new_empty(operand.shape, dtype=_routing_dtype(operand))


_compiled.register("experts", Layer)
