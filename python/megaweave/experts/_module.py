"""The PyTorch module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megaweave import _autograd, _storage
from megaweave._operator import option
from megaweave._workspace import Placement
from megaweave.experts import _buffers, _variants
from megaweave.experts._layer import NO_BUFFERS, Layer
from megaweave.experts._options import Options
from megaweave.sharding._tensor import is_packed
from megaweave.sharding._wrappers import averaged

if TYPE_CHECKING:
    from megaweave._workspace import AnyGroup


def _pair(name: str, given: object) -> Sequence[Any]:
    if not isinstance(given, (tuple, list)) or len(given) != 2:
        raise TypeError(
            f"{name} must be a pair of tensors, for gate_up and for down, or like the weights "
            "three, for gate, up and down"
        )
    return given


def _are_usual(weights: object) -> bool:
    """Two weights that are not packed, or a mistake."""
    if not isinstance(weights, (tuple, list)) or len(weights) not in (2, 3):
        return True
    return len(weights) == 2 and not (is_packed(weights[0]) or is_packed(weights[1]))


class MegaMoeExperts(torch.nn.Module):
    """The experts of an MoE layer. The caller owns the weights, and passes this rank's.

    Args:
        ep_group: The ranks over which the experts are spread: a torch.distributed group or a
            megaweave.shmem.Group. Every call is then collective, and the first connects the ranks.
        activation: "swiglu", "swiglu_clamp_after", "gpt_oss", "geglu", "geglu_erf", "relu2" or
            "swiglu_softcap".
        swiglu_limit: The clamp or cap. None is no clamp, but 7 for "gpt_oss".
        swiglu_alpha: For "gpt_oss". None is 1.702.
        swiglu_up_limit: The cap on the up values for "swiglu_softcap". None is `swiglu_limit`.
        layout: "out_in" or "in_out". None tells it from the weights' shapes.
        interleaved: The first product's outputs are g0 u0 g1 u1 and so on.
        recompute: Save only the inputs, and compute the first product again in the backward pass.
        precision: That of the activations which meet packed weights: "fp32", or by default "int8"
            for all formats but "fp8". "bf16" is "int8", and also rounds those that meet bfloat16
            out-in weights, on a CPU with such dot products.
        name: What the ranks compare, to notice that they are calling different layers. By default,
            a group's layers are numbered in the order of their construction.
    """

    hidden_size: int = option("hidden_size")
    intermediate_size: int = option("intermediate_size")
    num_experts: int = option("num_experts")
    top_k: int = option("top_k")
    activation: str = option("activation")
    swiglu_limit: float | None = option("swiglu_limit")
    swiglu_alpha: float | None = option("swiglu_alpha")
    swiglu_up_limit: float | None = option("swiglu_up_limit")
    layout: str | None = option("layout")
    interleaved: bool = option("interleaved")
    precision: str | None = option("precision")
    name: str = option("name")

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        ep_group: AnyGroup = None,
        activation: str = "swiglu",
        swiglu_limit: float | None = None,
        *,
        swiglu_alpha: float | None = None,
        swiglu_up_limit: float | None = None,
        layout: str | None = None,
        interleaved: bool = False,
        recompute: bool = False,
        precision: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        placement = Placement(ep_group)
        options = Options(
            hidden_size,
            intermediate_size,
            num_experts,
            top_k,
            activation,
            swiglu_limit,
            swiglu_alpha,
            swiglu_up_limit,
            layout,
            interleaved,
            f"experts {placement.next_layer()}" if name is None else str(name),
            precision=precision,
        )
        self._layer = Layer(options, placement)
        self.recompute = recompute

    @property
    def ep_group(self) -> AnyGroup:
        return self._layer.placement.group

    @ep_group.setter
    def ep_group(self, group: AnyGroup) -> None:
        self._layer = Layer(self._layer.options, Placement(group))

    @property
    def local_experts(self) -> range:
        """The experts whose weights this rank passes."""
        return self._layer.local_experts

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_weights: Sequence[Tensor],
        expert_biases: Sequence[Tensor | None] | None = None,
        *,
        adapters: Sequence[Sequence[Tensor] | None] | None = None,
        grad_buffers: Sequence[Tensor | None] | None = None,
        accumulate: bool = True,
    ) -> Tensor:
        """Returns the weighted sum of each token's experts, in the shape and dtype of `x`.

        Args:
            x: [..., H].
            topk_ids: [T, K], int32 or int64. An id of -1 masks its slot.
            topk_weights: [T, K], in any float dtype.
            expert_weights: (gate_up, down), or (gate, up, down). Each may be a PackedTensor.
            expert_biases: One for each weight.
            adapters: For gate_up and for down, None or the factors (A, B), by which the weight
                counts as W + B A. A is [E, rank, inputs] and B [E, outputs, rank], in any layout.
            grad_buffers: For the two weights, or the weights and the biases. The backward pass
                puts a gradient into its buffer, if it has one, and hands autograd none.
            accumulate: Whether it adds to the buffers, or overwrites them.
        """
        layer = self._layer
        if adapters is not None or not _are_usual(expert_weights):
            tokens = x, topk_ids, topk_weights
            return _variants.call(
                self, layer, tokens, (expert_weights, expert_biases, adapters), grad_buffers
            )
        buffers = NO_BUFFERS
        try:
            gate_up, down = _pair("expert_weights", expert_weights)
            first, second = (
                (None, None) if expert_biases is None else _pair("expert_biases", expert_biases)
            )
            weights: Sequence[Any] = (gate_up, down, first, second)
            if layer.placement.size > 1:
                weights = averaged(self, layer.placement, weights)
            operands = (x, topk_ids, topk_weights, *weights)
            if grad_buffers is not None:
                buffers = _buffers.read(grad_buffers)
        except (TypeError, ValueError) as error:
            layer.refuse_for(error)
            raise
        flags = (int(self.recompute),)
        if buffers is not NO_BUFFERS and torch.is_grad_enabled():
            return _buffers.call(layer, operands, flags, buffers, bool(accumulate))
        y: Tensor = _autograd.call(layer, operands, flags)[0]
        return y

    def refuse(self, reason: str) -> None:
        """Stands in for a call that this rank cannot make. The others' calls raise `reason`."""
        self._layer.placement.workspace().refuse(str(reason))

    def check(self) -> None:
        """Waits for the calls on CUDA tensors of this module's group, and raises the first failure
        among them. Without it, a later call raises that. A call on the CPU raises its own."""
        self._layer.placement.workspace().check()

    def workspace_stats(self) -> dict[str, int]:
        """Counts and sizes of the workspace that this module shares with its group's others."""
        return self._layer.placement.workspace().stats()

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"num_experts={self.num_experts}, top_k={self.top_k}, activation={self.activation!r}"
        )


def reset(ep_group: AnyGroup = None) -> None:
    """Drops the group's workspace and its connection, and all pooled gradient storage.

    The next call makes new ones. After a rank has been interrupted, call it on all ranks.
    """
    Placement(ep_group).reset()
    _storage.release()
