"""From tensors to the C structs of a pass. Decoding calls this for each token and layer, so the
usual case asks each tensor as little as it can."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from megaweave import _abi
from megaweave._abi import LAYOUTS
from megaweave._checks import check_tensor
from megaweave._launch import DTYPES, FLOATS
from megaweave._plain import check_memory
from megaweave.experts._options import Options
from megaweave.packed import PackedTensor

PARTS = ("gate_up", "down", "gate_up_bias", "down_bias")
# With a separate up weight, the first part is the gate's alone.
FACTORS = ("gate_up_a", "gate_up_b", "down_a", "down_b")
ALL_PARTS = (*PARTS, "up", "up_bias", *FACTORS)
FIRST_FACTOR = ALL_PARTS.index(FACTORS[0])
BIASES = (2, 3, 5)

# x, ids, routing weights, and then the PARTS or ALL_PARTS.
Operands: TypeAlias = Sequence[Any]
# A dtype, and the strides of experts, outputs and inputs.
Placing: TypeAlias = tuple[int, int, int, int]

# The layout is the call's, so a weight is its data and its Placing.
UNUSED_FIELDS = " ".join(f"{part}.layout {part}.scales" for part in PARTS)

_MW_MOE_INPUTS = _abi.packer(_abi.MoeInputs, " ".join((UNUSED_FIELDS, *ALL_PARTS[len(PARTS) :])))
_FULL_INPUTS = _abi.packer(_abi.MoeInputs)
_NO_SCALES = (0,) * 8
_MW_MOE_GRADIENTS = _abi.packer(_abi.MoeGradients)
_ABSENT = (0, 0, 0, 0, 0)
_ID_DTYPES = {dtype: code for dtype, code in DTYPES.items() if dtype not in FLOATS}


def _place(part: int, tensor: Tensor, out_in: bool) -> Placing | None:
    """None if the kernels cannot use the tensor where it lies."""
    dtype = FLOATS[tensor.dtype]
    if tensor.is_contiguous():
        return dtype, 0, 0, 0
    if part in BIASES:
        return (dtype, *tensor.stride(), 0) if tensor.stride(1) == 1 else None  # type: ignore[return-value]
    expert, rows, columns = tensor.stride()
    if 1 not in (rows, columns):
        return None
    out_in = out_in or part >= FIRST_FACTOR
    return (dtype, expert, rows, columns) if out_in else (dtype, expert, columns, rows)


class Binder:
    """Checks and describes the tensors of one layer's calls. `on_gpu`, their devices are the
    caller's to check."""

    def __init__(self, options: Options, local_experts: range, on_gpu: bool = False) -> None:
        self._on_gpu = on_gpu
        self._options = options
        self._local_experts = local_experts
        self._hidden = options.hidden_size
        self._top_k = options.top_k
        self._names = (
            ("gate", "down", "gate_bias", *ALL_PARTS[3:]) if options.separate_up else ALL_PARTS
        )
        self._layouts: dict[tuple[torch.Size, torch.Size], int] = {}

    def shapes(self, layout: int) -> list[tuple[int, ...]]:
        """Of this rank's ALL_PARTS."""
        options, count = self._options, len(self._local_experts)
        first, hidden, inner = options.first_outputs, options.hidden_size, options.intermediate_size
        matrices: list[tuple[int, ...]] = [(count, first, hidden), (count, hidden, inner)]
        if LAYOUTS[layout] == "in_out":
            matrices = [(count, hidden, first), (count, inner, hidden)]
        low, both = options.adapter_ranks, first * (1 + options.separate_up)
        factors = (low[0], hidden), (both, low[0]), (low[1], inner), (hidden, low[1])
        others = (count, first), (count, hidden), matrices[0], (count, first)
        return [*matrices, *others, *((count, *each) for each in factors)]

    def _find_layout(self, gate_up: Tensor, down: Tensor) -> int:
        check_tensor("gate_up", gate_up, tuple(FLOATS), self._on_gpu)
        check_tensor("down", down, tuple(FLOATS), self._on_gpu)
        named = self._options.layout
        if self._options.has_packed:
            named = "out_in"
        allowed = [LAYOUTS.index(named)] if named else [0, 1]
        fitting = [i for i in allowed if self.shapes(i)[:2] == [gate_up.shape, down.shape]]
        if not fitting:
            wanted = ", or ".join(
                "{} and {} in layout {}".format(*map(list, self.shapes(i)[:2]), LAYOUTS[i])
                for i in allowed
            )
            raise ValueError(
                f"{self._names[0]} and down have shapes {list(gate_up.shape)} and "
                f"{list(down.shape)}; this rank holds {len(self._local_experts)} of the "
                f"{self._options.num_experts} experts, so they must be {wanted}"
            )
        if len(fitting) > 1 and self._hidden > 1:
            raise ValueError(
                f"shapes {list(gate_up.shape)} and {list(down.shape)} fit both layouts; "
                'pass layout="out_in" or layout="in_out"'
            )
        self._layouts[gate_up.shape, down.shape] = fitting[0]
        return fitting[0]

    def check_part(self, name: str, part: int, tensor: Tensor, layout: int) -> None:
        check_tensor(name, tensor, tuple(FLOATS), self._on_gpu)
        wanted = self.shapes(layout)[part]
        if tensor.shape != wanted:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {list(wanted)}")

    def describe(
        self, part: int, tensor: Tensor | None, layout: int, kept: list[Tensor]
    ) -> tuple[int, ...]:
        """The fields of an mw_moe_parameter. A copy that it needs goes to `kept`."""
        if tensor is None:
            return _ABSENT
        if part >= 2 or tensor.dtype not in FLOATS or not (tensor.is_cpu or self._on_gpu):
            self.check_part(self._names[part], part, tensor, layout)
        placing = _place(part, tensor, layout == 0)
        if placing is None:
            tensor = tensor.detach().contiguous()
            kept.append(tensor)
            placing = FLOATS[tensor.dtype], 0, 0, 0
        return tensor.data_ptr(), *placing

    def _describe_fully(
        self, part: int, tensor: Tensor | None, layout: int, kept: list[Tensor]
    ) -> tuple[int, ...]:
        if type(tensor) is not PackedTensor:
            return *self.describe(part, tensor, layout, kept), *_NO_SCALES
        if part >= FIRST_FACTOR:
            raise ValueError(f"{self._names[part]} is packed, and must be a plain tensor")
        if part >= 2:
            self.check_part(self._names[part], part, tensor, layout)
        if tensor._is_transposed or len(tensor._pieces) > 1:
            raise ValueError(f"{self._names[part]} is packed, so it must be one plain [E, N, K]")
        return tensor._pieces[0].fields()

    def _tidy_tokens(self, x: Tensor, ids: Tensor, routing: Tensor) -> list[Tensor]:
        """Everything but the usual case: finds what is wrong, or else makes it usable."""
        check_tensor("x", x, tuple(FLOATS), self._on_gpu)
        check_tensor("topk_ids", ids, tuple(_ID_DTYPES), self._on_gpu)
        check_tensor("topk_weights", routing, None, self._on_gpu)
        if x.dim() == 0 or x.shape[-1] != self._hidden:
            raise ValueError(f"x has shape {list(x.shape)}; it must be [..., {self._hidden}]")
        tokens = x.numel() // self._hidden
        for name, tensor in (("topk_ids", ids), ("topk_weights", routing)):
            if tensor.shape not in ((tokens, self._top_k), (*x.shape[:-1], self._top_k)):
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; x has {tokens} tokens and top_k is "
                    f"{self._top_k}, so it must be [{tokens}, {self._top_k}]"
                )
        x = x.detach().reshape(tokens, self._hidden)
        if x.stride(1) != 1 or x.stride(0) < self._hidden:
            x = x.clone(memory_format=torch.contiguous_format)
        routing = routing.detach() if routing.dtype in FLOATS else routing.detach().float()
        return [x, ids.contiguous(), routing.contiguous()]

    def _is_usual(self, x: Tensor, ids: Tensor, routing: Tensor) -> bool:
        try:
            shape = ids.shape
            return (
                x.shape[-1] == self._hidden
                and shape == (x.numel() // self._hidden, self._top_k) == routing.shape
                and x.dtype in FLOATS
                and ids.dtype in _ID_DTYPES
                and routing.dtype in FLOATS
                and ((x.is_cpu and ids.is_cpu and routing.is_cpu) or self._on_gpu)
                and (x.is_contiguous() and ids.is_contiguous() and routing.is_contiguous())
            )
        except (AttributeError, IndexError, RuntimeError):
            return False

    def layout(self, gate_up: Tensor, down: Tensor) -> int:
        try:
            return self._layouts[gate_up.shape, down.shape]
        except (AttributeError, KeyError, RuntimeError):
            return self._find_layout(gate_up, down)

    def inputs(self, operands: Operands, recompute: bool) -> tuple[bytes, list[Tensor]]:
        """An mw_moe_inputs, and the copies that must live as long as it is used."""
        x, ids, routing, gate_up, down, gate_up_bias, down_bias, *others = operands
        kept: list[Tensor] = []
        if self._is_usual(x, ids, routing):
            tokens, stride = ids.shape[0], 0
        else:
            x, ids, routing = kept = self._tidy_tokens(x, ids, routing)
            tokens, stride = x.shape[0], x.stride(0)
        layout = self.layout(gate_up, down)
        packer, describe = (
            (_FULL_INPUTS, self._describe_fully) if others else (_MW_MOE_INPUTS, self.describe)
        )
        packed = packer.pack(
            packer.size,
            tokens,
            x.data_ptr(),
            stride,
            ids.data_ptr(),
            routing.data_ptr(),
            FLOATS[x.dtype],
            _ID_DTYPES[ids.dtype],
            FLOATS[routing.dtype],
            layout,
            *describe(0, gate_up, layout, kept),
            *describe(1, down, layout, kept),
            *describe(2, gate_up_bias, layout, kept),
            *describe(3, down_bias, layout, kept),
            recompute,
            *(
                field
                for at, each in enumerate(others, 4)
                for field in describe(at, each, layout, kept)
            ),
        )
        return packed, kept

    def check_buffers(self, operands: Operands, buffers: Sequence[Tensor | None]) -> None:
        layout = self.layout(operands[3], operands[4])
        for part, buffer in enumerate(buffers):
            if buffer is None:
                continue
            name = f"the buffer for the gradient of {PARTS[part]}"
            if operands[3 + part] is None:
                raise ValueError(f"{name} is given, but {PARTS[part]} is not")
            self.check_part(name, part, buffer, layout)
            check_memory(name, buffer)
            if buffer.is_neg():
                raise ValueError(f"{name} is a negated view, which cannot be written")
            if _place(part, buffer, layout == 0) is None:
                raise ValueError(
                    f"{name} has strides {buffer.stride()}; its rows or columns must be contiguous"
                )


def describe_gradient(part: int, target: Tensor | None, adds: bool, layout: int) -> tuple[int, ...]:
    """The fields of an mw_moe_gradient."""
    dtype, *strides = (target is not None and _place(part, target, layout == 0)) or _ABSENT[1:]
    return 0 if target is None else target.data_ptr(), dtype, adds, *strides


def pack_gradients(targets: Sequence[Tensor | None], adding: Sequence[bool], layout: int) -> bytes:
    """An mw_moe_gradients. `targets` are for x, the routing weights and the PARTS, and `adding` is
    for the PARTS."""
    wanted = 0
    fields: list[int] = []
    for index, target in enumerate(targets):
        wanted |= (target is not None) << index
        if index < 2:
            fields.append(0 if target is None else target.data_ptr())
        else:
            fields += describe_gradient(index - 2, target, index < 6 and adding[index - 2], layout)
    fields += [0] * (6 * (2 + len(ALL_PARTS) - len(targets)))
    return _MW_MOE_GRADIENTS.pack(_MW_MOE_GRADIENTS.size, wanted, *fields)
