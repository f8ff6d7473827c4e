"""The native boundary behind the modules: one foreign call for each pass."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megaweave import _abi, _compiled, _launch, _loader, _storage
from megaweave._checks import check_size, check_tensor
from megaweave._operator import Flags, Handle, Operator, Tensors
from megaweave._workspace import Placement, Workspace

OPERANDS = ("block_output", "residual", "pre", "post", "mix", "phi", "alpha", "bias", "norm_weight")
FLOATS = tuple(_launch.FLOATS)
_FIRST_PARAMETER = OPERANDS.index("phi")

_INPUTS = _abi.packer(_abi.MhcInputs)
_OUTPUTS = _abi.packer(_abi.MhcOutputs)
_GRADIENTS = _abi.packer(_abi.MhcGradients)

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Options:
    hidden_size: int
    streams: int
    sinkhorn_rounds: int
    eps: float
    norm_eps: float
    shifted: bool
    last: bool
    name: str = ""

    def __post_init__(self) -> None:
        """Refuses what the C struct cannot hold, or would take for a default."""
        for name in ("hidden_size", "streams", "sinkhorn_rounds"):
            object.__setattr__(self, name, check_size(name, getattr(self, name)))
        limits = torch.finfo(torch.float32)
        for name in ("eps", "norm_eps"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a number, not {type(value).__name__}")
            if not limits.tiny <= float(value) <= limits.max:
                raise ValueError(f"{name} is {value}; it must be positive and finite in float32")
            object.__setattr__(self, name, float(value))

    @property
    def logits(self) -> int:
        """The rows of phi."""
        if self.last:
            return 0 if self.shifted else self.streams
        return self.streams * (2 + self.streams)

    def shapes(self) -> tuple[Shape, ...]:
        """Of one token's operands, and then of the parameters."""
        h, n, logits = self.hidden_size, self.streams, self.logits
        scales = 1 if self.last else 3
        return (h,), (n, h), (n,), (n,), (n, n), (logits, n * h), (scales,), (logits,), (h,)

    def to_struct(self) -> Any:
        """An mw_mhc_options."""
        return _abi.MhcOptions(
            hidden_size=self.hidden_size,
            streams=self.streams,
            sinkhorn_rounds=self.sinkhorn_rounds,
            epsilon=self.eps,
            norm_epsilon=self.norm_eps,
            unshifted=not self.shifted,
            last=self.last,
            name=_abi.encode(self.name),
        )


def _dense(tensors: Tensors) -> Tensors:
    return [each if each is None else each.contiguous() for each in tensors]


def _addresses(tensors: Tensors) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def _output_specs(y: Tensor, flags: Flags) -> list[tuple[Shape, torch.dtype]]:
    """R, pre, post, mix, the block's input and the saved values. Those not there are empty."""
    n, logits, last = flags
    *batch, hidden = y.shape
    mixes = 0 if last else n
    return [
        ((*batch, n, hidden), y.dtype),
        ((*batch, n if logits else 0), torch.float32),
        ((*batch, mixes), torch.float32),
        ((*batch, mixes, mixes), torch.float32),
        ((*batch, hidden), y.dtype),
        ((*batch, logits + 1 if logits else 0), torch.float32),
    ]


class Boundary(Operator):
    """Without a residual, it is a model's first boundary."""

    title = "MegaMhc"
    names = OPERANDS
    kept = (0, 1, 5)
    options: Options

    def __init__(self, options: Options, placement: Placement) -> None:
        super().__init__(options, placement)
        self.flags = (options.streams, options.logits, int(options.last))
        self._shapes = options.shapes()

    def create(self, workspace: Workspace) -> Handle:
        return Handle("mhc", workspace, self.options.to_struct(), 4, 6)

    def _check(self, operands: Tensors) -> None:
        y = operands[0]
        check_tensor("block_output", y, FLOATS)
        batch = y.shape[:-1]
        dtypes = (FLOATS, (y.dtype,), *3 * [(torch.float32,)], *4 * [FLOATS])
        for index, (name, operand) in enumerate(zip(OPERANDS, operands, strict=True)):
            if operand is None:
                continue
            check_tensor(name, operand, dtypes[index])
            shape = self._shapes[index]
            if index < _FIRST_PARAMETER:
                shape = (*batch, *shape)
            if operand.shape != shape:
                raise ValueError(f"{name} has shape {tuple(operand.shape)}; it must be {shape}")

    def _pack_inputs(self, operands: Tensors) -> bytes:
        y, residual = operands[:2]
        fields = _addresses(operands[:_FIRST_PARAMETER])
        for each in operands[_FIRST_PARAMETER:]:
            fields += (0, 0) if each is None else (each.data_ptr(), _launch.FLOATS[each.dtype])
        tokens = y.numel() // self.options.hidden_size
        dtype = _launch.FLOATS[y.dtype]
        return _INPUTS.pack(_INPUTS.size, tokens, dtype, residual is None, *fields)

    def forward(
        self, operands: Tensors, flags: Flags, saves: bool
    ) -> tuple[tuple[Tensor, ...], None]:
        self._check(operands)
        native = self.open()
        operands = _dense(operands)
        outputs = [_storage.empty_activation(*spec) for spec in _output_specs(operands[0], flags)]
        places = _OUTPUTS.pack(_OUTPUTS.size, *_addresses(outputs))
        _loader.check(
            native.forward(native.address, self._pack_inputs(operands), _launch.options(), places)
        )
        return tuple(outputs), None

    def backward(
        self,
        operands: Tensors,
        flags: Flags,
        kept: Tensors,
        ticket: object,
        gradients: Tensors,
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        # A parameter's data may have been replaced since the forward pass.
        self._check(operands)
        native = self.open()
        operands, kept, gradients = _dense(operands), _dense(kept), _dense(gradients)
        residual, pre, saved = _addresses(kept)
        results = [
            _storage.empty_activation(each.shape, each.dtype) if is_wanted else None
            for each, is_wanted in zip(operands, wanted, strict=True)
        ]
        status = native.backward(
            native.address,
            self._pack_inputs(operands),
            _OUTPUTS.pack(_OUTPUTS.size, residual, pre, 0, 0, 0, saved),
            _OUTPUTS.pack(_OUTPUTS.size, *_addresses(gradients)),
            _launch.options(),
            _GRADIENTS.pack(_GRADIENTS.size, *_addresses(results)),
        )
        _loader.check(status)
        return results

    @staticmethod
    def fake_outputs(operands: Tensors, flags: Flags) -> Sequence[Tensor]:
        y = operands[0]
        return [y.new_empty(shape, dtype=dtype) for shape, dtype in _output_specs(y, flags)]


_compiled.register("mhc", Boundary)
