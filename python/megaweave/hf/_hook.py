"""The function that transformers calls in place of an experts module's own forward."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..experts import MegaMoeExperts
from . import _activation, _clip
from ._families import Experts, check_parameters, parameter_names
from ._placement import placement_of

ATTRIBUTE = "_megaweave_binding"


def sizes(experts: Experts) -> tuple[int, int, int]:
    """The experts held, the hidden size and the intermediate size."""
    count, rows, columns = experts.down_proj.shape
    return (count, columns, rows) if experts.is_transposed else (count, rows, columns)


class Binding:
    """The layer that serves one experts module, and the attributes from which it was derived."""

    def __init__(self, experts: Experts, top_k: int) -> None:
        check_parameters(experts)
        count, hidden_size, intermediate_size = sizes(experts)
        activation = _activation.identify(experts, intermediate_size)
        placement = placement_of(experts)

        self.top_k = top_k
        self.names = parameter_names(experts)
        self.ranks = placement.size if placement else 1
        self.masked_id = count if experts._is_expert_parallel else None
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
            **activation._asdict(),
        )

        watched = _activation.settings(experts)
        watched["_is_expert_parallel"] = experts._is_expert_parallel
        self.paths = tuple(watched)
        self.values = tuple(watched.values())
        self.read = attrgetter(*self.paths)
        if placement:
            _clip.register(experts)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copied or unpickled module gets None, and binds itself at its first call."""
        return type(None), ()


def _bind(experts: Experts, top_k: int) -> Binding:
    binding: Binding | None = experts.__dict__.get(ATTRIBUTE)
    try:
        if binding and binding.top_k == top_k and binding.read(experts) == binding.values:
            return binding
    except AttributeError:
        pass
    try:
        fresh = Binding(experts, top_k)
    except ValueError as error:
        if binding and binding.ranks > 1:
            binding.layer.refuse(str(error))
        raise
    setattr(experts, ATTRIBUTE, fresh)
    return fresh


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _bind_while_tracing(experts: Experts, top_k: int) -> None:
    """Runs for real, and leaves nothing in the graph."""
    _bind(experts, top_k)


def _traced_binding(experts: Experts, top_k: int) -> Binding:
    _bind_while_tracing(experts, top_k)
    binding: Binding = getattr(experts, ATTRIBUTE)
    # Tracing this comparison makes the compiler guard on what an eager call checks.
    if attrgetter(*binding.paths)(experts) != binding.values:
        raise RuntimeError("the experts module changed while it was being compiled")
    return binding


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, factor: float) -> Tensor:
        context.factor = factor
        # Autograd forbids writing to a view that a function returned, and models may write.
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


def _run(binding: Binding, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    parameters = tuple([getattr(experts, name) for name in binding.names])
    # The layer sums experts' gradients over the ranks, and data parallelism averages the others.
    # Scaling what flows through the layer makes that sum a mean without a pass over the weights.
    averages = (
        binding.ranks > 1
        and torch.is_grad_enabled()
        and any(parameter.requires_grad for parameter in parameters)
    )
    if averages:
        x = _ScaleGradient.apply(x, binding.ranks)
        weights = _ScaleGradient.apply(weights, binding.ranks)
    y: Tensor = binding.layer.forward(x, ids, weights, parameters[:2], parameters[2:] or None)
    if averages:
        y = _ScaleGradient.apply(y, 1 / binding.ranks)
    return y


def _run_normalised(
    binding: Binding, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """A norm stands between each expert and its routing weight, so every slot runs as a token.

    The norm runs at the token's home, so its weights stay whole even if they are per expert.
    """
    slots = ids.reshape(-1, 1)
    rows = x.reshape(-1, x.shape[-1]).repeat_interleave(binding.top_k, dim=0)
    rows = _run(binding, experts, rows, slots, torch.ones_like(slots, dtype=torch.float32))
    rows = experts._apply_post_expert_norm(rows, slots.flatten().clamp(min=0))
    weighted: Tensor = rows.unflatten(0, ids.shape) * weights.masked_fill(ids < 0, 0).unsqueeze(-1)
    return weighted.sum(dim=-2).to(x.dtype).reshape(x.shape)


def experts_forward(
    experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        # The length of a range is a plain int, even where sizes are symbols.
        binding = _traced_binding(experts, len(range(top_k_index.shape[-1])))
    else:
        binding = _bind(experts, top_k_index.shape[-1])
    if binding.masked_id is not None:
        top_k_index = top_k_index.masked_fill(top_k_index == binding.masked_id, -1)
    run = _run_normalised if binding.normalises else _run
    return run(binding, experts, hidden_states, top_k_index, top_k_weights)
