"""Loads a checkpoint so that a rank reads only its own experts.

from_pretrained builds the model without storage, opens the checkpoint without reading it, and hands
both to one function. For the time of a load, that function gets a sharded model, and a checkpoint
without the other ranks' experts.
"""

import contextlib
import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel, modeling_utils
from transformers import core_model_loading as loading
from transformers.integrations.accelerate import accelerate_dispatch
from transformers.utils.import_utils import is_env_variable_true

from .._workspace import Placement
from ..experts._options import choose_precision
from ..packed._piece import empty
from ..sharding._modules import find_shards
from ..sharding._tensor import is_packed
from ._checkpoint import check_scheme
from ._families import IMPLEMENTATION, PRECISION
from ._offload import keep_experts_in_files, unlabel
from ._packing import quantizing, read_packed
from ._shard import shard_experts
from ._slices import Slicer


def _own_part(model: PreTrainedModel, checkpoint: dict[str, Any], mapping: Any) -> dict[str, Any]:
    sharded = {name: shard._share for name, shard in find_shards(model).items()}
    expected = model.state_dict()
    # Some renamings keep state from key to key.
    mapping = copy.deepcopy(mapping or [])
    renamings = [rule for rule in mapping if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, loading.WeightConverter)]

    kept = {}
    series = defaultdict(list)
    for key in sorted(checkpoint, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, expected
        )
        if target not in expected:
            target, pattern = key, None
        source = checkpoint[key]
        if target not in sharded:
            kept[key] = source
        elif pattern and "*" in pattern:
            series[target, pattern].append(key)
        else:
            share = sharded[target]
            shape = source.get_shape() if hasattr(source, "get_shape") else source[...].shape
            if len(shape) == 3 and shape[0] != share.num_experts:
                raise ValueError(f"{key} holds {shape[0]} experts, not {share.num_experts}")
            stacked = len(shape) > 0 and shape[0] == share.num_experts
            kept[key] = share.select(source) if stacked else source

    for (target, _), keys in series.items():
        share = sharded[target]
        total = share.num_experts
        if len(keys) % total:
            raise ValueError(f"the checkpoint has {len(keys)} tensors like {keys[0]}, not {total}")
        # One series can fill several modules in turn, as with text and vision experts.
        for start in range(0, len(keys), total):
            kept.update((keys[start + i], checkpoint[keys[start + i]]) for i in share.experts)
    return kept


def _load_own(
    stock: Callable[..., Any], model: PreTrainedModel, checkpoint: Any, config: Any, **rest: Any
) -> Any:
    checkpoint = _own_part(model, checkpoint, config.weight_mapping)
    # The loader compares shapes with the parameters'.
    unlabel(model)
    with keep_experts_in_files(model, config, rest.get("disk_offload_index")):
        result = stock(model=model, state_dict=checkpoint, load_config=config, **rest)
    for shard in find_shards(model).values():
        # A slice of a mapped file drags all experts along into a copy or a pickle.
        if not is_packed(shard) and shard._local.untyped_storage().nbytes() > shard._local.nbytes:
            shard.data = shard.data.clone()
    return result


@contextlib.contextmanager
def _taking_over(scheme: dict[str, Any], is_copied: bool, options: Any) -> Iterator[None]:
    """Moves the checkpoint's `quantization_config` into `scheme`, unless the caller has asked
    transformers to deal with it. What is packed anew or sliced is read one tensor at a time."""
    stock_choose, stock_open = modeling_utils.get_hf_quantizer, modeling_utils.safe_open  # type: ignore[attr-defined]

    def choose(config: Any, *args: Any, **kwargs: Any) -> Any:
        for each in (config, config.get_text_config(decoder=True)):
            found: Any = getattr(each, "quantization_config", None)
            found = found.to_dict() if hasattr(found, "to_dict") else found
            if found and not found.get("dequantize") and not options.get("quantization_config"):
                check_scheme(found)
                scheme.update(found)
                del each.quantization_config
        return stock_choose(config, *args, **kwargs)  # type: ignore[no-untyped-call]

    def open_file(*args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs and (is_copied or scheme.get("quant_method", "mxfp4") != "mxfp4"):
            kwargs["backend"] = "pread"
        try:
            return stock_open(*args, **kwargs)
        except SafetensorError as error:
            raise ValueError(f"{args[0]} is damaged or cut short: {error}") from None

    def is_set(variable: str) -> bool:
        is_ours = is_copied and variable == "HF_DEACTIVATE_ASYNC_LOAD"
        return is_ours or is_env_variable_true(variable)

    with (
        mock.patch.object(modeling_utils, "get_hf_quantizer", choose),
        mock.patch.object(modeling_utils, "safe_open", open_file),
        mock.patch.object(loading, "is_env_variable_true", is_set),
    ):
        yield


def load_sharded(
    name_or_path: str | os.PathLike[str],
    ep_group: dist.ProcessGroup | None = None,
    *,
    quantize: str | None = None,
    precision: str | None = None,
    model_class: Any = AutoModelForCausalLM,
    **options: Any,
) -> Any:
    """`model_class.from_pretrained(name_or_path, **options)` and then `shard_experts`, except that
    the other ranks' experts are never read, and a refused model is not read at all.

    The weights of an MXFP4, FP8 or int4 checkpoint stay packed. With `quantize`, which is "q8_0",
    "q4_0" or "mxfp4", float experts, linear layers and embeddings are packed as they are read.
    `precision` is that of MegaMoeExperts.

    Like from_pretrained, it must not run beside another load in the same process.
    """
    return load_checkpoint(
        name_or_path, ep_group, None, quantize, precision, model_class, **options
    )


def load_checkpoint(
    name_or_path: str | os.PathLike[str],
    ep_group: dist.ProcessGroup | None,
    slices: Placement | None,
    quantize: str | None,
    precision: str | None,
    model_class: Any = AutoModelForCausalLM,
    **options: Any,
) -> Any:
    stock = loading.convert_and_load_state_dict_in_model
    scheme: dict[str, Any] = {}
    choose_precision(precision, True)
    if quantize is not None:
        empty(quantize, (0, 256))

    def load(
        model: PreTrainedModel, state_dict: dict[str, Any], load_config: Any, **rest: Any
    ) -> Any:
        shard_experts(model, ep_group)
        slicer = Slicer(model, slices)
        if (scheme or quantize) and set(map(str, (load_config.device_map or {}).values())) - {
            "cpu"
        }:
            raise ValueError("packed weights stay in the CPU's memory, so they take no device_map")
        for module in model.modules() if precision else ():
            setattr(module, PRECISION, precision)
        packed = (
            read_packed(model, state_dict, load_config.weight_mapping, scheme, slicer)
            if scheme
            else {}
        )
        with quantizing(model, quantize), slicer.layers():
            if is_sharded:
                result = _load_own(stock, model, state_dict, load_config, **rest)
            else:
                result = stock(model=model, state_dict=state_dict, load_config=load_config, **rest)
        for target, parameter in packed.items():
            path, _, name = target.rpartition(".")
            setattr(model.get_submodule(path), name, parameter)
            result[0].missing_keys.discard(target)
        return result

    def dispatch(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        unlabel(model)
        accelerate_dispatch(model, *args, **kwargs)

    is_sharded = isinstance(ep_group, dist.ProcessGroup) and ep_group.size() > 1
    if is_sharded and options.get("offload_folder") is not None:
        # The ranks would overwrite each other's files.
        options["offload_folder"] = os.path.join(
            options["offload_folder"], f"rank{dist.get_rank()}"
        )
    options.setdefault("experts_implementation", IMPLEMENTATION)
    with (
        mock.patch.object(modeling_utils, stock.__name__, load),
        mock.patch.object(modeling_utils, "accelerate_dispatch", dispatch),
        _taking_over(scheme, bool(quantize or slices), options),
    ):
        result = model_class.from_pretrained(name_or_path, **options)
    # Some ways of loading pass that function by, and a quantiser may have changed the modules.
    model = shard_experts(result[0] if isinstance(result, tuple) else result, ep_group)
    Slicer(model, slices).finish()
    return result
