"""A gate's fixed options."""

import dataclasses
import numbers
from typing import Any

from megaweave import _abi
from megaweave._abi import GROUP_SCORES, NORMALIZATIONS, SCORINGS
from megaweave._checks import check_size

# It changes no sum of float32 scores but zero.
_LEAST_EPS = 1e-100


def _index(name: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {choices}")
    return choices.index(value)


@dataclasses.dataclass(frozen=True)
class Options:
    hidden_size: int
    num_experts: int
    top_k: int
    scoring_func: str
    routed_scaling_factor: float
    vision_enabled: bool
    normalize: bool
    num_groups: int
    top_groups: int
    group_score: str
    name: str = dataclasses.field(default="", compare=False)
    normalize_eps: float = 1e-20

    def to_struct(self, name: str | None = None) -> Any:
        """An mw_gate_options. The library checks what this does not."""
        factor = self.routed_scaling_factor
        if not isinstance(factor, numbers.Real):
            raise TypeError(f"routed_scaling_factor must be a number, not {type(factor).__name__}")
        if not 1e-37 < abs(factor) < 1e38:
            raise ValueError(f"routed_scaling_factor is {factor}; it must be finite, and not zero")
        eps = self.normalize_eps
        if not isinstance(eps, numbers.Real):
            raise TypeError(f"normalize_eps must be a number, not {type(eps).__name__}")
        if not 0 <= float(eps) <= 1:
            raise ValueError(f"normalize_eps is {eps}; it must be from 0 to 1")
        return _abi.GateOptions(
            hidden_size=check_size("hidden_size", self.hidden_size),
            experts=check_size("num_experts", self.num_experts),
            top_k=check_size("top_k", self.top_k),
            groups=check_size("num_groups", self.num_groups),
            top_groups=check_size("top_groups", self.top_groups),
            group_score=_index("group_score", self.group_score, GROUP_SCORES),
            scoring=_index("scoring_func", self.scoring_func, SCORINGS),
            normalize=NORMALIZATIONS.index("always" if self.normalize else "never"),
            scaling=factor,
            name=None if name is None else _abi.encode(name),
            epsilon=max(eps, _LEAST_EPS),
        )
