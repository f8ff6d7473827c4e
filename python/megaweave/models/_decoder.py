"""The parts of a transformers language model as nodes, which are named as its modules are."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megaweave.graph import Adapter, Graph, Program, Value
from megaweave.models._adapters import (
    TransposedCopies,
    active,
    adapted_parameters,
    base_of,
    is_wrapper,
)
from megaweave.packed._tensor import wrap
from megaweave.sharding._slice import RowSlice, local_of
from megaweave.sharding._tensor import ExpertShard

# One of transformers' modules. Those of different families share attributes, but no base class.
Module = Any

_MATRICES = ("gate_up_proj", "down_proj")
_ACTIVATIONS = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "GELUActivation": "geglu_erf",
}


def _activation(module: Module) -> str:
    name = type(module.act_fn).__name__
    if name not in _ACTIVATIONS:
        raise ValueError(f"no node has the activation {name}")
    return _ACTIVATIONS[name]


def _transposed(weight: Tensor) -> Tensor:
    if isinstance(weight, RowSlice):
        return RowSlice(weight, weight._local.mT, weight._runs, weight._gathered)
    return weight.mT


def _gate_and_up(gate_up: Tensor) -> list[Tensor]:
    """The two that a packed tensor joins, or else nothing."""
    local = gate_up._local if isinstance(gate_up, ExpertShard) else gate_up
    pieces = getattr(local, "_pieces", ())
    parts: list[Tensor] = [wrap([each]) for each in pieces] if len(pieces) == 2 else []
    return [*map(gate_up.with_local, parts)] if isinstance(gate_up, ExpertShard) else parts


class Decoder(Graph):
    """From token ids to the logits of the `kept` rows. `x` is the residual stream so far."""

    def __init__(self, model: Module, ep_group: Any, precision: str | None) -> None:
        super().__init__(model.config.model_type, ep_group)
        self.model, self.config, self.precision = model, model.config, precision
        self.paths = {module: path for path, module in model.named_modules()}
        # All whose parameters the graph reads.
        self.used: set[Module] = set()
        self.copies = TransposedCopies()
        self.ids = self.input("ids", 1, dtype=torch.int64)
        self.positions = self.input("positions", 1, dtype=torch.int64, like=self.ids)
        self.slots = self.input("slots", 3, dtype=torch.int64, like=self.ids)
        self.kept = self.input("kept", 1, dtype=torch.int64)

    def use(self, module: Module, parameters: Sequence[str] = ()) -> None:
        if others := adapted_parameters(module) - {*parameters}:
            raise ValueError(f"its {self.paths[module]}.{min(others)} has an adapter")
        self.used.update(module.modules() if is_wrapper(module) else [module])

    def name(self, module: Module, *parameters: str) -> str:
        """`parameters` are those whose adapters the caller follows."""
        self.use(module, parameters)
        return str(self.paths[module].removeprefix("".join(f"{each}." for each in self._scopes)))

    def layers(self, embedding_scale: float = 1.0) -> Iterator[Module]:
        """Embeds the tokens, and then gives each layer inside its scope."""
        table, rotary = self.model.model.embed_tokens, self.model.model.rotary_emb
        if table.max_norm is not None:
            raise ValueError("its embedding has a max_norm")
        if rotary.rope_type not in ("default", "linear", "yarn", "llama3"):
            raise ValueError(f"its {rotary.rope_type} RoPE changes with the length")
        self.x = self.embedding(
            self.ids, table.weight, scale=embedding_scale, name=self.name(table)
        )
        self.turns = self.angles(
            self.positions, rotary.inv_freq, scale=rotary.attention_scaling, name=self.name(rotary)
        )
        layers = self.model.model.layers
        if not 0 < len(layers) == self.config.num_hidden_layers:
            raise ValueError("it has not as many layers as its configuration says")
        for index, layer in enumerate(layers):
            if layer.self_attn.layer_idx != index or not layer.self_attn.is_causal:
                raise ValueError(f"its layer {index} has another's cache, or is not causal")
            self.is_last = index == len(layers) - 1
            with self.scope(self.name(layer)):
                yield layer

    def _low_rank(self, x: Value, module: Module, addend: Value | None, **options: Any) -> Any:
        """`addend` plus the adapters' share of the module's output."""
        name, scale = self.name(module, "weight"), options.pop("scale", 1.0)
        for index, (a, b, own_scale, _) in enumerate(active(module)):
            low = self.linear(x, a.weight, a.bias, name=f"{name}.lora_A.{index}")
            terms = {"scale": scale * own_scale, "addend": addend, **options}
            copy = self.copies.add(b.weight, weight := base_of(module).weight)
            bias = b.bias
            if isinstance(weight, RowSlice):
                copy = RowSlice(b.weight, copy, weight._runs, weight._gathered)
                bias = bias if bias is None else bias[weight._runs[0].start : weight._runs[0].stop]
            addend = self.linear(low, copy, bias, name=f"{name}.lora_B.{index}", **terms)
        return addend

    def dense(self, x: Value, linear: Module, **options: Any) -> Value:
        base, dtype = base_of(linear), options.pop("dtype", None)
        is_adapted, name = bool(active(linear)), self.name(linear, "weight")
        how: dict[str, Any] = {"precision": self.precision, "dtype": None if is_adapted else dtype}
        y = self.linear(x, base.weight, base.bias, name=name, **how, **options)
        options.pop("addend", None)
        return self._low_rank(x, linear, y, dtype=dtype, **options) if is_adapted else y

    def rms(self, x: Value, norm: Module) -> Value:
        return self.norm(x, norm.weight, eps=norm.variance_epsilon, name=self.name(norm))

    def rotate(self, x: Value, size: int, norm: Module, name: str, **options: Any) -> Value:
        if norm is not None:
            self.use(norm)
            options |= {"norm_weight": norm.weight, "eps": norm.variance_epsilon}
        return self.rope(x, self.turns, size, name=f"self_attn.{name}", **options)

    def project(self, layer: Module) -> list[Value]:
        h, module = self.rms(self.x, layer.input_layernorm), layer.self_attn
        return [self.dense(h, each) for each in (module.q_proj, module.k_proj, module.v_proj)]

    def heads(self) -> tuple[int, int]:
        """How many this rank has of the queries and of the keys."""
        return self.config.num_attention_heads, self.config.num_key_value_heads

    def own_heads(self, q: Value, k: Value) -> tuple[Value, Value]:
        return q, k

    def all_heads(self, own: Value) -> Value:
        return own

    def attend(
        self, module: Module, q: Value, k: Value, v: Value | None, scale: float = 1, **options: Any
    ) -> None:
        """Adds `scale` times the result to the stream. Only the kept rows leave the last layer."""
        options.setdefault("key_heads", self.heads()[1])
        options |= {"heads": self.heads()[0], "scale": module.scaling, "name": self.name(module)}
        result = self.attention(q, k, v, self.slots, **options)
        if self.is_last:
            result = self.embedding(self.kept, result, name="kept results")
            self.x = self.embedding(self.kept, self.x, name="kept rows")
        self.x = self.dense(self.all_heads(result), module.o_proj, scale=scale, addend=self.x)

    def self_attention(self, layer: Module, has_norms: bool = False, **options: Any) -> None:
        module = layer.self_attn
        q, k, v = self.project(layer)
        q = self.rotate(q, module.head_dim, module.q_norm if has_norms else None, "queries")
        k = self.rotate(k, module.head_dim, module.k_norm if has_norms else None, "keys")
        self.attend(module, q, k, v, **options)

    def feed_forward(self, h: Value, mlp: Module, row_logits: Value | None = None) -> None:
        if is_wrapper(mlp.gate_proj) or is_wrapper(mlp.up_proj):
            gate, up = self.dense(h, mlp.gate_proj), self.dense(h, mlp.up_proj)
            inner = self.activate(gate, up, _activation(mlp), name=self.name(mlp))
        else:
            self.use(mlp.up_proj)
            ups = {"up": mlp.up_proj.weight, "up_bias": mlp.up_proj.bias}
            inner = self.dense(h, mlp.gate_proj, activation=_activation(mlp), **ups)
        self.x = self.dense(inner, mlp.down_proj, row_logits=row_logits, addend=self.x)

    def _adapter(self, experts: Module, parameter: str) -> Adapter | None:
        found, weight = active(experts, parameter), getattr(base_of(experts), parameter)
        if len(found) > 1:
            raise ValueError("its experts have several active adapters")
        return found[0].by_expert(lambda b: self.copies.add(b, weight)) if found else None

    def routed(
        self, h: Value, router: Module, experts: Module, routing: dict[str, Any], **options: Any
    ) -> None:
        routing |= {"logit_addend": self._low_rank(h, router, None)}
        routing |= {"name": self.name(router, "weight")}
        _, weights, ids = self.router(h, base_of(router).weight, base_of(router).top_k, **routing)
        options["name"] = self.name(experts, *_MATRICES)
        options["adapters"] = [self._adapter(experts, each) for each in _MATRICES]
        experts = base_of(experts)
        gate_up, down = local_of(experts.gate_up_proj), experts.down_proj
        if experts.is_transposed:
            gate_up, down = gate_up.mT, _transposed(down)
        options["interleaved"] = not experts.is_concatenated
        if "activation" not in options:
            options["activation"] = _activation(experts)
        if experts.has_bias:
            options |= {"gate_up_bias": experts.gate_up_proj_bias}
            options |= {"down_bias": experts.down_proj_bias}
        if halves := _gate_and_up(gate_up):
            gate_up, options["up"] = halves
            if experts.has_bias and experts.is_concatenated:
                raise ValueError(f"its {self.paths[experts]} has one bias for two weights")
        options |= {"addend": self.x, "precision": self.precision}
        self.x = self.experts(h, ids, weights, gate_up, down, **options)

    def finish(self, logit_scale: float = 1.0) -> Program:
        h = self.rms(self.x, self.model.model.norm)
        logits = self.dense(h, self.model.lm_head, scale=logit_scale, dtype=self.model.dtype)
        for module, path in self.paths.items():
            if module not in self.used and next(module.parameters(recurse=False), None) is not None:
                raise ValueError(f"its {path} has no node")
        return self.compile(logits)
