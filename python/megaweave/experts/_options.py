"""A layer's fixed options."""

import dataclasses
import numbers
import struct

from megaweave._checks import check_size

# In the order of mw_activation_kind.
ACTIVATIONS = (
    "swiglu",
    "swiglu_clamp_after",
    "gpt_oss",
    "geglu",
    "relu2",
    "swiglu_softcap",
    "geglu_erf",
)
LAYOUTS = ("out_in", "in_out")

_MW_MOE_OPTIONS = struct.Struct("NP4qi3fi0q")


def _constant(name: str, value: object) -> float:
    """For the C struct, where zero stands for the default."""
    if value is None:
        return 0.0
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, not {type(value).__name__}")
    if not float(value) > 1e-37:
        raise ValueError(f"{name} is {value}; it must be positive, or None")
    return float(value)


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

    @property
    def first_outputs(self) -> int:
        return self.intermediate_size * (1 if self.activation == "relu2" else 2)

    def pack(self, name_address: int) -> bytes:
        """An mw_moe_options."""
        return _MW_MOE_OPTIONS.pack(_MW_MOE_OPTIONS.size, name_address, *self.fields())

    def fields(self) -> tuple[float, ...]:
        """Those of an mw_moe_options after its name. The library checks what this does not."""
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation is {self.activation!r}; it must be one of {ACTIVATIONS}")
        if self.layout is not None and self.layout not in LAYOUTS:
            raise ValueError(f"layout is {self.layout!r}; it must be one of {LAYOUTS}, or None")
        return (
            check_size("hidden_size", self.hidden_size),
            check_size("intermediate_size", self.intermediate_size),
            check_size("num_experts", self.num_experts),
            check_size("top_k", self.top_k),
            ACTIVATIONS.index(self.activation),
            _constant("swiglu_limit", self.swiglu_limit),
            _constant("swiglu_alpha", self.swiglu_alpha),
            _constant("swiglu_up_limit", self.swiglu_up_limit),
            bool(self.interleaved),
        )
