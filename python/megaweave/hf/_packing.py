"""Gives a model that is being loaded packed parameters: a checkpoint's own, or new ones."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel
from transformers import core_model_loading as loading

from .. import _storage
from ..packed._piece import Piece
from ..packed._tensor import PackedTensor, wrap
from ..sharding._slice import RowSlice
from ..sharding._tensor import ExpertShard, is_packed
from ._checkpoint import Stored, take_packed
from ._families import parameter_names, precision_of, uses_interface
from ._placement import placement_of
from ._slices import Slicer

# A layer with fewer outputs decides something, as a router does, and costs next to nothing.
_MIN_OUTPUTS = 32


def _is_experts_weight(module: nn.Module, name: str) -> bool:
    return uses_interface(module) and name in parameter_names(module)[:2]


def takes_packed(module: nn.Module, name: str) -> bool:
    is_dense = name == "weight" and type(module) in (nn.Linear, nn.Embedding)
    return is_dense or _is_experts_weight(module, name)


def is_worth_packing(shape: Sequence[int]) -> bool:
    return len(shape) == 3 or (shape[0] >= _MIN_OUTPUTS and not shape[1] % 32)


def quantized(values: Tensor, format: str) -> Piece:
    return PackedTensor.quantize(values, format)._only_piece()


def as_parameter(module: Any, pieces: Sequence[Piece], dtype: torch.dtype) -> nn.Parameter:
    """Of experts, the pieces are this rank's."""
    is_experts = uses_interface(module)
    packed: Tensor = wrap(
        pieces,
        dtype,
        transposed=is_experts and module.is_transposed,
        interleaved=is_experts and not module.is_concatenated,
        precision=precision_of(module),
    )
    if placement := placement_of(module):
        packed = ExpertShard(packed, placement.share)
    parameter = nn.Parameter(packed, requires_grad=False)
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    return parameter


def _stack(series: list[Stored], own: slice) -> Piece:
    """One expert at a time. A rank without experts still needs their form."""
    first = series[0].read()
    wholes = [_storage.own_pages((len(series[own]), *t.shape), t.dtype) for t in first.tensors]
    for index, stored in enumerate(series[own]):
        piece = stored.read()
        forms = [
            (p.format, p.block, [(t.shape, t.dtype) for t in p.tensors]) for p in (first, piece)
        ]
        if forms[0] != forms[1]:
            raise ValueError(f"{stored.key} has another format or shape than {series[0].key}")
        for whole, tensor in zip(wholes, piece.tensors, strict=True):
            whole[index] = tensor
    return Piece(first.format, wholes[0], wholes[1], first.block)


def _read_parameter(module: Any, old: Tensor, sources: list[list[Stored]]) -> nn.Parameter:
    """Each source is one tensor, or one for each expert."""
    placement, key = placement_of(module), sources[0][0].key
    own = placement.local if placement else slice(None)
    pieces = []
    for series in sources:
        is_stacked = len(series[0].codes.get_shape()) > 2
        count = series[0].codes.get_shape()[0] if is_stacked else len(series)
        if count != (len(old) if old.dim() == 3 else 1):
            raise ValueError(f"the checkpoint has {count} packed matrices like {series[0].key}")
        if old.dim() == 2:
            pieces.append(series[0].read())
        else:
            pieces.append(series[0].read(own) if is_stacked else _stack(series, own))
    new = as_parameter(module, pieces, old.dtype)
    if new.shape != old.shape or len({piece.shape for piece in pieces}) > 1:
        raise ValueError(
            f"{key} gives shape {list(new.shape)}, and the model has {list(old.shape)}"
        )
    return new


def read_packed(
    model: PreTrainedModel,
    checkpoint: dict[str, Any],
    mapping: Any,
    scheme: dict[str, Any],
    slicer: Slicer,
) -> dict[str, nn.Parameter]:
    """The parameters that stay packed, by name. `checkpoint` keeps what the others need."""
    expected = model.state_dict()
    # Some renamings keep state from key to key.
    mapping = copy.deepcopy(mapping or [])
    renamings = [rule for rule in mapping if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, loading.WeightConverter)]
    rules = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: dict[str, dict[Any, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    stored = dict(take_packed(checkpoint, scheme))
    for key in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, expected
        )
        if target not in expected and key in expected:
            target, pattern = key, None
        path, _, name = target.rpartition(".")
        steps = (
            [(type(op).__name__, getattr(op, "dim", 0)) for op in rules[pattern].operations]
            if pattern
            else []
        )
        only_stacks = steps == [("MergeModulelist", 0), ("Concatenate", 1)][: len(steps)]
        if target in expected and only_stacks and takes_packed(model.get_submodule(path), name):
            found[target][pattern].append(stored[key])
        elif target in expected and _is_experts_weight(model.get_submodule(path), name):
            raise ValueError(
                f"{stored[key].key} is packed, and its family rearranges it on loading"
            )
        else:
            checkpoint[key] = stored[key]

    parameters = {}
    for target, series in found.items():
        patterns = rules[next(iter(series))].source_patterns if None not in series else [None]
        if missing := [each for each in patterns if each not in series]:
            raise ValueError(f"{target} is only partly packed: the checkpoint lacks such {missing}")
        path, _, name = target.rpartition(".")
        module = model.get_submodule(path)
        whole = _read_parameter(module, expected[target], [series[p] for p in patterns])
        parameters[target] = slicer.cut(module, name, whole)
    return parameters


@contextlib.contextmanager
def quantizing(model: PreTrainedModel, format: str | None) -> Iterator[None]:
    """Inside, the weights that `model` is given are quantised one by one."""
    paths = (
        {module: path for path, module in model.named_modules() if ".lora_" not in path}
        if format
        else {}
    )

    def quantize(module: Any, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if module not in paths or not takes_packed(module, name):
            return None
        values = parameter._local if isinstance(parameter, ExpertShard) else parameter.detach()
        if is_packed(values) or values.is_meta or isinstance(values, RowSlice):
            return None
        if paths[module].endswith((".gate", ".router")) or not is_worth_packing(values.shape):
            return None
        values = values.mT if values.dim() == 3 and module.is_transposed else values
        try:
            piece = quantized(values, str(format))
        except ValueError as error:
            raise ValueError(f"{paths[module]}.{name}: {error}") from None
        return as_parameter(module, [piece], values.dtype)

    with register_module_parameter_registration_hook(quantize):  # type: ignore[arg-type]
        yield
