"""The nodes. A torch tensor that one is given becomes a weight, and is read where it lies."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaweave import _abi
from megaweave._abi import ElementwiseOp, encode
from megaweave.experts._options import activation_of
from megaweave.gate._options import Options as GateOptions
from megaweave.graph._builder import Value, check_epsilon, check_scale
from megaweave.graph._decoder import DecoderNodes
from megaweave.graph._weights import precision_code
from megaweave.mhc._boundary import Options as MhcOptions
from megaweave.sharding._slice import gathered_of, local_of


class Routing(NamedTuple):
    logits: Value
    weights: Value
    ids: Value


class Adapter(NamedTuple):
    """By it, each expert's weight counts as W + scale * b @ a."""

    a: Tensor
    b: Tensor
    scale: float = 1.0


class MhcState(NamedTuple):
    """What passes from one mHC boundary to the next. The last one lacks some."""

    residual: Value
    pre: Value | None
    post: Value | None
    mix: Value | None


def _activation(kind: str, constants: dict[str, float]) -> Any:
    if unknown := constants.keys() - {"swiglu_limit", "swiglu_alpha", "swiglu_up_limit"}:
        raise TypeError(f"the node has no option {min(unknown)}")
    return activation_of(kind, **{k.removeprefix("swiglu_"): v for k, v in constants.items()})


class Graph(DecoderNodes):
    """Nodes that run as one launch. With an `ep_group`, all its ranks build the same graph.

    Each node's `name` is its stage's or its scope's, and `dtype` is its output's, float32 by
    default. The first mistake raises an error, and the graph cannot be used after that.
    """

    def linear(
        self,
        x: Value,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        transposed: bool = False,
        activation: str | None = None,
        interleaved: bool = False,
        up: Tensor | None = None,
        up_bias: Tensor | None = None,
        scale: float = 1.0,
        row_logits: Value | None = None,
        addend: Value | None = None,
        precision: str | None = None,
        dtype: torch.dtype | None = None,
        name: str | None = None,
        **constants: float,
    ) -> Value:
        """scale * sigmoid(row_logits) * act(x @ weight.T + bias) + addend, rounded once.

        An activation with a gate takes it from the first half of the outputs, from every other one
        if `interleaved`, or from all if `up` is a weight of its own. `constants` are the `swiglu_`
        options of MegaMoeExperts. A weight [E, N, K] makes a grouped product.
        """
        name = self._name(name, "linear")
        if constants and activation is None:
            raise TypeError(f"{min(constants)} is no option of a linear node without an activation")
        spec = _abi.LinearSpec(
            name=encode(name),
            in_=self._number(x),
            weight=self._weight(f"{name}.weight", weight, 2),
            bias=self._weight(f"{name}.bias", bias, 1),
            transposed=transposed,
            activation=activation and ctypes.pointer(_activation(activation, constants)),
            interleaved=interleaved,
            up_weight=self._weight(f"{name}.up", up, 2),
            up_bias=self._weight(f"{name}.up_bias", up_bias, 1),
            scale=check_scale(scale),
            row_logits=self._number(row_logits),
            addend=self._number(addend),
            precision=precision_code(precision, weight, up),
            sliced_columns=gathered_of(weight),
        )
        if spec.sliced_columns:
            y = self._value(self._call("linear", spec))
            return y if dtype is None else self.copy(y, dtype=dtype, name=f"{name}.copy")
        halves = 2 if up is None and activation not in (None, "relu2") else 1
        spec.out = self._output(
            name, x, local_of(weight).shape[-1 if transposed else -2] // halves, dtype
        )
        return self._value(self._call("linear", spec))

    def linear_gradient(
        self,
        x: Value,
        dy: Value,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        accumulate: bool = False,
        name: str | None = None,
    ) -> None:
        """Writes a linear node's gradients into the tensors `weight` and `bias`, or adds them."""
        name = self._name(name, "linear gradient")
        use = {"is_gradient": True, "accumulate": accumulate}
        spec = _abi.LinearGradientSpec(
            name=encode(name),
            in_=self._number(x),
            dy=self._number(dy),
            weight=self._weight(f"{name}/weight", weight, 2, **use),
            bias=self._weight(f"{name}/bias", bias, 1, **use),
        )
        self._call("linear_gradient", spec)

    def norm(
        self,
        x: Value,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        eps: float = 1e-6,
        centred: bool = False,
        dtype: torch.dtype | None = None,
        name: str | None = None,
    ) -> Value:
        """RMSNorm, or LayerNorm if `centred`."""
        name = self._name(name, "norm")
        spec = _abi.NormSpec(
            name=encode(name),
            in_=self._number(x),
            weight=self._weight(f"{name}.weight", weight, 1),
            bias=self._weight(f"{name}.bias", bias, 1),
            out=self._output(name, x, x.columns, dtype),
            epsilon=check_epsilon(eps),
            centred=centred,
        )
        return self._value(self._call("norm", spec))

    def _elementwise(
        self,
        op: ElementwiseOp,
        a: Value,
        b: Value | None,
        dtype: torch.dtype | None,
        name: str | None,
        **fields: Any,
    ) -> Value:
        name = self._name(name, op.name.lower())
        spec = _abi.ElementwiseSpec(
            name=encode(name), op=op, a=self._number(a), b=self._number(b), **fields
        )
        spec.out = self._output(name, a, a.columns, dtype)
        return self._value(self._call("elementwise", spec))

    def copy(self, x: Value, *, dtype: torch.dtype | None = None, name: str | None = None) -> Value:
        return self._elementwise(ElementwiseOp.COPY, x, None, dtype, name)

    def add(
        self, a: Value, b: Value, *, dtype: torch.dtype | None = None, name: str | None = None
    ) -> Value:
        return self._elementwise(ElementwiseOp.ADD, a, b, dtype, name)

    def multiply(
        self, a: Value, b: Value, *, dtype: torch.dtype | None = None, name: str | None = None
    ) -> Value:
        return self._elementwise(ElementwiseOp.MULTIPLY, a, b, dtype, name)

    def activate(
        self,
        gate: Value,
        up: Value,
        activation: str,
        *,
        name: str | None = None,
        **constants: float,
    ) -> Value:
        """One of MegaMoeExperts' activations with a gate."""
        kind = _activation(activation, constants)
        return self._elementwise(ElementwiseOp.ACTIVATE, gate, up, None, name, activation=kind)

    def all_reduce(self, x: Value, *, name: str | None = None) -> Value:
        """The sum of all ranks' x, which have the same shape, with the same bits on each."""
        name = self._name(name, "all_reduce")
        gathered = self._call("put", encode(f"{name}/put"), self._number(x))
        return self._value(self._call("reduce", encode(name), gathered, 0))

    def router(
        self,
        x: Value,
        weight: Tensor,
        top_k: int,
        *,
        logit_bias: Tensor | None = None,
        bias: Tensor | None = None,
        bias_vl: Tensor | None = None,
        image_mask: Value | None = None,
        logit_addend: Value | None = None,
        scoring_func: str = "sqrtsoftplus",
        routed_scaling_factor: float = 1.0,
        normalize: bool | None = None,
        normalize_eps: float = 1e-20,
        num_groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        name: str | None = None,
    ) -> Routing:
        """What MegaGate computes, with its options."""
        name = self._name(name, "router")
        spec = _abi.RouterSpec(
            name=encode(name),
            x=self._number(x),
            weight=self._weight(f"{name}/weight", weight, 2),
            logit_bias=self._weight(f"{name}/logit_bias", logit_bias, 1),
            bias=self._weight(f"{name}/bias", bias, 1),
            bias_vl=self._weight(f"{name}/bias_vl", bias_vl, 1),
            image_mask=self._number(image_mask),
            logit_addend=self._number(logit_addend),
        )
        options = GateOptions(
            weight.shape[-1],
            weight.shape[-2],
            top_k,
            scoring_func,
            routed_scaling_factor,
            image_mask is not None,
            top_k > 1 if normalize is None else normalize,
            num_groups,
            num_groups if top_groups is None else top_groups,
            group_score,
            normalize_eps=normalize_eps,
        )
        spec.options = ctypes.pointer(options.to_struct())
        made = self._call("router", spec, result=_abi.RouterOutputs)
        return Routing(*map(self._value, (made.logits, made.weights, made.ids)))

    def experts(
        self,
        x: Value,
        ids: Value,
        weights: Value,
        gate_up: Tensor,
        down: Tensor,
        *,
        up: Tensor | None = None,
        gate_up_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        adapters: Sequence[Adapter | None] = (None, None),
        activation: str = "swiglu",
        interleaved: bool = False,
        addend: Value | None = None,
        precision: str | None = None,
        dtype: torch.dtype | None = None,
        name: str | None = None,
        **constants: float,
    ) -> Value:
        """What MegaMoeExperts computes in layout "out_in", plus a float32 `addend`.

        On several ranks, each weight is an ExpertShard, or has all experts, of which a rank reads
        its own. With `up`, `gate_up` has the gate's outputs alone. `adapters` are those of gate and
        up together, and of down.
        """
        name = self._name(name, "experts")
        how = {"is_sharded": not gathered_of(down)}
        matrices = {"gate_up": gate_up, "down": down, "up": up}
        vectors = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "up_bias": up_bias}
        spec = _abi.ExpertsSpec(
            name=encode(name),
            x=self._number(x),
            ids=self._number(ids),
            weights=self._number(weights),
            **{
                key: self._weight(f"{name}/{key}", tensor, 1 + (key in matrices), **how)
                for key, tensor in (matrices | vectors).items()
            },
            activation=_activation(activation, constants),
            interleaved=interleaved,
            addend=self._number(addend),
            out=self._output(f"{name}/y", x, x.columns, dtype),
            precision=precision_code(precision, gate_up, down, up),
            sliced=bool(gathered_of(down)),
        )
        for index, (key, adapter) in enumerate(zip(("gate_up", "down"), adapters, strict=True)):
            if adapter is not None:
                a = self._weight(f"{name}/{key}_a", adapter.a, 2, **how)
                b = self._weight(f"{name}/{key}_b", adapter.b, 2, **how)
                spec.adapters[index] = a, b, check_scale(adapter.scale)
        return self._value(self._call("experts", spec))

    def mhc(
        self,
        block_output: Value,
        state: MhcState | None,
        phi: Tensor | None = None,
        alpha: Tensor | None = None,
        bias: Tensor | None = None,
        norm_weight: Tensor | None = None,
        *,
        streams: int = 4,
        sinkhorn_rounds: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        shifted: bool = True,
        last: bool = False,
        name: str | None = None,
    ) -> tuple[MhcState, Value]:
        """What MegaMhc computes, or MegaMhcHead if `last`: the new state, and the next block's
        input. The first boundary has no `state`. A token's streams are one row."""
        name = self._name(name, "mhc")
        spec = _abi.MhcSpec(
            name=encode(name),
            block_output=self._number(block_output),
            state=tuple(map(self._number, state or ())),
            phi=self._weight(f"{name}/phi", phi, 2),
            alpha=self._weight(f"{name}/alpha", alpha, 1),
            bias=self._weight(f"{name}/bias", bias, 1),
            norm_weight=self._weight(f"{name}/norm_weight", norm_weight, 1),
        )
        sizes = block_output.columns, streams, sinkhorn_rounds
        spec.options = ctypes.pointer(MhcOptions(*sizes, eps, norm_eps, shifted, last).to_struct())
        made = self._call("mhc", spec, result=_abi.MhcNodeOutputs)
        mixes = (made.state.pre, made.state.post, made.state.mix)
        residual = self._value(made.state.residual)
        new = MhcState(residual, *(self._value(each) if each else None for each in mixes))
        return new, self._value(made.block_input)
