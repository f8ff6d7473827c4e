"""The PyTorch module."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from megaweave import _autograd
from megaweave._checks import check_size
from megaweave._operator import Tensors, option
from megaweave._sources import check_plain, has_global_hooks, has_own_code
from megaweave._workspace import Placement
from megaweave.gate import _adopt
from megaweave.gate._layer import Layer
from megaweave.gate._options import Options
from megaweave.gate._origin import Origin, read_state

_BIASES = ("bias", "bias_vl")
_LABEL = "megaweave_router_has_bias"
_numbers = itertools.count()


class MegaGate(nn.Module):
    """Chooses each token's experts, and their weights.

    Args:
        scoring_func: "sqrtsoftplus", "softmax" or "sigmoid".
        routed_scaling_factor: Multiplies the weights.
        vision_enabled: Tokens marked in `image_mask` choose with `bias_vl` in place of `bias`.
        normalize: Divide a token's chosen scores by their sum. None does so if `top_k` > 1.
        normalize_eps: Added to that sum.
        num_groups: The experts form so many equal groups.
        top_groups: A token chooses within its best so many groups. None is all.
        group_score: What ranks a group: "top2", the sum of its best two, or "max".
        logit_bias: Whether the logits have a bias, which learns.
        dtype: Of the parameters.
        name: Its label in traces and dumps. By default, gates are numbered as they are made.

    The buffers `bias` and `bias_vl` are added to the scores for the choice alone. They start at
    zero, get no gradient, and stay float32 however the module is cast or loaded.
    """

    hidden_size: int = option("hidden_size")
    num_experts: int = option("num_experts")
    top_k: int = option("top_k")
    scoring_func: str = option("scoring_func")
    routed_scaling_factor: float = option("routed_scaling_factor")
    vision_enabled: bool = option("vision_enabled")
    normalize: bool = option("normalize")
    normalize_eps: float = option("normalize_eps")
    num_groups: int = option("num_groups")
    top_groups: int = option("top_groups")
    group_score: str = option("group_score")

    logit_bias: nn.Parameter | None
    bias_vl: Tensor
    _origin: Origin | None = None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        scoring_func: str = "sqrtsoftplus",
        routed_scaling_factor: float = 1.0,
        vision_enabled: bool = False,
        *,
        normalize: bool | None = None,
        normalize_eps: float = 1e-20,
        num_groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        logit_bias: bool = False,
        dtype: torch.dtype | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        options = Options(
            hidden_size,
            num_experts,
            top_k,
            scoring_func,
            routed_scaling_factor,
            bool(vision_enabled),
            check_size("top_k", top_k) > 1 if normalize is None else bool(normalize),
            num_groups,
            num_groups if top_groups is None else top_groups,
            group_score,
            f"gate {next(_numbers)}" if name is None else str(name),
            normalize_eps,
        )
        self._layer = Layer(options, Placement(None))
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, dtype=dtype))
        self.register_parameter(
            "logit_bias",
            nn.Parameter(torch.empty(num_experts, dtype=dtype)) if logit_bias else None,
        )
        for bias, is_used in zip(_BIASES, (True, options.vision_enabled), strict=True):
            self.register_buffer(bias, torch.empty(num_experts, dtype=torch.float32), is_used)
        self.reset_parameters()

    @classmethod
    def from_module(cls, router: nn.Module, *, name: str | None = None) -> MegaGate:
        """A gate that computes what a transformers router does, with that router's own parameters.

        Raises a ValueError that names the router if no gate does.
        """
        if isinstance(router, nn.Module):
            check_plain(router)
        settings: dict[str, Any] = vars(_adopt.identify(router)) | {"name": name}
        with torch.device("meta"):
            gate = cls(**settings)
        gate.weight, gate.logit_bias, _ = _adopt.tensors_of(router)
        gate.bias_vl = torch.zeros_like(gate.bias_vl, device=gate.weight.device)
        gate.bias = gate.bias_vl.clone()
        gate._origin = Origin(router)
        gate._origin.follow(gate._buffers)
        return gate.train(router.training)

    def reset_parameters(self) -> None:
        """The weight starts as that of a torch.nn.Linear, and the biases at zero."""
        nn.init.uniform_(self.weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        for bias in (self.logit_bias, self.bias, self.bias_vl):
            if bias is not None:
                nn.init.zeros_(bias)

    @property
    def bias(self) -> Tensor:
        if self._origin is not None and "bias" in self._buffers:
            return self._origin.follow(self._buffers)
        return cast(Tensor, self.__getattr__("bias"))

    @bias.setter
    def bias(self, value: Tensor) -> None:
        self.register_buffer("bias", value)

    @property
    def e_score_correction_bias(self) -> Tensor:
        """transformers' name for `bias`, in a gate whose router has it."""
        if self._origin is None or not self._origin.has_bias:
            raise AttributeError
        return self.bias

    def __setattr__(self, name: str, value: Any) -> None:
        origin = self._origin
        if name == "e_score_correction_bias" and origin is not None and origin.has_bias:
            name = "bias"
        if name in _BIASES and isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            value = value.float()
        super().__setattr__(name, value)
        if name == "bias" and origin is not None:
            origin.note(value)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        self._place_unused_bias(self.bias)
        before = {name: getattr(self, name) for name in _BIASES}
        super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        for name, bias in before.items():
            if (after := self._buffers.get(name)) is None or after is bias:
                continue
            if bias.is_meta:
                # A state_dict need not hold it, so nothing else may give it values.
                after = torch.zeros_like(after, dtype=torch.float32)
            elif after.dtype != torch.float32:
                after = bias.to(after.device, torch.float32)
            setattr(self, name, after)
        return self

    def _place_unused_bias(self, bias: Tensor) -> None:
        """Loading leaves out a `bias_vl` that is in no state_dict."""
        if not self.vision_enabled and self.bias_vl.is_meta and not bias.is_meta:
            self.bias_vl = torch.zeros_like(self.bias_vl, device=bias.device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        origin = self._origin
        if origin is not None:
            origin.follow(self._buffers)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if origin is not None:
            origin.name_state(destination, prefix)
            getattr(destination, "_metadata", {}).get(prefix[:-1], {})[_LABEL] = origin.has_bias

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        origin = self._origin
        if origin is not None:
            origin.follow(self._buffers)
        has_bias = metadata.get(_LABEL, origin and origin.has_bias)
        if has_bias is not None:
            read_state(self, state, prefix, has_bias)
        super()._load_from_state_dict(state, prefix, metadata, *others)
        self._keep_biases()

    def _keep_biases(self) -> None:
        for name in _BIASES:
            if (bias := self._buffers.get(name)) is not None and bias.dtype != torch.float32:
                setattr(self, name, bias)
        self._place_unused_bias(self.bias)

    def __getstate__(self) -> dict[str, Any]:
        if self._origin is not None:
            self._origin.follow(self._buffers)
        return cast(dict[str, Any], super().__getstate__())  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._keep_biases()

    def _operands(self, x: Tensor, image_mask: Tensor | None) -> Tensors:
        bias_vl = None if image_mask is None else self.bias_vl
        origin = self._origin
        if origin is not None and origin.source is not None:
            origin.source.check_plain()
        try:
            # A module's own look-up takes a microsecond for each.
            own = self._parameters
            bias = self._buffers["bias"] if origin is None else origin.follow(self._buffers)
            return x, own["weight"], own["logit_bias"], bias, bias_vl, image_mask
        except KeyError:
            return x, self.weight, self.logit_bias, self.bias, bias_vl, image_mask

    def forward(self, x: Tensor, image_mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """For x [..., H] with T tokens, returns the logits [T, E] and the weights [T, K] in
        float32, and the ids [T, K] in int64. `image_mask` has a bool for each token."""
        layer = self._layer
        logits, weights, ids = _autograd.call(layer, self._operands(x, image_mask), layer.flags)
        if self._origin is not None:
            self._origin.record((logits, weights, ids))
        return logits, weights, ids

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, num_experts={self.num_experts}, top_k={self.top_k}, "
            f"scoring_func={self.scoring_func!r}, normalize={self.normalize}"
        )


_FORWARD = MegaGate.forward


def is_one_launch(gate: nn.Module) -> bool:
    """Whether a call of the gate would run its launch and nothing else."""
    return (
        type(gate).forward is _FORWARD
        and type(gate).__call__ is nn.Module.__call__
        and not gate.__dict__["_forward_hooks"]
        and not has_own_code(gate)
        and not has_global_hooks()
    )
