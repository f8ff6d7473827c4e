"""The native layer behind a module: one foreign call for each pass."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megaweave import _launch, _loader, _saved, _storage
from megaweave._errors import Error
from megaweave._workspace import Placement, Workspace
from megaweave.experts._operands import Binder, Operands, pack_gradients
from megaweave.experts._options import Options

_keys = itertools.count()
_by_key: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()


def find(key: Tensor) -> Layer:
    try:
        return _by_key[int(key)]
    except KeyError:
        raise Error("the MegaMoeExperts of this compiled call no longer exists") from None


def gradient_strides(parameter: Tensor) -> tuple[int, ...]:
    """Dense, and transposed where the parameter is, so that autograd need not copy."""
    if parameter.dim() == 2:
        return parameter.shape[1], 1
    _, rows, columns = parameter.shape
    is_transposed = parameter.stride(1) == 1 and parameter.stride(2) != 1
    return (rows * columns, 1, rows) if is_transposed else (rows * columns, columns, 1)


def routing_dtype(routing: Tensor) -> torch.dtype:
    """Of the gradient that the library writes for these routing weights."""
    return routing.dtype if routing.dtype in _launch.FLOATS else torch.float32


class _Native:
    """An mw_moe."""

    def __init__(self, layer: Layer, workspace: Workspace) -> None:
        library = _loader.library()
        self.workspace = workspace
        self.handle = ctypes.c_void_p()
        name = ctypes.create_string_buffer(layer.options.name.encode(errors="backslashreplace"))
        options = layer.options.pack(ctypes.addressof(name))
        _loader.check(library.mw_moe_create(workspace.handle, options, ctypes.byref(self.handle)))
        weakref.finalize(self, library.mw_moe_destroy, self.handle).atexit = False
        self.forward, self.backward = library.mw_moe_forward, library.mw_moe_backward
        self.forward.argtypes = [ctypes.c_void_p] * 5
        self.backward.argtypes = [ctypes.c_void_p] * 6


class Layer:
    def __init__(self, options: Options, placement: Placement) -> None:
        self.options = options
        self.placement = placement
        # Making a layer for one rank has the library check the options, and is not collective.
        alone = _Native(self, Placement(None).workspace())
        self._native = alone if placement.size == 1 else None
        count, rank, size = options.num_experts, placement.rank, placement.size
        self.local_experts = range(rank * count // size, (rank + 1) * count // size)
        self.binder = Binder(options, self.local_experts)
        # Compiled code finds the layer by a tensor, so that all layers can share that code.
        number = next(_keys)
        _by_key[number] = self
        with torch.inference_mode(False):
            self.key = torch.tensor(number, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, (self.options, self.placement)

    def _open(self) -> _Native:
        native = self._native
        if native is None or not native.workspace.is_open:
            native = self._native = _Native(self, self.placement.workspace())
        return native

    def refuse_for(self, error: Exception) -> None:
        """Tells the other ranks why this one skips a call. The caller then raises `error`."""
        if self.placement.size > 1:
            with contextlib.suppress(Error):
                self.placement.workspace().refuse(str(error) or type(error).__name__)

    def forward(
        self, operands: Operands, saves: bool, recompute: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns y, and a ticket for the backward pass if it `saves`."""
        native = self._open()
        try:
            inputs, _kept = self.binder.inputs(operands, recompute)
            y = torch.empty_like(operands[0], memory_format=torch.contiguous_format)
        except Exception as error:
            self.refuse_for(error)
            raise
        saved = ctypes.c_void_p() if saves else None
        place = None if saved is None else ctypes.byref(saved)
        status = native.forward(native.handle, inputs, _launch.options(), y.data_ptr(), place)
        ticket = _saved.issue(saved, native, self) if saved else None
        if status:
            _loader.check(status)
        return y, ticket

    def backward(
        self,
        operands: Operands,
        ticket: Tensor,
        dy: Tensor,
        wanted: Sequence[bool],
        buffers: Sequence[Tensor | None] = (None,) * 4,
        accumulate: bool = False,
    ) -> list[Tensor | None]:
        """`wanted` and the result are for x, the routing weights and the four parameters. The
        result has None for a gradient that is not wanted, or that went to its buffer."""
        native = self._open()
        x, _, routing, *parameters = operands
        results: list[Tensor | None] = [None] * 6
        try:
            inputs, _kept = self.binder.inputs(operands, False)
            dy = dy.to(x.dtype).contiguous()
            if wanted[0]:
                results[0] = torch.empty_like(dy)
            if wanted[1]:
                results[1] = routing.new_empty(routing.shape, dtype=routing_dtype(routing))
            targets = results[:2]
            for part, (parameter, buffer) in enumerate(zip(parameters, buffers, strict=True)):
                if buffer is None and parameter is not None and wanted[2 + part]:
                    strides = gradient_strides(parameter)
                    results[2 + part] = _storage.empty(parameter.shape, strides, parameter.dtype)
                targets.append(results[2 + part] if buffer is None else buffer)
            adding = [accumulate and buffer is not None for buffer in buffers]
            gradients = pack_gradients(
                targets, adding, self.binder.layout(operands[3], operands[4])
            )
        except Exception as error:
            self.refuse_for(error)
            raise
        saved = _saved.redeem(ticket, native)
        status = native.backward(
            native.handle, inputs, saved, dy.data_ptr(), _launch.options(), gradients
        )
        if status:
            _loader.check(status)
        return results
