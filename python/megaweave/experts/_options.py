"""A layer's fixed options."""

import dataclasses
import numbers
from typing import Any

from megaweave import _abi
from megaweave._abi import ACTIVATIONS, LAYOUTS, PRECISIONS
from megaweave._checks import check_size


def _constant(name: str, value: object) -> float:
    """For the C struct, where zero stands for the default."""
    if value is None:
        return 0.0
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, not {type(value).__name__}")
    if not float(value) > 1e-37:
        raise ValueError(f"{name} is {value}; it must be positive, or None")
    return float(value)


def activation_of(
    kind: str, limit: float | None = None, alpha: float | None = None, up_limit: float | None = None
) -> Any:
    """An mw_activation."""
    if kind not in ACTIVATIONS:
        raise ValueError(f"activation is {kind!r}; it must be one of {ACTIVATIONS}")
    return _abi.Activation(
        ACTIVATIONS.index(kind),
        _constant("swiglu_limit", limit),
        _constant("swiglu_alpha", alpha),
        _constant("swiglu_up_limit", up_limit),
    )


def choose_precision(given: str | None, has_packed: bool) -> str:
    """What the library is told. Float weights alone need no stage that rounds to 8 bits."""
    if given not in PRECISIONS:
        raise ValueError(f"precision is {given!r}; it must be one of {PRECISIONS}")
    return (given or "int8") if has_packed or given == "bf16" else "fp32"


@dataclasses.dataclass(frozen=True)
class Options:
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    activation: str
    swiglu_limit: float | None
    swiglu_alpha: float | None
    swiglu_up_limit: float | None
    layout: str | None
    interleaved: bool
    name: str
    _: dataclasses.KW_ONLY
    precision: str | None = None
    # These follow from a call's weights.
    has_packed: bool = False
    separate_up: bool = False
    adapter_ranks: tuple[int, int] = (0, 0)

    @property
    def first_outputs(self) -> int:
        return self.intermediate_size * (1 if self.activation == "relu2" or self.separate_up else 2)

    def to_struct(self) -> Any:
        precision = PRECISIONS.index(choose_precision(self.precision, self.has_packed))
        return _abi.MoeOptions(
            **self.fields(),
            separate_up=self.separate_up,
            precision=precision,
            adapter_ranks=self.adapter_ranks,
        )

    def fields(self) -> dict[str, Any]:
        """Those of an mw_moe_options that a block's has too. The library checks the rest."""
        constants = self.swiglu_limit, self.swiglu_alpha, self.swiglu_up_limit
        if self.layout is not None and self.layout not in LAYOUTS:
            raise ValueError(f"layout is {self.layout!r}; it must be one of {LAYOUTS}, or None")
        return {
            "name": _abi.encode(self.name),
            "activation": activation_of(self.activation, *constants),
            "hidden_size": check_size("hidden_size", self.hidden_size),
            "intermediate_size": check_size("intermediate_size", self.intermediate_size),
            "experts": check_size("num_experts", self.num_experts),
            "top_k": check_size("top_k", self.top_k),
            "interleaved": bool(self.interleaved),
        }
