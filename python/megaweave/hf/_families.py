"""Finds a model's experts, and refuses those that Megaweave would not run."""

from typing import Any, NoReturn

import torch
from torch import nn

from .._launch import FLOATS
from ..sharding import ExpertShard

IMPLEMENTATION = "megaweave"
PRECISION = "_megaweave_precision"

# A module of transformers' experts interface. Its classes share attributes, but no base class.
Experts = Any

_QUANTISERS = ("transformers.integrations.", "transformers.quantizers.")


def uses_interface(module: nn.Module | None) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def fill_flags(experts: Experts) -> None:
    """Adds those that transformers 5.17 lacks. It does not say whether it has split the experts."""
    if not hasattr(experts, "has_post_expert_norm"):
        experts.has_post_expert_norm = False
    if not hasattr(experts, "_is_expert_parallel"):
        experts._is_expert_parallel = None


def is_split(experts: Experts) -> bool:
    """Whether transformers' own expert parallelism may pass the id past the last, as a mask."""
    flag = experts._is_expert_parallel
    # Without the flag, all that shows is the forward which its plan puts around the module's.
    return "forward" in vars(experts) if flag is None else bool(flag)


def parameter_names(experts: Experts) -> tuple[str, ...]:
    """What has one entry an expert along its first axis: two weights, then any biases."""
    weights = ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    return weights + tuple(f"{name}_bias" for name in weights if experts.has_bias)


def precision_of(module: nn.Module) -> str | None:
    """That which its loader was given."""
    precision: str | None = vars(module).get(PRECISION)
    return precision


def _is_quantised_class(module: nn.Module | None) -> bool:
    kind = type(module)
    return "Experts" in kind.__name__ and kind.__module__.startswith(_QUANTISERS)


def refuse_quantised(experts: nn.Module, *_: object, **__: object) -> NoReturn:
    raise ValueError(
        f"{type(experts).__name__} is quantised by transformers, which Megaweave does not run. "
        "Load the model with megaweave.hf.load_sharded, which keeps its weights packed, or load it "
        "dequantised"
    )


def refuse_quantised_replacement(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """A module registration hook. Most quantisers swap in a class that never calls the hook."""
    if module is not None and _is_quantised_class(module):
        replaced: Experts = parent._modules.get(name)
        if uses_interface(replaced) and replaced.config._experts_implementation == IMPLEMENTATION:
            refuse_quantised(module)


def check_parameters(experts: Experts) -> None:
    for name in parameter_names(experts):
        tensor = getattr(experts, name)
        is_wrapper = hasattr(tensor, "__tensor_flatten__") and not isinstance(tensor, ExpertShard)
        if is_wrapper or not isinstance(tensor, torch.Tensor):
            form = f"a {type(tensor).__name__}"
        elif tensor.dtype not in FLOATS:
            form = str(tensor.dtype)
        else:
            continue
        raise ValueError(
            f"{type(experts).__name__}.{name} is {form}. Megaweave runs plain float32, bfloat16 "
            "and float16 experts, and no quantised ones but its own PackedTensors"
        )


def find_experts(model: nn.Module) -> dict[str, Experts]:
    """The experts modules by path. Raises unless there are some, and none is quantised."""
    found = {}
    for path, module in model.named_modules():
        if _is_quantised_class(module):
            refuse_quantised(module)
        if uses_interface(module):
            fill_flags(module)
            found[path] = module
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts that use transformers' experts interface, so "
            "it would never call Megaweave. Dense models have none, and some MoE families, such "
            "as Llama 4 and JetMoE, compute their experts in code of their own"
        )
    return found
