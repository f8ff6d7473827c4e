"""PEFT's LoRA on the experts: its factors go into the launch, and are sharded as the experts are.

PEFT has no hook for either, so methods of its ParamWrapper are wrapped. They are PEFT's own for any
model that does not run on Megaweave.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._stand_ins import Method, stands_in_for, wrap_imported
from ..models._adapters import LAYERS, base_of, factors_of, is_wrapper
from ..sharding import ExpertShard, _modules
from ..sharding._optimizers import STORED_FORM
from ..sharding._slice import RowSlice
from ..sharding._tensor import is_packed
from . import _own, _watch
from ._families import (
    IMPLEMENTATION,
    Experts,
    fill_flags,
    is_split,
    parameter_names,
    uses_interface,
)
from ._placement import placement_of

# On a factor's module: its _Form.
_FACTOR = "_megaweave_factor"

# For each experts module that PEFT is calling in this thread, the factors by parameter.
_lent = threading.local()


def _of_experts(wrapper: Any) -> bool:
    base = base_of(wrapper)
    return uses_interface(base) and wrapper.parameter_name in parameter_names(base)[:2]


def _reaches_launch(experts: Experts) -> bool:
    fill_flags(experts)
    return (
        experts.config._experts_implementation == IMPLEMENTATION
        and _own.is_dispatcher(type(experts).forward)
        and "forward" not in vars(experts)
        and experts.down_proj.is_cpu
        and not is_split(experts)
        and not _watch.obstacle(experts)
    )


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, ExpertShard) else tensor


@contextlib.contextmanager
def _lending(wrapper: Any, names: list[str]) -> Iterator[None]:
    """Several adapters are one whose rank is the sum of theirs."""
    adapters = [factors_of(wrapper, name).by_expert() for name in names]
    # For an optimizer's state. A copy or a cast of the model has new parameters.
    for module in (each[name] for each in (wrapper.lora_A, wrapper.lora_B) for name in names):
        if isinstance(module.weight, ExpertShard):
            vars(module.weight)[STORED_FORM] = vars(module)[_FACTOR]
    a = torch.cat([each.scale * _local(each.a) for each in adapters], 1)
    b = torch.cat([_local(each.b).mT for each in adapters], 1).contiguous().mT
    key = f"{id(base_of(wrapper))} {wrapper.parameter_name}"
    vars(_lent)[key] = a, b
    try:
        yield
    finally:
        del vars(_lent)[key]


@torch.compiler.disable(reason="PEFT lends its factors to Megaweave's experts")  # type: ignore[untyped-decorator]
def _uncompiled(stock: Method, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs)


@stands_in_for(LAYERS, "ParamWrapper", "forward")
def _forward(stock: Method, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """The compiler cannot follow the lending, and would leave the factors out."""
    config = getattr(base_of(wrapper), "config", None)
    if getattr(config, "_experts_implementation", None) == IMPLEMENTATION:
        return _uncompiled(stock, wrapper, *args, **kwargs)
    return stock(wrapper, *args, **kwargs)


@stands_in_for(LAYERS, "ParamWrapper", "_activate_lora")
def _activate(stock: Method, wrapper: Any, active_adapters: list[str]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return stock(wrapper, active_adapters)
    names = [name for name in active_adapters if name in wrapper.lora_A]
    if names and _of_experts(wrapper) and _reaches_launch(base_of(wrapper)):
        return _lending(wrapper, names)
    return stock(wrapper, active_adapters)


def lent_to(experts: Experts) -> list[Any] | None:
    """The `adapters` for MegaMoeExperts."""
    if torch.compiler.is_dynamo_compiling() or not vars(_lent):
        return None
    found = [vars(_lent).get(f"{id(experts)} {name}") for name in parameter_names(experts)[:2]]
    return found if any(found) else None


class _Form(NamedTuple):
    """PEFT has a factor as one matrix. A shard is [E, rank, inputs], or of B [E, rank, outputs]."""

    is_b: bool
    experts: int

    def read(self, matrix: Tensor) -> Any:
        if self.is_b:
            return matrix.unflatten(1, (-1, self.experts)).permute(2, 1, 0).contiguous()
        return matrix.unflatten(0, (self.experts, -1))

    def write(self, whole: Tensor) -> Tensor:
        return (
            whole.permute(2, 1, 0).flatten(1) if self.is_b else whole.flatten(0, 1)
        ).contiguous()


def _write_as_peft(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """A state_dict hook. Saving gathers the shards first."""
    value, form = state[prefix + "weight"], vars(module)[_FACTOR]
    if isinstance(value, ExpertShard):
        vars(value)[STORED_FORM] = form
    elif value.dim() == 3:
        state[prefix + "weight"] = form.write(value)


def _read_as_peft(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """A load_state_dict hook."""
    value = state.get(prefix + "weight")
    if isinstance(module.weight, ExpertShard) and isinstance(value, Tensor) and value.dim() == 2:
        state[prefix + "weight"] = vars(module)[_FACTOR].read(value)
    _modules.select_state(module, state, prefix, metadata)


def _adopt(wrapper: Any) -> None:
    placement = placement_of(base_of(wrapper))
    for is_b, factors in enumerate((wrapper.lora_A, wrapper.lora_B)):
        for module in factors.values():
            if _FACTOR not in vars(module):
                vars(module)[_FACTOR] = _Form(bool(is_b), wrapper.num_experts)
                module.register_state_dict_post_hook(_write_as_peft)
                module.register_load_state_dict_pre_hook(_read_as_peft)
            if placement and isinstance(module.weight, ExpertShard):
                module.weight._share = placement.share
            elif placement:
                whole = vars(module)[_FACTOR].read(module.weight.detach())
                local = whole[placement.local].clone(memory_format=torch.contiguous_format)
                _modules.become_shard(module.weight, local, placement.share)


def adopt_adapters(model: nn.Module) -> None:
    """Those that it had before its experts were switched or sharded."""
    wrap_imported()
    for module in model.modules():
        if is_wrapper(module) and hasattr(module, "parameter_name") and _of_experts(module):
            _adopt(module)


@stands_in_for(LAYERS, "ParamWrapper", "update_layer")
def _update_layer(stock: Method, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    stock(wrapper, *args, **kwargs)
    if _of_experts(wrapper) and base_of(wrapper).config._experts_implementation == IMPLEMENTATION:
        _adopt(wrapper)


@stands_in_for(LAYERS, "ParamWrapper", "get_delta_factors")
def _delta_factors(stock: Method, wrapper: Any, name: str) -> Any:
    if not isinstance(wrapper.lora_A[name].weight, ExpertShard):
        return stock(wrapper, name)
    a, b, scale = factors_of(wrapper, name).by_expert()
    a, b = a.to(dtype := wrapper.get_param().dtype), b.to(dtype)
    return (a.mT, b.mT, scale) if base_of(wrapper).is_transposed else (b, a, scale)


@stands_in_for(LAYERS, "ParamWrapper", "get_delta_weight")
def _delta_weight(stock: Method, wrapper: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(wrapper.lora_A[name].weight, ExpertShard):
        return stock(wrapper, name, *args, **kwargs)
    a, b, scale = factors_of(wrapper, name).by_expert()
    delta = (torch.bmm(b, a) * scale).to(wrapper.get_param().dtype)
    return delta.mT if base_of(wrapper).is_transposed else delta


@stands_in_for("peft.tuners.tuners_utils", "BaseTuner", "_check_merge_allowed")
def _check_merge(stock: Method, tuner: nn.Module) -> None:
    """PEFT would merge and unload the layers before the first such weight."""
    for path, module in tuner.named_modules():
        if hasattr(module, "merged_adapters"):
            weight = getattr(
                module.get_base_layer(), getattr(module, "parameter_name", "weight"), None
            )
            if is_packed(weight) or isinstance(weight, RowSlice):
                raise NotImplementedError(
                    f"the weight of {path} is quantised or sliced, and so frozen. Load the adapter "
                    "onto the float model to merge it"
                )
    stock(tuner)
