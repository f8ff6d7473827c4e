"""What generated routers call. It is expanded into each modeling file."""

import weakref
from typing import Any

import torch

from megaweave import MegaGate

# Kept beside the routers, so that a copied or unpickled model makes gates of its own.
_GATES: "weakref.WeakKeyDictionary[Any, MegaGate]" = weakref.WeakKeyDictionary()


def is_plain_parameter(value: Any) -> bool:
    floats = (torch.float32, torch.bfloat16, torch.float16)
    return type(value) is torch.nn.Parameter and value.is_cpu and value.dtype in floats


def fused_gate(
    router: Any, x: torch.Tensor, made_for: dict[str, object], **options: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
    """Logits and weights in float32, and ids, in one launch. The router keeps its parameters.

    Returns None, for the router's own code to run, if the router is no longer what the options
    were found for, or if the compiler can fuse that code by itself.
    """
    if torch.compiler.is_compiling():
        return None
    for name, value in made_for.items():
        now = getattr(router, name, None)
        if type(now) is not type(value) or now != value:
            return None
    weight = router.weight
    logit_bias = None if "bias" in made_for else router.bias
    bias = None if "e_score_correction_bias" in made_for else router.e_score_correction_bias
    if not is_plain_parameter(weight) or not ("bias" in made_for or is_plain_parameter(logit_bias)):
        return None
    if bias is None and "e_score_correction_bias" not in made_for:
        return None

    gate = _GATES.get(router)
    if gate is None or (gate.num_experts, gate.hidden_size) != weight.shape:
        num_experts, hidden_size = weight.shape
        with torch.device("meta"):
            gate = _GATES[router] = MegaGate(hidden_size, num_experts, **options)
        gate.bias = torch.zeros(num_experts, dtype=torch.float32, device="cpu")
    gate.weight, gate.logit_bias = weight, logit_bias
    if bias is not None:
        gate.bias = bias.detach().float()
    # The gate is no module of the model, so global hooks must not see it.
    return gate.forward(x)
