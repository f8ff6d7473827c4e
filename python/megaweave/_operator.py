"""What stands behind each PyTorch module: a native handle, and one foreign call for each pass.

A module holds an Operator, and runs it with `_autograd.call`.
"""

from __future__ import annotations

import abc
import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from megaweave import _loader, _plain, _storage
from megaweave._errors import Error
from megaweave._workspace import Placement, Workspace

Tensors: TypeAlias = Sequence[Any]  # Each a tensor or None, unless the user made a mistake.
Flags: TypeAlias = Sequence[int]

_keys = itertools.count()
_by_key: weakref.WeakValueDictionary[int, Operator] = weakref.WeakValueDictionary()


def find(key: Tensor) -> Operator:
    try:
        return _by_key[int(key)]
    except KeyError:
        raise Error("the Megaweave module of this compiled call no longer exists") from None


def option(name: str, operator: str = "_layer") -> Any:
    """A read-only attribute of a module, from the options of its Operator."""
    return property(lambda self: getattr(getattr(self, operator).options, name))


class Handle:
    """What mw_<kind>_create makes. Its passes take so many pointers, the handle among them."""

    def __init__(
        self, kind: str, workspace: Workspace, options: Any, forward: int, backward: int
    ) -> None:
        create, destroy, self.forward, self.backward = (
            getattr(_loader.library(), f"mw_{kind}_{verb}")
            for verb in ("create", "destroy", "forward", "backward")
        )
        self.workspace = workspace
        self.address = ctypes.c_void_p()
        _loader.check(create(workspace.handle, ctypes.byref(options), ctypes.byref(self.address)))
        weakref.finalize(self, destroy, self.address).atexit = False
        self.forward.argtypes = [ctypes.c_void_p] * forward
        self.backward.argtypes = [ctypes.c_void_p] * backward


class Operator(abc.ABC):
    """Copies and pickles are made anew from `options` and `placement`.

    `flags` are the integers, beside the operands, on which a call or its shapes depend.
    """

    title: ClassVar[str]  # The module's name.
    names: ClassVar[tuple[str, ...]]  # Of the operands.
    kept: ClassVar[tuple[int, ...]] = ()  # The outputs that the backward pass reads.
    compiled: ClassVar[Any]  # Set by `_compiled.register`.

    def __init__(self, options: Any, placement: Placement) -> None:
        self.options = options
        self.placement = placement
        # Making a handle for one rank has the library check the options, and is not collective.
        alone = self.create(Placement(None).workspace())
        self._handle = alone if placement.size == 1 else None
        self._gpu_handles: dict[int, Handle] = {}
        # Compiled code finds the operator by a tensor, so that all layers can share that code.
        self._number = next(_keys)
        _by_key[self._number] = self
        weakref.finalize(self, _storage.release).atexit = False
        with torch.inference_mode(False):
            self.key = self.new_key()
            # An operand that makes autograd run the backward pass, where no other would.
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.options, self.placement)

    def new_key(self) -> Tensor:
        """Made under a tracer, it is a constant of the graph."""
        return torch.tensor(self._number, device="cpu")

    def settle(self, tensors: Tensors, name: str | None = None) -> Tensors:
        """The operands, or others of that `name`, as tensors that the library can read."""
        try:
            return _plain.settle(itertools.repeat(name) if name else self.names, tensors)
        except (TypeError, ValueError) as error:
            self.refuse_for(error)
            raise

    def open(self) -> Handle:
        """Each pass begins with this."""
        _storage.count_pass()
        handle = self._handle
        if handle is None or not handle.workspace.is_open:
            handle = self._handle = self.create(self.placement.workspace())
        return handle

    def open_on(self, device: int) -> Handle:
        """For a GPU. After `open`, it is not collective."""
        handle = self._gpu_handles.get(device)
        if handle is None or not handle.workspace.is_open:
            handle = self._gpu_handles[device] = self.create(self.placement.workspace().on(device))
        return handle

    def refuse_for(self, error: Exception) -> None:
        """Tells the other ranks why this one skips a call. The caller then raises `error`."""
        if self.placement.size > 1:
            with contextlib.suppress(Error):
                self.placement.workspace().refuse(str(error) or type(error).__name__)

    @abc.abstractmethod
    def create(self, workspace: Workspace) -> Handle: ...

    @abc.abstractmethod
    def forward(
        self, operands: Tensors, flags: Flags, saves: bool
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """Returns fresh outputs and, if it `saves` native values, their ticket (see _saved)."""

    @abc.abstractmethod
    def backward(
        self,
        operands: Tensors,
        flags: Flags,
        kept: Tensors,
        ticket: Any,
        gradients: Tensors,
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """From each output's gradient, or None for zeros, to each operand's, if it is wanted."""

    @staticmethod
    @abc.abstractmethod
    def fake_outputs(operands: Tensors, flags: Flags) -> Sequence[Tensor]:
        """Empty tensors with the shapes, strides and dtypes of the outputs."""

    @staticmethod
    def saved_operands(operands: Tensors) -> Tensors:
        """What the backward pass gets. An operand that is None here may change in the meantime."""
        return operands

    @staticmethod
    def fake_gradient(index: int, operand: Tensor) -> Tensor:
        """The same for the gradient of operand number `index`."""
        return operand.new_empty(operand.shape)
