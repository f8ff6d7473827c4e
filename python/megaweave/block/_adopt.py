"""Takes a transformers MoE block apart. As for a router, its own code is run on made-up values to
see that it does what a MegaMoe will do."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from megaweave._sources import Source, check_plain, refusal, without_hooks
from megaweave.block._layer import SHARED
from megaweave.block._origin import Origin
from megaweave.experts._operands import PARTS
from megaweave.gate import MegaGate
from megaweave.gate._adopt import check_tensors, run_with
from megaweave.hf import _activation, _families, _hook, _placement

_ROUTERS = ("gate", "router")
_SHARED_EXPERTS = ("shared_experts", "shared_expert")
_SHARED_GATE = "shared_expert_gate"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def _find(block: nn.Module, names: tuple[str, ...]) -> tuple[str, Any]:
    """The first child of these names, or None."""
    found = ((name, block._modules.get(name)) for name in names)
    return next((pair for pair in found if pair[1] is not None), (names[0], None))


def _draw(seed: int, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _same(actual: object, expected: Tensor) -> bool:
    return (
        isinstance(actual, Tensor)
        and actual.numel() == expected.numel()
        and torch.allclose(actual.float().reshape(expected.shape), expected, 1e-5, 1e-6)
    )


def _routed(experts: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if experts.has_post_expert_norm:
        raise refusal(experts, "a norm follows each expert")
    _families.check_parameters(experts)
    names = _families.parameter_names(experts)
    check_tensors(experts, names)
    count, hidden, inner = _hook.sizes(experts)
    options = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_experts": count,
        "layout": "in_out" if experts.is_transposed else "out_in",
        "interleaved": experts.has_gate and not experts.is_concatenated,
        **_activation.identify(without_hooks(experts), inner)._asdict(),
    }
    return options, {part: getattr(experts, name) for part, name in zip(PARTS, names, strict=False)}


def _weight_of(owner: nn.Module, name: str) -> Tensor:
    linear = getattr(owner, name, None)
    if type(linear) is not nn.Linear or linear.bias is not None:
        raise refusal(owner, f"its {name} must be a plain torch.nn.Linear without a bias")
    return linear.weight


def _shared(mlp: nn.Module, experts: Any, form: _activation.Activation) -> dict[str, Any]:
    names = _PROJECTIONS if experts.has_gate else _PROJECTIONS[1:]
    weights = {f"shared_{name}": _weight_of(mlp, name) for name in names}
    check_tensors(mlp, tuple(f"{name}.weight" for name in names))
    gate, up = _activation.grid(32)
    stand_ins = (lambda _: gate.clone(), lambda _: up.clone(), lambda inner: inner)
    actual = run_with(mlp, dict(zip(_PROJECTIONS, stand_ins, strict=True)), up.clone())
    if not _activation.matches(form, actual, gate, up):
        raise refusal(mlp, f"its activation is not that of the routed experts, {form.activation}")
    return weights


def _check_sum(
    block: nn.Module, gate: MegaGate, router: str, shared: str | None
) -> tuple[tuple[str, ...], bool]:
    """Each child stands in as a function that shows what it was given. Returns the block's unused
    arguments, and whether it returns the routing weights too."""
    x = _draw(0, 3, gate.hidden_size)
    ids = torch.arange(3 * gate.top_k, device="cpu").view(3, -1) % gate.num_experts

    def route(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first = tokens.reshape(x.shape)[:, :1]
        return first.repeat(1, gate.num_experts), first + _draw(1, 3, gate.top_k), ids.clone()

    def mix(tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return tokens.reshape(x.shape).sin() * (weights * (chosen + 1)).mean(1, keepdim=True)

    stand_ins: dict[str, Any] = {router: route, "experts": mix}
    expected = mix(x, ids, route(x)[1])
    if shared:
        stand_ins[shared] = torch.cos
        scale: Any = 1
        if block._modules.get(_SHARED_GATE) is not None:
            stand_ins[_SHARED_GATE] = lambda tokens: tokens[..., :1] + 1
            scale = (x[:, :1] + 1).sigmoid()
        expected += scale * x.cos()
    arguments = list(inspect.signature(block.forward).parameters.values())[1:]
    unused = tuple(each.name for each in arguments if each.default is None)
    for training, given in ((True, {}), (False, dict.fromkeys(unused, object()))):
        members = stand_ins | {"training": training}
        actual = run_with(block, members, x.clone().unsqueeze(0), **given)
        y, *others = actual if isinstance(actual, tuple) else (actual,)
        if not _same(y, expected):
            raise refusal(
                block,
                f"in {'training' if training else 'evaluation'}, its output is not the sum of its "
                "routed and its shared experts'",
            )
        if isinstance(actual, tuple) and not (len(others) == 1 and _same(others[0], route(x)[1])):
            raise refusal(block, "it returns more than its output and the routing weights")
    return unused, bool(others)


def identify(block: nn.Module) -> tuple[dict[str, Any], dict[str, Any], Origin]:
    """MegaMoe's options, its parameters by name, and how it stands in."""
    if not isinstance(block, nn.Module):
        raise TypeError(f"the block must be a torch.nn.Module, not {type(block).__name__}")
    router_name, router = _find(block, _ROUTERS)
    shared_name, mlp = _find(block, _SHARED_EXPERTS)
    experts: Any = block._modules.get("experts")
    if router is None or not _families.uses_interface(experts):
        raise refusal(
            block, "a block has a gate or a router, and experts of transformers' interface"
        )
    gate = MegaGate.from_module(router)
    if experts._is_expert_parallel or _placement.placement_of(experts):
        raise refusal(experts, "it is sharded already; pass the whole block and an ep_group")
    check_plain(block)
    options, parameters = _routed(experts)
    options.update(gate=gate, top_k=gate.top_k)
    children = [router_name, "experts"]
    if mlp is not None:
        form = _activation.Activation(*(options[name] for name in _activation.Activation._fields))
        parameters.update(_shared(mlp, experts, form))
        options["shared_intermediate_size"] = len(parameters[SHARED[1]])
        children += (shared_name, _SHARED_GATE)
        if block._modules.get(_SHARED_GATE) is not None:
            parameters[SHARED[3]] = _weight_of(block, _SHARED_GATE)
            options["shared_gate"] = True
    check_tensors(block, tuple(k for k in block.state_dict() if k.split(".")[0] in children))
    calls = _check_sum(block, gate, router_name, None if mlp is None else shared_name)
    paths = dict(
        zip(PARTS, (f"experts.{n}" for n in _families.parameter_names(experts)), strict=False)
    )
    paths.update(
        zip(SHARED, (f"{shared_name}.{name}.weight" for name in _PROJECTIONS), strict=False)
    )
    paths[SHARED[3]] = f"{_SHARED_GATE}.weight"
    names = {"gate": router_name} | {part: paths[part] for part in parameters}
    return options, parameters, Origin(names, *calls, Source(block, skip=(router_name,)))
