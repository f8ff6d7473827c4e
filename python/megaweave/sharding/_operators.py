"""What PyTorch's operators do with a shard. One that has no rule here is refused.

A plain tensor beside a shard is taken to be whole, and the same on all ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from megaweave.sharding._share import Share
from megaweave.sharding._tensor import REMEDY, ExpertShard, own_part

aten = torch.ops.aten
Arguments = dict[str, Any]
Rule = Callable[[Any, Arguments, Share], Any]

_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _refuse(func: Any, share: Share, reason: str = "") -> NoReturn:
    # Python's operators swallow a TypeError, and `==` would then compare identities.
    raise NotImplementedError(
        f"{func.overloadpacket}{reason} is not defined for a Megaweave shard, which holds only "
        f"{share}. {REMEDY}"
    )


def _call(func: Any, arguments: Arguments) -> Any:
    return func(**arguments)


def _wrap(result: Any, share: Share) -> Any:
    return tree_map_only(Tensor, lambda local: ExpertShard(local, share), result)


def _written(func: Any, arguments: Arguments) -> Iterator[Tensor]:
    for each in func._schema.arguments:
        if each.alias_info and each.alias_info.is_write:
            yield from (t for t in tree_leaves(arguments.get(each.name)) if t is not None)


def _finish(func: Any, arguments: Arguments, result: Any, share: Share) -> Any:
    """An operator that writes returns what it wrote to."""
    written = list(_written(func, arguments))
    for tensor in written:
        if isinstance(tensor, ExpertShard) and not tensor._local.is_inference():
            # A launch saves the local tensor for its backward pass.
            torch.autograd.graph.increment_version(tensor._local)
    if not written:
        return _wrap(result, share)
    return result if result is None else written[0] if len(written) == 1 else tuple(written)


def _localise(func: Any, tensors: Any, share: Share) -> Any:
    """This rank's part of tensors that broadcast against each other."""
    leaves = [each for each in tree_leaves(tensors) if isinstance(each, Tensor)]
    axes = max(each.dim() for each in leaves)
    if any(isinstance(each, ExpertShard) and each.dim() < axes for each in leaves):
        _refuse(func, share, " that puts an axis before the experts'")
    # Merging an adapter adds in place, outside torch.no_grad.
    learns = torch.is_grad_enabled() and not func._schema.is_mutable

    def part(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ExpertShard):
            if tensor.dim() < axes or len(tensor) == 1:
                return tensor
            if learns and tensor.requires_grad:
                _refuse(func, share, " with a whole tensor that learns")
        return own_part(tensor, share, f"an operand of {func.overloadpacket}")

    return tree_map_only(Tensor, part, tensors)


@_rule("""
    _to_copy alias baddbmm bmm clone copy_ empty_like fill fill_ full_like masked_fill masked_fill_
    ones_like zero zero_ zeros_like
""")
def _expertwise(func: Any, arguments: Arguments, share: Share) -> Any:
    # An optimizer's count of steps is a scalar, which is the same on all ranks.
    targets = {isinstance(each, ExpertShard) for each in _written(func, arguments) if each.dim()}
    if targets == {True, False}:
        _refuse(func, share, " that also writes to a plain tensor")
    if targets == {False}:
        purpose = f"{func.overloadpacket} from a shard into a whole tensor"
        wholes = tree_map_only(ExpertShard, lambda t: t._share.gather(t._local, purpose), arguments)
        return _call(func, wholes)
    return _finish(func, arguments, _call(func, _localise(func, arguments, share)), share)


@_rule("detach")
def _detach(func: Any, arguments: Arguments, share: Share) -> Any:
    return ExpertShard(arguments["self"]._local, share)


@_rule("_has_compatible_shallow_copy_type")
def _is_compatible(func: Any, arguments: Arguments, share: Share) -> bool:
    """Whether one tensor may become the other's `data`."""
    return all(isinstance(each, ExpertShard) for each in arguments.values())


@_rule("is_pinned")
def _ask_local(func: Any, arguments: Arguments, share: Share) -> Any:
    return _call(func, {**arguments, "self": arguments["self"]._local})


@_rule("new_empty new_empty_strided new_full new_ones new_zeros")
def _new(func: Any, arguments: Arguments, share: Share) -> Any:
    source, size = arguments["self"], list(arguments["size"])
    if len(size) != source.dim() or size[0] != share.num_experts:
        return _ask_local(func, arguments, share)
    size[0] = len(share.experts)
    return _wrap(_ask_local(func, {**arguments, "size": size}, share), share)


@_rule("_unsafe_view expand view")
def _reshape(func: Any, arguments: Arguments, share: Share) -> Any:
    source = arguments["self"]
    if "size" not in arguments:
        return _wrap(_ask_local(func, arguments, share), share)
    whole = torch.empty_strided(source.shape, source.stride(), device="meta")
    size = _call(func, {**arguments, "self": whole}).shape
    adds_axes = func.overloadpacket is aten.expand and len(size) > source.dim()
    if size[:1] != source.shape[:1] or adds_axes:
        _refuse(func, share, " across the experts")
    return _wrap(func(source._local, (len(share.experts), *size[1:])), share)


@_rule("permute")
def _permute(func: Any, arguments: Arguments, share: Share) -> Any:
    if arguments["dims"][0] % arguments["self"].dim():
        _refuse(func, share, " of the experts' axis")
    return _wrap(_ask_local(func, arguments, share), share)


@_rule("cat select slice split split_with_sizes squeeze stack transpose unbind unsqueeze")
def _along_another_axis(func: Any, arguments: Arguments, share: Share) -> Any:
    name = func.overloadpacket.__name__
    key = "self" if "self" in arguments else "tensors"
    axes = tree_leaves(arguments[key])[0].dim() + (name in ("stack", "unsqueeze"))
    given = tree_leaves([value for each, value in arguments.items() if each.startswith("dim")])
    if not all(axis % axes for axis in given or [0]):
        start, end = arguments.get("start"), arguments.get("end")
        everything = range(share.num_experts)
        if name != "slice" or everything[start : end : arguments.get("step")] != everything:
            _refuse(func, share, " along the experts' axis")
        return _wrap(aten.alias(arguments["self"]._local), share)
    parts = tree_map_only(Tensor, lambda each: own_part(each, share, "an operand"), arguments[key])
    return _wrap(_call(func, {**arguments, key: parts}), share)


@_rule("normal_ uniform_")
def _draw(func: Any, arguments: Arguments, share: Share) -> Any:
    """Each expert has a generator of its own. So one seed gives the same experts on any number of
    ranks, and the ranks' generators stay in step."""
    local = arguments["self"]._local
    if not local.is_meta:
        source = arguments.get("generator")
        device = "cpu" if source is None else source.device
        seed = int(torch.randint(1 << 31, (), generator=source, device=device))
        for values, expert in zip(local, share.experts, strict=True):
            generator = torch.Generator(local.device).manual_seed(seed + expert)
            _call(func, {**arguments, "self": values, "generator": generator})
    return _finish(func, arguments, local, share)


@_rule("all amax amin any linalg_vector_norm max mean min sum")
def _reduce(func: Any, arguments: Arguments, share: Share) -> Any:
    """Reduces within each expert, and then over them all, so the ranks' number changes no bit."""
    name, source = func.overloadpacket.__name__, arguments["self"]
    known = {"self"} if name in ("max", "min") else {"self", "dim", "keepdim", "ord", "dtype"}
    if not arguments.keys() <= known:
        _refuse(func, share, " in this form")
    given = [axis for axis in tree_leaves(arguments.get("dim")) if axis is not None]
    axes = {axis % source.dim() for axis in given} or set(range(source.dim()))
    if 0 not in axes:
        return _wrap(_ask_local(func, arguments, share), share)

    reduce = getattr(aten, {"max": "amax", "min": "amin"}.get(name, name))
    options = {key: arguments[key] for key in ("ord", "dtype") if key in arguments}
    dtype = options.get("dtype") or source.dtype
    is_rounded = name in ("linalg_vector_norm", "mean", "sum") and dtype.is_floating_point
    if is_rounded:
        options["dtype"] = torch.promote_types(dtype, torch.float32)
    partial = source._local
    if len(axes) > 1:
        partial = reduce(partial, dim=sorted(axes - {0}), keepdim=True, **options)
        if options.get("ord") == 0:
            options["ord"] = 1
    whole = share.gather(partial, f"a {name} over the experts")
    result = reduce(whole, dim=sorted(axes), keepdim=arguments.get("keepdim", False), **options)
    return result.to(dtype) if is_rounded else result


@_rule("allclose equal")
def _compare(func: Any, arguments: Arguments, share: Share) -> bool:
    if func is aten.equal.default and arguments["self"].shape != arguments["other"].shape:
        return False
    own = torch.tensor(_call(func, _localise(func, arguments, share)), device="cpu")
    return bool(share.all_gather(own, "a comparison").all())


def _rows(arguments: Arguments) -> Iterator[Arguments]:
    """An operator on lists of tensors works on their first entries, their second, and so on."""
    lists = {key: value for key, value in arguments.items() if isinstance(value, list) and value}
    for entries in zip(*lists.values(), strict=True):
        yield {**arguments, **{key: [entry] for key, entry in zip(lists, entries, strict=True)}}


@_rule("_fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_")
def _on_lists(func: Any, arguments: Arguments, _: Share) -> Any:
    results: list[Tensor] = []
    for index, row in enumerate(_rows(arguments)):
        if isinstance(row.get("scalars"), Tensor):
            row["scalars"] = row["scalars"][index : index + 1]
        share = _share_of(row)
        result = _call(func, row) if share is None else _expertwise(func, row, share)
        results += result or ()
    return results if func._schema.returns else None


@_rule("_foreach_norm")
def _norms(func: Any, arguments: Arguments, _: Share) -> list[Tensor]:
    order, dtype = arguments.get("ord", 2), arguments.get("dtype")
    return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in arguments["self"]]


@_rule("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(func: Any, arguments: Arguments, share: Share) -> None:
    """If any rank's experts have overflowed, all ranks must skip the step."""
    gradients = tree_map_only(ExpertShard, lambda shard: shard._local, arguments["self"])
    _call(func, {**arguments, "self": gradients})
    found = arguments["found_inf"]
    shares = (each._share for each in arguments["self"] if isinstance(each, ExpertShard))
    for each in dict.fromkeys(shares):
        found.copy_(each.all_gather(found, "GradScaler's check for overflow").amax(0))


def _share_of(arguments: Arguments) -> Share | None:
    shares = [each._share for each in tree_leaves(arguments) if isinstance(each, ExpertShard)]
    return shares[0] if shares else None


def _is_pointwise(name: str) -> bool:
    """Not all overloads of an operator, nor all in-place forms, carry the tag."""
    packet = getattr(aten, name.removesuffix("_"), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in each.tags for each in overloads) and not any(
        torch.Tag.nondeterministic_seeded in each.tags for each in overloads
    )


def _find_rule(func: Any) -> Rule | None:
    name = func.overloadpacket.__name__
    if func.namespace != "aten":
        return None
    if name not in _RULES:
        single = name.removeprefix("_foreach_")
        if single in ("max", "min") or not (
            _RULES.get(single) is _expertwise or _is_pointwise(single)
        ):
            return None
        _RULES[name] = _expertwise if single == name else _on_lists
    return _RULES[name]


def _dispatch(func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
    # In inference mode, an operator that is made of others arrives whole.
    if func.overloadpacket.__name__ not in _RULES:
        result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
    names = (each.name for each in func._schema.arguments)
    arguments = {**dict(zip(names, args, strict=False)), **kwargs}
    share = _share_of(arguments)
    assert share is not None
    rule = _find_rule(func)
    if rule is None:
        _refuse(func, share)
    return rule(func, arguments, share)


ExpertShard._dispatch = staticmethod(_dispatch)
