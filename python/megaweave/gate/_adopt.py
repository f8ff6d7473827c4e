"""Establishes what a transformers router computes, for which its attributes are no sure guide.

The router's own forward is run with made-up parameters, and compared with each gate that its
attributes allow. So families need no list, and one that differs is refused.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megaweave._abi import GROUP_SCORES
from megaweave._sources import refusal, without_hooks
from megaweave._workspace import Placement
from megaweave.gate._layer import Layer
from megaweave.gate._options import Options

TENSORS = ("weight", "bias", "e_score_correction_bias")
_TOKENS = 64
# A token whose candidates all but tie may choose otherwise.
_MAX_ODD_TOKENS = 1


def check_tensors(module: nn.Module, known: Mapping[str, object] | tuple[str, ...]) -> None:
    """Refuses a module that holds others than these."""
    held = itertools.chain(module.named_parameters(), module.named_buffers())
    if others := [name for name, _ in held if name not in known]:
        raise refusal(module, f"it has no counterpart to {', '.join(others)}")


def run_with(module: nn.Module, members: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
    """The forward of a training copy of `module` that has these members, without any hook."""
    double = without_hooks(module)
    vars(double).update({"training": True, **members})
    try:
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            return type(module).forward(double, *arguments, **options)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(module, f"it does not run on its input alone ({error})") from error


def tensors_of(router: nn.Module) -> list[Any]:
    """The weight, the bias of the logits and the selection bias."""
    return [getattr(router, name, None) for name in TENSORS]


def _candidates(router: Any) -> Iterator[Options]:
    experts, hidden = router.weight.shape
    top_k = router.top_k
    factors = dict.fromkeys((getattr(router, "routed_scaling_factor", None) or 1.0, 1.0))
    groups = getattr(router, "num_group", None) or getattr(router, "n_group", None) or 1
    top_groups = getattr(router, "topk_group", None) or groups
    groupings = [(1, 1, GROUP_SCORES[0])]
    if top_groups < groups and experts % groups == 0 and top_groups * experts >= top_k * groups:
        groupings = [*((groups, top_groups, score) for score in GROUP_SCORES), *groupings]
    scorings = ("softmax", "sigmoid", "sqrtsoftplus")
    for scoring, factor, normalize, grouping in itertools.product(
        scorings, factors, (True, False), groupings
    ):
        yield Options(hidden, experts, top_k, scoring, factor, False, normalize, *grouping)


def _epsilons(router: nn.Module) -> list[float]:
    own = (value for value in vars(router).values() if type(value) is float and 0 < value < 1e-3)
    return list(dict.fromkeys((1e-20, 0.0, *own)))


class _Probe(NamedTuple):
    situation: str
    x: Tensor
    tensors: dict[str, Tensor | None]
    training: bool = True
    # Scores that saturate tie, and torch.topk may choose any of them.
    has_ties: bool = False


def _agree(options: Options, probe: _Probe, theirs: Any) -> bool:
    """Compares the logits, and the maps from id to weight."""
    layer = Layer(options, Placement(None))
    ours, _ = layer.forward((probe.x, *probe.tensors.values(), None, None), layer.flags, False)
    if not isinstance(theirs, tuple):
        return False
    if [getattr(each, "shape", None) for each in theirs] != [each.shape for each in ours]:
        return False
    if theirs[2].is_floating_point() or not torch.allclose(ours[0], theirs[0].float(), 1e-5, 1e-3):
        return False
    (ids, order), (their_ids, their_order) = ours[2].sort(), theirs[2].sort()
    weights, their_weights = ours[1].gather(1, order), theirs[1].float().gather(1, their_order)
    same_ids = (ids == their_ids).all(dim=1)
    tolerances = (1e-3, 1e-6) if probe.has_ties else (2e-4, 0)
    same_weights = torch.isclose(weights, their_weights, *tolerances).all(dim=1)
    odd = same_ids & ~same_weights if probe.has_ties else ~(same_ids & same_weights)
    return int(odd.sum()) <= _MAX_ODD_TOKENS


def _probes(router: nn.Module) -> Iterator[_Probe]:
    """Usual values, and then those at which routers part that agree on the usual ones."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    weight, logit_bias, bias = tensors_of(router)
    experts, hidden = weight.shape
    sizes = torch.logspace(-0.5, 0.5, _TOKENS, dtype=torch.float32, device="cpu").unsqueeze(1)
    x, weight = draw(_TOKENS, hidden) * sizes, draw(experts, hidden) / hidden**0.5
    logit_bias = None if logit_bias is None else draw(experts)
    bias = None if bias is None else 0.1 * draw(experts).abs()
    tensors = dict(zip(TENSORS, (weight, logit_bias, bias), strict=True))
    yield _Probe("in training", x, tensors)
    yield _Probe("in evaluation", x, tensors, training=False)
    if bias is not None:
        yield _Probe("at a negative selection bias", x, tensors | {TENSORS[2]: bias - 2})
    yield _Probe("for large logits", 10 * x, tensors, has_ties=True)
    if hidden > 1:
        # The last column lowers all of a token's logits alike, down to where an epsilon shows.
        low, lowering = x / sizes, weight.clone()
        low[:, -1], lowering[:, -1] = -24 * sizes[:, 0], 1
        yield _Probe("for very negative logits", low, tensors | {TENSORS[0]: lowering})


def identify(router: nn.Module) -> Options:
    if not isinstance(router, nn.Module):
        raise TypeError(f"the router must be a torch.nn.Module, not {type(router).__name__}")
    check_tensors(router, TENSORS)
    weight, *biases = tensors_of(router)
    if not isinstance(weight, nn.Parameter) or weight.dim() != 2 or not hasattr(router, "top_k"):
        raise refusal(router, "a router has a weight [experts, hidden_size] and a top_k")
    if any(bias is not None and bias.shape != weight.shape[:1] for bias in biases):
        raise refusal(router, "a bias must have one value for each expert")
    if biases[0] is not None and not isinstance(biases[0], nn.Parameter):
        raise refusal(router, "its bias is no parameter")
    candidates = list(_candidates(router))
    for number, probe in enumerate(_probes(router)):
        theirs = run_with(router, {**probe.tensors, "training": probe.training}, probe.x.clone())
        candidates = [options for options in candidates if _agree(options, probe, theirs)]
        if not candidates:
            raise refusal(
                router,
                "no scoring function, normalisation and grouping gives the logits, weights and ids "
                f"that it returns {probe.situation}",
            )
        if number == 0:
            candidates = [
                dataclasses.replace(options, normalize_eps=eps)
                for options in candidates
                for eps in _epsilons(router)
            ]
    return candidates[0]
