"""The native gate behind a module: one foreign call for each pass."""

from collections.abc import Sequence

from torch import Tensor

from megaweave import _abi, _compiled, _launch, _loader
from megaweave._operator import Flags, Handle, Operator, Tensors
from megaweave._workspace import Placement, Workspace
from megaweave.gate import _operands
from megaweave.gate._history import History
from megaweave.gate._operands import Binder, new_routing, pack_routing
from megaweave.gate._options import Options

_MW_GATE_GRADIENTS = _abi.packer(_abi.GateGradients)


class Layer(Operator):
    """Its flags are the number of experts and top_k."""

    title = "MegaGate"
    names = _operands.NAMES
    kept = (0, 2)
    options: Options

    def __init__(self, options: Options, placement: Placement) -> None:
        super().__init__(options, placement)
        self.binder = Binder(options)
        self.history = History(options)
        self.terms = bytes(options.to_struct())
        self.flags = (int(options.num_experts), int(options.top_k))

    def create(self, workspace: Workspace) -> Handle:
        return Handle("gate", workspace, self.options.to_struct(self.options.name), 4, 7)

    def forward(
        self, operands: Tensors, flags: Flags, saves: bool
    ) -> tuple[tuple[Tensor, ...], None]:
        native = self.open()
        copies: list[Tensor] = []
        inputs, tokens = self.binder.inputs(operands, copies)
        inputs = self.history.settle(inputs, saves, copies)
        routing = self.binder.new_routing(operands[0], tokens)
        status = native.forward(native.address, inputs, _launch.options(), pack_routing(*routing))
        if status:
            _loader.check(status)
        return routing, None

    def backward(
        self,
        operands: Tensors,
        flags: Flags,
        kept: Tensors,
        ticket: None,
        gradients: Tensors,
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        native = self.open()
        copies: list[Tensor] = []
        inputs, _ = self.binder.inputs(operands, copies)
        x = operands[0]
        dx = x.new_empty(x.shape) if wanted[0] else None
        found = [_operands.new_gradient(operands[i]) if wanted[i] else None for i in (1, 2)]
        packed = _MW_GATE_GRADIENTS.pack(
            _MW_GATE_GRADIENTS.size,
            _operands.wanted_bits([dx, *found]),
            0 if dx is None else dx.data_ptr(),
            *(field for each in found for field in _operands.describe_gradient(each)),
        )
        logits, ids = (each.contiguous() for each in kept)
        routing = pack_routing(logits, None, ids)
        given = [_operands.address_of(each, copies) for each in gradients[:2]]
        _loader.check(
            native.backward(native.address, inputs, routing, *given, _launch.options(), packed)
        )
        return [dx, *found, None, None, None]

    @staticmethod
    def fake_outputs(operands: Tensors, flags: Flags) -> Sequence[Tensor]:
        x = operands[0]
        return new_routing(x, x.numel() // x.shape[-1], *flags)

    @staticmethod
    def saved_operands(operands: Tensors) -> Tensors:
        """Balancing may update the selection biases before the backward pass."""
        return *operands[:3], None, None, None, *operands[6:]


_compiled.register("gate", Layer)
