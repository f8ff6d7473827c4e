"""What generated routers and experts call. It is expanded into each modeling file."""

import weakref
from typing import Any

import torch

from megaweave import MegaGate, MegaMoeExperts
from megaweave.hf.support import (
    Activation,
    Placement,
    ScaleGradient,
    check_parameters,
    expert_sizes,
    identify,
    include_in_gradient_norms,
    placement_of,
)

# Kept beside the experts modules, so that a copied or unpickled model makes layers of its own.
_LAYERS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_GATES: "weakref.WeakKeyDictionary[Any, MegaGate]" = weakref.WeakKeyDictionary()


def make_layer(
    experts: Any, placement: Placement | None, top_k: int, activation: Activation
) -> MegaMoeExperts:
    """`placement` says which experts this rank holds. It is None without expert parallelism."""
    check_parameters(experts)
    held, hidden_size, intermediate_size = expert_sizes(experts)
    if experts._is_expert_parallel:
        raise ValueError("split a generated model with ep_group, not by transformers' own plan")
    if (configured := identify(experts, intermediate_size)) != activation:
        raise ValueError(f"this file was generated for {activation}, not for {configured}")
    if placement:
        include_in_gradient_norms(experts)
    return MegaMoeExperts(
        hidden_size,
        intermediate_size,
        placement.num_experts if placement else held,
        top_k,
        ep_group=placement.group if placement else None,
        layout="in_out" if experts.is_transposed else "out_in",
        interleaved=experts.has_gate and not experts.is_concatenated,
        name=placement.name if placement else None,
        **activation._asdict(),
    )


def fused_experts(
    experts: Any,
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    weights: tuple[torch.Tensor, torch.Tensor],
    biases: tuple[torch.Tensor, torch.Tensor] | None = None,
    **activation: Any,
) -> torch.Tensor:
    """Dispatch, both products, the activation and the weighted sum, in one launch."""
    placement = placement_of(experts)
    settings = (placement, topk_ids.shape[-1], Activation(**activation))
    made_for, layer = _LAYERS.get(experts, (None, None))
    if made_for != settings:
        layer = make_layer(experts, *settings)
        _LAYERS[experts] = settings, layer

    # The layer sums the experts' gradients over the ranks, and data parallelism averages all
    # others. Scaling what flows back through the layer makes that sum a mean as well.
    trained = torch.is_grad_enabled() and any(p.requires_grad for p in (*weights, *(biases or ())))
    ranks = placement.size if placement and trained else 1
    if ranks > 1:
        x = ScaleGradient.apply(x, ranks)
        topk_weights = ScaleGradient.apply(topk_weights, ranks)
    y: torch.Tensor = layer(x, topk_ids, topk_weights, weights, biases)
    if ranks > 1:
        y = ScaleGradient.apply(y, 1 / ranks)
    return y


def fused_gate(
    router: Any, x: torch.Tensor, made_for: dict[str, object], **options: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Logits and weights in float32, and ids, in one launch. The router keeps its parameters."""
    for name, value in made_for.items():
        if (now := getattr(router, name)) != value:
            raise ValueError(f"this file was generated for {name}={value!r}, not for {now!r}")
    gate = _GATES.get(router)
    if gate is None:
        num_experts, hidden_size = router.weight.shape
        with torch.device("meta"):
            gate = _GATES[router] = MegaGate(hidden_size, num_experts, **options)
        gate.bias = torch.zeros(num_experts, dtype=torch.float32, device="cpu")
    gate.weight, gate.logit_bias = router.weight, getattr(router, "bias", None)
    if (bias := getattr(router, "e_score_correction_bias", None)) is not None:
        gate.bias = bias.detach().float()
    logits, weights, ids = gate(x)
    return logits, weights, ids
