"""From tensors to the C structs of a gate. Decoding calls this for each token and layer, so the
usual case asks each tensor as little as it can."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megaweave import _abi, _storage
from megaweave._checks import check_tensor
from megaweave._launch import FLOATS
from megaweave._operator import Tensors
from megaweave.gate._options import Options

# A gate's operands. The backward pass reads the first three.
NAMES = ("x", "weight", "logit_bias", "bias", "bias_vl", "image_mask")

# An mw_dense_parameter or an mw_dense_gradient.
ABSENT = (0, 0, 0)

MW_GATE_INPUTS = _abi.packer(_abi.GateInputs)
_pack_usual = _abi.packer(_abi.GateInputs, "x_stride stride logit_bias bias_vl image_mask").pack
_MW_GATE_ROUTING = _abi.packer(_abi.GateRouting)
_FLOAT32, _empty_like = torch.float32, torch.empty_like


def _check(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    check_tensor(name, tensor, tuple(FLOATS))
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}")


def _rows(tensor: Tensor, kept: list[Tensor]) -> tuple[int, int, int]:
    if tensor.dim() == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]:
        return tensor.data_ptr(), FLOATS[tensor.dtype], tensor.stride(0)
    kept.append(tensor.detach().contiguous())
    return kept[-1].data_ptr(), FLOATS[tensor.dtype], 0


def describe(
    name: str, tensor: Tensor, shape: tuple[int, ...], kept: list[Tensor]
) -> tuple[int, int, int]:
    """The fields of an mw_dense_parameter. A copy that it needs goes to `kept`."""
    try:
        if tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous():
            return tensor.data_ptr(), FLOATS[tensor.dtype], 0
    except (AttributeError, KeyError, RuntimeError):
        pass
    _check(name, tensor, shape)
    return _rows(tensor, kept)


def new_gradient(parameter: Tensor) -> Tensor:
    shape = parameter.shape
    return _storage.empty(shape, (shape[-1], 1)[-len(shape) :], parameter.dtype)


def describe_gradient(gradient: Tensor | None) -> tuple[int, int, int]:
    """The fields of an mw_dense_gradient."""
    return ABSENT if gradient is None else (gradient.data_ptr(), FLOATS[gradient.dtype], 0)


def wanted_bits(gradients: Sequence[Tensor | None]) -> int:
    return sum(1 << bit for bit, gradient in enumerate(gradients) if gradient is not None)


def address_of(gradient: Tensor | None, kept: list[Tensor]) -> int | None:
    """For the gradient of logits or weights."""
    if gradient is None:
        return None
    kept.append(gradient.float().contiguous())
    return kept[-1].data_ptr()


def pack_routing(logits: Tensor, weights: Tensor | None, ids: Tensor) -> bytes:
    """An mw_gate_routing."""
    address = 0 if weights is None else weights.data_ptr()
    return _MW_GATE_ROUTING.pack(logits.data_ptr(), address, ids.data_ptr())


def new_routing(like: Tensor, tokens: int, experts: int, top_k: int) -> tuple[Tensor, ...]:
    """Logits, weights and ids."""
    return (
        like.new_empty(tokens, experts, dtype=_FLOAT32),
        like.new_empty(tokens, top_k, dtype=_FLOAT32),
        like.new_empty(tokens, top_k, dtype=torch.int64),
    )


class Binder:
    """Checks and describes the tensors of one gate's calls."""

    def __init__(self, options: Options) -> None:
        self._hidden = options.hidden_size
        self._vector = (options.num_experts,)
        self._matrix = (options.num_experts, options.hidden_size)
        self._vision_enabled = options.vision_enabled
        self._usual = (self._hidden, self._matrix, self._vector, _FLOAT32)
        self._sizes = (options.num_experts, options.top_k)
        self._one_token = new_routing(torch.empty(0, device="cpu"), 1, *self._sizes)

    def new_routing(self, x: Tensor, tokens: int) -> tuple[Tensor, ...]:
        if tokens != 1:
            return new_routing(x, tokens, *self._sizes)
        # Reading sizes and a dtype takes a quarter of an allocation's time.
        logits, weights, ids = self._one_token
        return _empty_like(logits), _empty_like(weights), _empty_like(ids)

    def _tokens(self, x: Tensor, kept: list[Tensor]) -> tuple[int, int, int]:
        try:
            if x.shape[-1] == self._hidden and x.is_cpu and x.is_contiguous():
                return x.data_ptr(), FLOATS[x.dtype], 0
        except (AttributeError, IndexError, KeyError, RuntimeError):
            pass
        check_tensor("x", x, tuple(FLOATS))
        if x.dim() == 0 or x.shape[-1] != self._hidden:
            raise ValueError(f"x has shape {list(x.shape)}; it must be [..., {self._hidden}]")
        kept.append(x.detach().reshape(-1, self._hidden))
        return _rows(kept[-1], kept)

    def _bias(self, name: str, bias: Tensor, kept: list[Tensor]) -> int:
        address, dtype, _ = describe(name, bias, self._vector, kept)
        if dtype == 0:
            return address
        kept.append(bias.detach().float().contiguous())
        return kept[-1].data_ptr()

    def _mask(self, mask: Tensor, x: Tensor, tokens: int, kept: list[Tensor]) -> int:
        if not self._vision_enabled:
            raise ValueError("there is an image_mask, but the gate was made without vision_enabled")
        check_tensor("image_mask", mask, (torch.bool,))
        if mask.shape not in ((tokens,), x.shape[:-1]):
            raise ValueError(
                f"image_mask has shape {list(mask.shape)}; it must be [{tokens}], for x's tokens"
            )
        kept.append(mask.contiguous())
        return kept[-1].data_ptr()

    def inputs(self, operands: Tensors, kept: list[Tensor]) -> tuple[bytes, int]:
        """An mw_gate_inputs, and the number of tokens. Copies that it needs go to `kept`."""
        x, weight, logit_bias, bias, bias_vl, mask = operands
        if mask is None and logit_bias is None:
            try:
                if (
                    (x.shape[-1], weight.shape, bias.shape, bias.dtype) == self._usual
                    and (x.is_cpu and weight.is_cpu and bias.is_cpu)
                    and (x.is_contiguous() and weight.is_contiguous() and bias.is_contiguous())
                ):
                    tokens = x.numel() // self._hidden
                    return _pack_usual(
                        MW_GATE_INPUTS.size,
                        tokens,
                        x.data_ptr(),
                        FLOATS[x.dtype],
                        weight.data_ptr(),
                        FLOATS[weight.dtype],
                        bias.data_ptr(),
                    ), tokens
            except (AttributeError, IndexError, KeyError, RuntimeError):
                pass
        address, dtype, stride = self._tokens(x, kept)
        tokens = x.numel() // self._hidden
        packed = MW_GATE_INPUTS.pack(
            MW_GATE_INPUTS.size,
            tokens,
            address,
            stride,
            dtype,
            *describe("weight", weight, self._matrix, kept),
            *(
                ABSENT
                if logit_bias is None
                else describe("logit_bias", logit_bias, self._vector, kept)
            ),
            0 if bias is None else self._bias("bias", bias, kept),
            0 if mask is None else self._bias("bias_vl", bias_vl, kept),
            0 if mask is None else self._mask(mask, x, tokens, kept),
        )
        return packed, tokens
