"""Loads a checkpoint so that a rank reads only its own experts.

from_pretrained builds the model without storage, opens the checkpoint without reading it, and hands
both to one function. For the time of a load, that function gets a sharded model, and a checkpoint
without the other ranks' experts.
"""

import copy
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch.distributed as dist
from transformers import AutoModelForCausalLM, PreTrainedModel, modeling_utils
from transformers import core_model_loading as loading
from transformers.integrations.accelerate import accelerate_dispatch

from ..sharding._modules import find_shards
from ._families import IMPLEMENTATION
from ._offload import keep_experts_in_files, unlabel
from ._shard import shard_experts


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
            shape = source.get_shape() if hasattr(source, "get_shape") else source.shape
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
        if shard._local.untyped_storage().nbytes() > shard._local.nbytes:
            shard.data = shard.data.clone()
    return result


def load_sharded(
    name_or_path: str | os.PathLike[str],
    ep_group: dist.ProcessGroup | None,
    *,
    model_class: Any = AutoModelForCausalLM,
    **options: Any,
) -> Any:
    """`model_class.from_pretrained(name_or_path, **options)` and then `shard_experts`, except that
    the other ranks' experts are never read, and a refused model is not read at all.

    Like from_pretrained, it must not run beside another load in the same process.
    """
    stock = loading.convert_and_load_state_dict_in_model

    def load(
        model: PreTrainedModel, state_dict: dict[str, Any], load_config: Any, **rest: Any
    ) -> Any:
        shard_experts(model, ep_group)
        if is_sharded:
            return _load_own(stock, model, state_dict, load_config, **rest)
        return stock(model=model, state_dict=state_dict, load_config=load_config, **rest)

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
    ):
        result = model_class.from_pretrained(name_or_path, **options)
    # Some ways of loading pass that function by, and a quantiser may have changed the modules.
    shard_experts(result[0] if isinstance(result, tuple) else result, ep_group)
    return result
