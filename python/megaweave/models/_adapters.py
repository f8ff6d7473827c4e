"""PEFT's LoRA layers, as the modules that they wrap and the factors that they add."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from megaweave.graph import Adapter
from megaweave.sharding._slice import RowSlice

LAYERS = "peft.tuners.lora.layer"


# Of any optimizer. Fused ones leave a tensor's version as it is.
_steps = [0]


def _count_step(*_: object) -> None:
    _steps[0] += 1


register_optimizer_step_post_hook(_count_step)


class TransposedCopies:
    """The rows of PEFT's B are short, or have the experts side by side, so that reading one's would
    read all. A launch reads copies instead. The parameters must keep their layout: if that changes,
    DistributedDataParallel and fused optimizers mix their entries up."""

    def __init__(self) -> None:
        self.sources: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._rows: list[Any] = []
        self._versions: list[int] | None = None

    def add(self, source: Tensor, weight: Tensor) -> Tensor:
        """It has the outputs that this rank has of the `weight` that it adapts."""
        rows = (
            [row for run in weight._runs for row in run] if isinstance(weight, RowSlice) else None
        )
        with torch.inference_mode(False):
            self._copies.append(source.new_empty(source.shape[1], len(rows or source)).T)
            self._rows.append(torch.tensor(rows, device="cpu") if rows else slice(None))
        self.sources.append(source)
        return self._copies[-1]

    def refresh(self, is_decoding: bool) -> None:
        """A write through `.data` leaves no trace, so only steps of decoding trust the versions."""
        versions = [each._version for each in self.sources if not each.is_inference()]
        versions.append(_steps[0])
        if versions != self._versions or not is_decoding:
            for source, rows, copy in zip(self.sources, self._rows, self._copies, strict=True):
                copy.copy_(source.detach()[rows])
            self._versions = versions


class Factors(NamedTuple):
    a: Any
    b: Any
    scale: float
    experts: int  # Or 0.

    def by_expert(self, copy: Callable[[Tensor], Tensor] = lambda b: b) -> Adapter:
        """Views [E, rank, inputs] and [E, outputs, rank]. Shards have those axes already."""
        a, b = self.a.weight, self.b.weight
        if a.dim() == 3:
            return Adapter(a, b.mT, self.scale)
        b = copy(b).unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return Adapter(a.unflatten(0, (self.experts, -1)), b, self.scale)


def is_wrapper(module: Any) -> bool:
    return type(module).__module__ == LAYERS and type(module).__name__ in ("Linear", "ParamWrapper")


def base_of(module: Any) -> Any:
    return base_of(module.base_layer) if is_wrapper(module) else module


def factors_of(wrapper: Any, name: str) -> Factors:
    experts = wrapper.num_experts if getattr(wrapper, "_param_ndim", 0) == 3 else 0
    return Factors(wrapper.lora_A[name], wrapper.lora_B[name], wrapper.scaling[name], experts)


def active(module: Any, parameter: str = "weight") -> list[Factors]:
    """What PEFT would add to that parameter now. It raises if that is more than a sum of B A x."""
    if not is_wrapper(module):
        return []
    found = active(module.base_layer, parameter)
    if module.disable_adapters and module.merged:
        raise ValueError("its adapters are disabled, and PEFT has yet to unmerge them")
    if module.disable_adapters or module.merged:
        return found
    for name in (
        module.active_adapters if getattr(module, "parameter_name", "weight") == parameter else ()
    ):
        if name in module.lora_variant:
            raise ValueError(
                f"its adapter {name!r} is a {type(module.lora_variant[name]).__name__}"
            )
        if name in module.lora_A and module.scaling[name]:
            found.append(factors_of(module, name))
    return found


def adapted_parameters(module: Any) -> set[str]:
    if not is_wrapper(module):
        return set()
    return {getattr(module, "parameter_name", "weight"), *adapted_parameters(module.base_layer)}
