"""The native block behind a module: one foreign call for each pass."""

import ctypes
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from megaweave import _abi, _compiled, _launch, _loader, _saved, _storage
from megaweave._checks import check_size, check_tensor
from megaweave._operator import Flags, Handle, Operator, Tensors
from megaweave._workspace import Placement, Workspace
from megaweave.experts import _operands as routed
from megaweave.experts._layer import dense_gradient, gradient_strides
from megaweave.experts._options import Options as RoutedOptions
from megaweave.gate import _operands as dense
from megaweave.gate._history import History
from megaweave.gate._layer import Layer as GateLayer
from megaweave.gate._operands import ABSENT, pack_routing
from megaweave.gate._options import Options as GateOptions

SHARED = ("shared_gate_proj", "shared_up_proj", "shared_down_proj", "shared_gate")

# The gate's operands come first, then the routed experts' PARTS, and then the SHARED ones. If
# the gate has run by itself, its weights and ids follow, and x is the only one of its operands.
_ROUTED_AT = len(dense.NAMES)
_SHARED_AT = _ROUTED_AT + len(routed.PARTS)
_GIVEN_AT = _SHARED_AT + len(SHARED)

_MW_BLOCK_EXPERTS = _abi.packer(_abi.BlockExperts, routed.UNUSED_FIELDS)
_MW_BLOCK_GRADIENTS = _abi.packer(_abi.BlockGradients)


@dataclasses.dataclass(frozen=True)
class Options(RoutedOptions):
    gate: GateOptions
    shared_intermediate_size: int
    shared_gate: bool

    def shared_shapes(self) -> list[tuple[int, ...] | None]:
        """Of the SHARED parameters, with None for those that the block lacks."""
        hidden, size = self.hidden_size, self.shared_intermediate_size
        shapes = [(size, hidden), (size, hidden), (hidden, size), (1, hidden)]
        present = (self.activation != "relu2", True, True, self.shared_gate)
        return [shape if size and has else None for shape, has in zip(shapes, present, strict=True)]


class Layer(Operator):
    """Its outputs are y and then the gate's. Its flags are the gate's, and whether to recompute."""

    title = "MegaMoe"
    names = (*dense.NAMES, *routed.PARTS, *SHARED, "topk_weights", "topk_ids")
    kept = (1, 2, 3)
    options: Options

    def __init__(self, options: Options, placement: Placement) -> None:
        super().__init__(options, placement)
        self.local_experts = placement.share(options.num_experts)
        self.gate = dense.Binder(options.gate)
        self.gate_terms = bytes(options.gate.to_struct())
        self.history = History(options.gate)
        self.routed = routed.Binder(options, self.local_experts)
        self.flags = (int(options.num_experts), int(options.top_k))
        self._shared_shapes = options.shared_shapes()

    def create(self, workspace: Workspace) -> Handle:
        shared = self.options.shared_intermediate_size
        options = _abi.BlockOptions(
            **self.options.fields(),
            shared_size=0 if shared == 0 else check_size("shared_intermediate_size", shared),
            shared_gate=self.options.shared_gate,
            gate=ctypes.pointer(self.options.gate.to_struct()),
        )
        return Handle("block", workspace, options, 7, 9)

    def _experts(self, operands: Tensors, recompute: int, copies: list[Tensor]) -> bytes:
        """An mw_block_experts."""
        layout = self.routed.layout(operands[_ROUTED_AT], operands[_ROUTED_AT + 1])
        fields: list[int] = []
        for part in range(len(routed.PARTS)):
            fields += self.routed.describe(part, operands[_ROUTED_AT + part], layout, copies)
        for name, shape, tensor in zip(
            SHARED, self._shared_shapes, operands[_SHARED_AT:_GIVEN_AT], strict=True
        ):
            if shape is None and tensor is not None:
                raise ValueError(f"the block was made without a {name}, and now has one")
            fields += ABSENT if shape is None else dense.describe(name, tensor, shape, copies)
        is_given = len(operands) > _GIVEN_AT
        return _MW_BLOCK_EXPERTS.pack(_MW_BLOCK_EXPERTS.size, layout, recompute, *fields, is_given)

    def _inputs(self, operands: Tensors, copies: list[Tensor]) -> tuple[bytes, int]:
        """An mw_gate_inputs, and the number of tokens."""
        if len(operands) == _GIVEN_AT:
            return self.gate.inputs(operands[:_ROUTED_AT], copies)
        # With a weight of zeros, the block's own gate adds nothing to the gradient of x.
        shape = self.options.num_experts, self.options.hidden_size
        copies.append(torch.zeros(shape, dtype=torch.float32, device="cpu"))
        return self.gate.inputs((operands[0], copies[-1], None, None, None, None), copies)

    def _take_routing(self, operands: Tensors, routing: Tensors) -> None:
        dtypes = tuple(_launch.FLOATS), (torch.int32, torch.int64)
        for name, given, allowed, place in zip(
            self.names[_GIVEN_AT:], operands[_GIVEN_AT:], dtypes, routing[1:], strict=True
        ):
            check_tensor(f"the gate's {name}", given, allowed)
            if given.shape != place.shape:
                raise ValueError(
                    f"the gate's {name} has shape {list(given.shape)}; it must be "
                    f"{list(place.shape)}"
                )
            place.copy_(given.detach())

    def forward(
        self, operands: Tensors, flags: Flags, saves: bool
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        native = self.open()
        copies: list[Tensor] = []
        try:
            inputs, tokens = self._inputs(operands, copies)
            weights = self._experts(operands, flags[2], copies)
            y = torch.empty_like(operands[0], memory_format=torch.contiguous_format)
            routing = self.gate.new_routing(y, tokens)
            if len(operands) > _GIVEN_AT:
                self._take_routing(operands, routing)
            else:
                inputs = self.history.settle(inputs, saves, copies)
        except Exception as error:
            self.refuse_for(error)
            raise
        saved = ctypes.c_void_p() if saves else None
        status = native.forward(
            native.address,
            inputs,
            weights,
            _launch.options(),
            y.data_ptr(),
            pack_routing(*routing),
            None if saved is None else ctypes.byref(saved),
        )
        ticket = _saved.issue(saved, native, self) if saved else None
        if status:
            _loader.check(status)
        return (y, *routing), ticket

    def _gradients(self, operands: Tensors, wanted: Sequence[bool]) -> tuple[bytes, Tensors]:
        """An mw_block_gradients, and a fresh gradient or None for each operand."""
        x = operands[0]
        layout = self.routed.layout(operands[_ROUTED_AT], operands[_ROUTED_AT + 1])
        found = [x.new_empty(x.shape) if wanted[0] else None]
        fields = [0 if found[0] is None else found[0].data_ptr()]
        for i in (1, 2, *range(_ROUTED_AT, _GIVEN_AT)):
            each = operands[i]
            if _ROUTED_AT <= i < _SHARED_AT:
                strides = wanted[i] and gradient_strides(each)
                found.append(_storage.empty(each.shape, strides, each.dtype) if strides else None)
                fields += routed.describe_gradient(i - _ROUTED_AT, found[-1], False, layout)
            else:
                found.append(dense.new_gradient(each) if wanted[i] else None)
                fields += dense.describe_gradient(found[-1])
        bits = dense.wanted_bits(found)
        address = 0
        if len(operands) > _GIVEN_AT:
            # Even without tokens it has an address, which tells the other ranks that it is wanted.
            shape = operands[_GIVEN_AT].shape
            room = x.new_empty(shape[0] + 1, shape[1], dtype=torch.float32)
            address = room.data_ptr() if wanted[0] or wanted[_GIVEN_AT] else 0
            found += (room[:-1], None)
        packed = _MW_BLOCK_GRADIENTS.pack(_MW_BLOCK_GRADIENTS.size, bits, *fields, address)
        return packed, [*found[:3], None, None, None, *found[3:]]

    def backward(
        self,
        operands: Tensors,
        flags: Flags,
        kept: Tensors,
        ticket: Tensor,
        gradients: Tensors,
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        native = self.open()
        copies: list[Tensor] = []
        try:
            inputs, _ = self._inputs(operands, copies)
            weights = self._experts(operands, False, copies)
            routing = [each.contiguous() for each in kept]
            dy = dense_gradient(gradients[0], operands[0])
            dlogits = dense.address_of(gradients[1], copies)
            packed, found = self._gradients(operands, wanted)
        except Exception as error:
            self.refuse_for(error)
            raise
        status = native.backward(
            native.address,
            inputs,
            weights,
            pack_routing(*routing),
            _saved.redeem(ticket, native),
            dy.data_ptr(),
            dlogits,
            _launch.options(),
            packed,
        )
        _loader.check(status)
        results = list(found)
        if len(operands) > _GIVEN_AT:
            given = found[_GIVEN_AT].to(operands[_GIVEN_AT].dtype)
            results[_GIVEN_AT] = given if wanted[_GIVEN_AT] else None
        return results

    @staticmethod
    def fake_outputs(operands: Tensors, flags: Flags) -> Sequence[Tensor]:
        x = operands[0]
        return x.new_empty(x.shape), *GateLayer.fake_outputs(operands, flags[:2])

    @staticmethod
    def saved_operands(operands: Tensors) -> Tensors:
        return GateLayer.saved_operands(operands)

    @staticmethod
    def fake_gradient(index: int, operand: Tensor) -> Tensor:
        if _ROUTED_AT <= index < _SHARED_AT:
            return operand.new_empty_strided(operand.shape, gradient_strides(operand))
        return operand.new_empty(operand.shape)


_compiled.register("block", Layer)
