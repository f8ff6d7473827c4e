"""The PyTorch module."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from megaweave import _autograd
from megaweave._abi import LAYOUTS
from megaweave._operator import Tensors, option
from megaweave._workspace import Placement
from megaweave.block import _sharded
from megaweave.block._layer import SHARED, Layer, Options
from megaweave.block._origin import Origin, name_state, read_state
from megaweave.experts._operands import PARTS
from megaweave.gate import MegaGate
from megaweave.gate._module import is_one_launch
from megaweave.sharding._modules import label_module
from megaweave.sharding._tensor import to_local
from megaweave.sharding._wrappers import averaged

if TYPE_CHECKING:
    from megaweave._workspace import AnyGroup


_PARAMETERS = PARTS + SHARED
_NO_GATE = (None,) * 5


def _members(module: nn.Module, names: tuple[str, ...]) -> list[Any]:
    """Its parameters of these names. A module's own look-up takes a microsecond for each."""
    own = module._parameters
    return [own[name] if name in own else getattr(module, name) for name in names]


def _check_gate(gate: object) -> None:
    if not isinstance(gate, MegaGate):
        raise TypeError(f"gate must be a MegaGate, not {type(gate).__name__}")


class MegaMoe(nn.Module):
    """A gate, routed experts and a shared expert, with their parameters.

    Args:
        ep_group: The ranks over which the routed experts are spread, as for MegaMoeExperts. Each
            rank holds its own experts, and all of the gate and the shared expert.
        activation: Of all experts. It and the `swiglu_` options are as for MegaMoeExperts.
        gate: None makes a MegaGate with the default options.
        shared_intermediate_size: 0 is no shared expert. Several are one, with their sizes' sum.
        shared_gate: Whether sigmoid(x @ shared_gate.T) multiplies the shared expert's output.
        expert_bias: Whether the routed experts have biases.
        layout: Of the routed experts' weights: "out_in" or "in_out".
        interleaved: The routed experts' first outputs are g0 u0 g1 u1 and so on.
        recompute: Save no pre-activation values, and compute them again in the backward pass.
        name: What the ranks compare, to notice that they are calling different layers.
        dtype: Of the parameters that it makes.
    """

    hidden_size: int = option("hidden_size")
    intermediate_size: int = option("intermediate_size")
    num_experts: int = option("num_experts")
    top_k: int = option("top_k")
    activation: str = option("activation")
    shared_intermediate_size: int = option("shared_intermediate_size")
    layout: str = option("layout")
    name: str = option("name")

    _origin: Origin | None = None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        ep_group: AnyGroup = None,
        activation: str = "swiglu",
        swiglu_limit: float | None = None,
        *,
        gate: MegaGate | None = None,
        shared_intermediate_size: int = 0,
        shared_gate: bool = False,
        expert_bias: bool = False,
        swiglu_alpha: float | None = None,
        swiglu_up_limit: float | None = None,
        layout: str = "out_in",
        interleaved: bool = False,
        recompute: bool = False,
        name: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if layout not in LAYOUTS:
            raise ValueError(f"layout is {layout!r}; it must be one of {LAYOUTS}")
        placement = Placement(ep_group)
        is_own_gate = gate is None
        if gate is None:
            # It takes memory only once all sizes have passed their checks.
            with torch.device("meta"):
                gate = MegaGate(hidden_size, num_experts, top_k)
        _check_gate(gate)
        options = Options(
            *(hidden_size, intermediate_size, num_experts, top_k),
            *(activation, swiglu_limit, swiglu_alpha, swiglu_up_limit),
            layout=layout,
            interleaved=interleaved,
            name=f"block {placement.next_layer()}" if name is None else str(name),
            gate=gate._layer.options,
            shared_intermediate_size=shared_intermediate_size,
            shared_gate=bool(shared_gate),
        )
        self._layer = Layer(options, placement)
        self.recompute = recompute
        self.gate = MegaGate(hidden_size, num_experts, top_k, dtype=dtype) if is_own_gate else gate
        shapes: list[Any] = self._layer.routed.shapes(LAYOUTS.index(layout))[: len(PARTS)]
        shapes[2:] = shapes[2:] if expert_bias else (None, None)
        for part, shape in zip(_PARAMETERS, shapes + options.shared_shapes(), strict=True):
            self.register_parameter(part, shape and nn.Parameter(torch.empty(shape, dtype=dtype)))
        self.register_load_state_dict_pre_hook(_sharded.select_state)  # type: ignore[no-untyped-call]
        self.reset_parameters()

    @classmethod
    def from_module(
        cls, block: nn.Module, ep_group: AnyGroup = None, *, name: str | None = None
    ) -> MegaMoe:
        """A layer that computes what a transformers MoE block does, with that block's own
        parameters. On several ranks, it has copies of this rank's routed experts instead.

        Raises a ValueError that names the module which it cannot reproduce.
        """
        from megaweave.block import _adopt

        options, parameters, origin = _adopt.identify(block)
        with torch.device("meta"):
            layer = cls(ep_group=ep_group, name=name, **options)
        local = layer.local_experts
        for part, parameter in parameters.items():
            if part in PARTS and layer._layer.placement.size > 1:
                own = parameter.detach()[local.start : local.stop].clone()
                parameter = nn.Parameter(own, parameter.requires_grad)
            setattr(layer, part, parameter)
        layer._origin = origin
        layer._release_block()
        layer.register_state_dict_post_hook(name_state)  # type: ignore[no-untyped-call]
        return layer.train(block.training)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The experts' weights start as those of a torch.nn.Linear, and their biases at zero. One
        seed gives the same experts on any number of ranks."""
        placement = self._layer.placement
        gate_up, down, *biases = (to_local(getattr(self, part), placement) for part in PARTS)
        if gate_up.is_meta:
            return
        for weight in (getattr(self, part) for part in SHARED):
            if weight is not None:
                weight.uniform_(-(weight.shape[1] ** -0.5), weight.shape[1] ** -0.5)
        seed = int(torch.randint(1 << 31, (), device="cpu"))
        for place, expert in enumerate(self.local_experts):
            generator = torch.Generator(gate_up.device).manual_seed(seed + expert)
            for weight, inputs in ((gate_up, self.hidden_size), (down, self.intermediate_size)):
                weight[place].uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        for bias in biases:
            if bias is not None:
                bias.zero_()

    def _fit_gate(self, gate: Any) -> None:
        """The gate's options are compiled into the block's graph."""
        _check_gate(gate)
        options, placement = self._layer.options, self._layer.placement
        if gate._layer.options != options.gate:
            self._layer = Layer(dataclasses.replace(options, gate=gate._layer.options), placement)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "gate":
            self._fit_gate(value)
        elif self._origin is not None and name in self._origin.children:
            raise AttributeError(
                f"{name} belongs to the adopted block, and a MegaMoe would not use it"
            )
        super().__setattr__(name, value)
        if name in _PARAMETERS:
            self._release_block()

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        self._release_block()
        return self

    def _release_block(self) -> None:
        """An adopted block must not keep parameters alive that the layer has replaced."""
        if self._origin is not None and not self._origin.shares_parameters(self):
            self._origin.source = None

    def __getattr__(self, name: str) -> Any:
        origin = self._origin
        if origin is not None and name in origin.children:
            return origin.find(self, name)
        return super().__getattr__(name)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        read_state(self, state, prefix, metadata)
        super()._load_from_state_dict(state, prefix, metadata, *others)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if name == "gate":
            self._fit_gate(module)
        super().add_module(name, module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        label_module(self)

    @property
    def ep_group(self) -> AnyGroup:
        return self._layer.placement.group

    @ep_group.setter
    def ep_group(self, group: AnyGroup) -> None:
        old, new = self._layer.placement, Placement(group)
        if (old.rank, old.size) != (new.rank, new.size):
            raise ValueError(
                f"the layer holds the experts of rank {old.rank} of {old.size}, so it cannot "
                f"become rank {new.rank} of {new.size}"
            )
        self._layer = Layer(self._layer.options, new)
        label_module(self)

    @property
    def local_experts(self) -> range:
        """The routed experts that this rank holds."""
        return self._layer.local_experts

    def forward(
        self,
        x: Tensor,
        image_mask: Tensor | None = None,
        *,
        output_router_logits: bool = False,
        **unused: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns y, in the shape and dtype of x [..., H]. With `output_router_logits`, it returns
        y and the gate's logits [T, E] in float32, through which gradients flow too.

        An adopted layer also takes its block's `unused` arguments, and returns what that did."""
        origin, gate = self._origin, self._modules["gate"]
        for name in unused:
            if origin is None or name not in origin.unused:
                raise TypeError(f"MegaMoe.forward() got an unexpected keyword argument {name!r}")
        if origin is None:
            y, logits, _ = self._run(gate, x, image_mask, False)
            return (y, logits) if output_router_logits else y
        if origin.unused and not self.gate.vision_enabled:
            image_mask = None
        returns_weights = origin.returns_weights and not output_router_logits
        if origin.must_run_block(self):
            y, logits, weights = origin.run_block(self.gate, x, image_mask)
        else:
            # The block's own launch takes no gradient for the weights.
            y, logits, weights = self._run(
                gate, x, image_mask, returns_weights and torch.is_grad_enabled()
            )
        if returns_weights:
            return y, weights.to(x.dtype)
        return (y, logits) if output_router_logits else y

    def _run(self, gate: Any, x: Tensor, image_mask: Tensor | None, apart: bool) -> Tensors:
        """y, the logits and the weights. The gate runs in the launch, unless it must be called."""
        layer = self._layer
        apart = apart or not is_one_launch(gate) or gate._layer.terms != layer.gate_terms
        try:
            parameters = _members(self, _PARAMETERS)
            if layer.placement.size > 1:
                routed = parameters[: len(PARTS)]
                parameters[: len(PARTS)] = averaged(self, layer.placement, routed)
            if apart:
                logits, weights, ids = gate(x) if image_mask is None else gate(x, image_mask)
                operands = (x, *_NO_GATE, *parameters, weights, ids)
            else:
                operands = (*gate._operands(x, image_mask), *parameters)
        except Exception as error:
            layer.refuse_for(error)
            raise
        outputs = _autograd.call(layer, operands, (*layer.flags, int(self.recompute)))
        if apart:
            return outputs[0], logits, weights
        if gate._origin is not None:
            gate._origin.record(outputs[1:])
        return outputs[:3]

    def refuse(self, reason: str) -> None:
        """Stands in for a call that this rank cannot make. The others' calls raise `reason`."""
        self._layer.placement.workspace().refuse(str(reason))

    def extra_repr(self) -> str:
        sizes = ("hidden_size", "intermediate_size", "shared_intermediate_size", "activation")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*sizes, "local_experts"))
