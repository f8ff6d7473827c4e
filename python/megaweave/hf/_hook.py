"""The function that transformers calls in place of an experts module's own forward."""

import ctypes
import warnings
from typing import Any

import torch
from torch import Tensor

from .. import _cuda, _workspace
from ..experts import MegaMoeExperts
from ..sharding import ExpertShard
from ..sharding._tensor import is_packed
from ..sharding._wrappers import ScaleGradient
from . import _activation, _own, _peft, _watch
from ._families import (
    Experts,
    check_parameters,
    fill_flags,
    is_split,
    parameter_names,
    precision_of,
)
from ._placement import placement_of

ATTRIBUTE = "_megaweave_binding"


def sizes(experts: Experts) -> tuple[int, int, int]:
    """The experts held, the hidden size and the intermediate size."""
    down = experts.down_proj
    count, rows, columns = down.shape
    if isinstance(down, ExpertShard):
        count = len(down.local_experts)
    return (count, columns, rows) if experts.is_transposed else (count, rows, columns)


class Binding:
    """The layer that serves one experts module, and what it was derived from."""

    def __init__(self, experts: Experts, top_k: int) -> None:
        check_parameters(experts)
        count, hidden_size, intermediate_size = sizes(experts)
        activation = _activation.identify(experts, intermediate_size)
        placement = placement_of(experts)

        self.top_k = top_k
        self.names = parameter_names(experts)
        self.shape = tuple(experts.down_proj.shape)
        self.is_on_gpu = _cuda.device_of(experts.down_proj) is not None
        self.watch = _watch.Watch(experts)
        self.ranks = placement.size if placement else 1
        self.masked_id = count if is_split(experts) and not placement else None
        self.normalises = experts.has_post_expert_norm
        self.layer = MegaMoeExperts(
            hidden_size,
            intermediate_size,
            placement.num_experts if placement else count,
            1 if self.normalises else top_k,
            ep_group=placement.group if placement else None,
            layout="in_out" if experts.is_transposed else "out_in",
            interleaved=experts.has_gate and not experts.is_concatenated,
            name=placement.name if placement else None,
            # On packed weights the first product takes little time, and its results much memory.
            # A GPU would save room for all ranks' slots in every layer.
            recompute=is_packed(experts.down_proj) or (self.ranks > 1 and self.is_on_gpu),
            precision=precision_of(experts),
            **activation._asdict(),
        )

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copied or unpickled module gets None, and binds itself at its first call."""
        return type(None), ()

    def operands(self, experts: Experts, top_k: int) -> list[Tensor] | None:
        """The weights and any biases, or None if the module has changed."""
        if top_k != self.top_k or not self.watch.holds(experts):
            return None
        found = [getattr(experts, name) for name in self.names]
        # The layer checks the others against this one.
        has_moved = self.ranks > 1 and (_cuda.device_of(found[1]) is not None) != self.is_on_gpu
        return found if found[1].shape == self.shape and not has_moved else None


def _bind(experts: Experts, top_k: int) -> bool:
    """Makes the binding current. Returns False if the module must run by itself."""
    binding: Binding | None = experts.__dict__.get(ATTRIBUTE)
    if binding and binding.operands(experts, top_k):
        return True
    fill_flags(experts)
    placement = placement_of(experts)
    if not placement and (reason := _watch.obstacle(experts)):
        warnings.warn(f"{type(experts).__name__} runs without Megaweave: {reason}", stacklevel=1)
        return False
    try:
        setattr(experts, ATTRIBUTE, Binding(experts, top_k))
    except ValueError as error:
        if placement:
            _workspace.Placement(placement.group).workspace().refuse(str(error))
        raise
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _bind_while_tracing(address: int, top_k: int) -> bool:
    """Runs for real, and leaves nothing in the graph. PyTorch 2.11 passes only constants to such a
    function, so it gets the id of a module that the compiler holds."""
    return _bind(ctypes.cast(address, ctypes.py_object).value, top_k)


def _run(
    binding: Binding, experts: Experts, parameters: Any, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    adapters = _peft.lent_to(experts)
    factors = [each for pair in adapters or () for each in pair or ()]
    # The layer sums experts' gradients over the ranks, and data parallelism averages the others.
    # Scaling what flows through the layer makes that sum a mean without a pass over the weights.
    averages = (
        binding.ranks > 1
        and torch.is_grad_enabled()
        and any(parameter.requires_grad for parameter in (*parameters, *factors))
    )
    if averages:
        x = ScaleGradient.apply(x, binding.ranks)
        weights = ScaleGradient.apply(weights, binding.ranks)
    y: Tensor = binding.layer.forward(
        x, ids, weights, parameters[:2], parameters[2:] or None, adapters=adapters
    )
    if averages:
        y = ScaleGradient.apply(y, 1 / binding.ranks)
    return y


def _run_normalised(
    binding: Binding, experts: Experts, parameters: Any, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """A norm stands between each expert and its routing weight, so every slot runs as a token.

    The norm runs at the token's home, so its weights stay whole even if they are per expert.
    """
    slots = ids.reshape(-1, 1)
    rows = x.reshape(-1, x.shape[-1]).repeat_interleave(binding.top_k, dim=0)
    rows = _run(
        binding, experts, parameters, rows, slots, torch.ones_like(slots, dtype=torch.float32)
    )
    rows = experts._apply_post_expert_norm(rows, slots.flatten().clamp(min=0))
    weighted: Tensor = rows.unflatten(0, ids.shape) * weights.masked_fill(ids < 0, 0).unsqueeze(-1)
    return weighted.sum(dim=-2).to(x.dtype).reshape(x.shape)


def experts_forward(
    experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Runs a module of transformers' experts interface in one launch. If that would leave out a
    hook or someone's own code, the module runs by itself, or is refused if it is sharded."""
    # The length of a range is a plain int, even where sizes are symbols.
    top_k = len(range(top_k_index.shape[-1]))
    tracing = torch.compiler.is_dynamo_compiling()
    if tracing and not _bind_while_tracing(id(experts), top_k):
        return _uncompiled(experts, hidden_states, top_k_index, top_k_weights)
    binding: Binding = getattr(experts, ATTRIBUTE, None)  # type: ignore[assignment]
    parameters = binding.operands(experts, top_k) if binding else None
    if parameters is None:
        if tracing:
            return _uncompiled(experts, hidden_states, top_k_index, top_k_weights)
        if not _bind(experts, top_k):
            return _own.run(experts, hidden_states, top_k_index, top_k_weights)
        binding = getattr(experts, ATTRIBUTE)
        parameters = [getattr(experts, name) for name in binding.names]
    if binding.masked_id is not None:
        top_k_index = top_k_index.masked_fill(top_k_index == binding.masked_id, -1)
    if binding.normalises:
        return _run_normalised(
            binding, experts, parameters, hidden_states, top_k_index, top_k_weights
        )
    return _run(binding, experts, parameters, hidden_states, top_k_index, top_k_weights)


_uncompiled: _own.Forward = torch.compiler.disable(
    experts_forward, reason="the experts run without Megaweave, in a loop that depends on the data"
)
