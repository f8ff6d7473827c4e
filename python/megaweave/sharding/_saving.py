"""Has the savers that write from one rank write all experts.

save_pretrained, Trainer and accelerate are called on every rank, but only one of them writes, and
they have no hook for gathering. Their methods are wrapped. Any saver that is not wrapped meets a
shard, and fails.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor, nn

from megaweave._stand_ins import Method, stands_in_for
from megaweave.sharding._optimizers import STORED_FORM, sharded_state
from megaweave.sharding._share import Share
from megaweave.sharding._tensor import ExpertShard, is_packed

# A dictionary, and the key under which it has a shard.
Place = tuple[MutableMapping[str, Any], str]


def _in_dictionary(state: MutableMapping[str, Any]) -> list[Place]:
    return [(state, key) for key, value in state.items() if isinstance(value, ExpertShard)]


def _in_model(model: nn.Module) -> list[Place]:
    return [place for module in model.modules() for place in _in_dictionary(module._parameters)]


def _in_saved_model(model: nn.Module) -> list[Place]:
    """An adapter is saved without the frozen experts. Its own factors are each a `weight`."""
    places = _in_model(model)
    if hasattr(model, "peft_config"):
        return [
            (owner, key) for owner, key in places if key == "weight" or owner[key].requires_grad
        ]
    return places


def _in_optimizers(optimizers: Iterable[Any]) -> list[Place]:
    places: list[Place] = []
    for parameter, state, key in (found for each in optimizers for found in sharded_state(each)):
        if isinstance(state[key], ExpertShard):
            places.append((state, key))
            if state[key].shape == parameter.shape:
                vars(state[key])[STORED_FORM] = vars(parameter).get(STORED_FORM)
    return places


def _check_same_places(share: Share, places: list[Place], purpose: str) -> None:
    own = ", ".join(f"{key} {list(owner[key].shape)}" for owner, key in places)
    if len(set(share.all_gather_text(own, purpose))) > 1:
        raise ValueError(f"the ranks give {purpose} different shards, which do not add up")


@contextlib.contextmanager
def _gathered(
    places: list[Place], writes: bool, purpose: str, share: Share | None = None
) -> Iterator[None]:
    """Collective. Inside, the shards are whole tensors, which have memory where the rank `writes`.
    It ends when all ranks are done, and fails on all if it fails on one."""
    shards = [owner[key] for owner, key in places]
    if not shards and share is None:
        yield
        return
    share = share or shards[0]._share
    share.meet(purpose)
    _check_same_places(share, places, purpose)
    failure = ""
    # Tied experts must stay one tensor, or the checkpoint would hold them twice.
    wholes: dict[int, Tensor] = {}
    for shard in shards:
        if id(shard._local) not in wholes:
            whole = shard._share.gather(shard._local, purpose, writes)
            if isinstance(shard, nn.Parameter):
                whole = nn.Parameter(whole, shard.requires_grad)
            elif form := vars(shard).get(STORED_FORM):
                whole = form.write(whole)
            wholes[id(shard._local)] = whole
    try:
        for (owner, key), shard in zip(places, shards, strict=True):
            owner[key] = wholes[id(shard._local)]
        yield
    except BaseException as error:
        failure = repr(error)
        raise
    finally:
        for (owner, key), shard in zip(places, shards, strict=True):
            owner[key] = shard
        failures = share.all_gather_text(failure, purpose)
    for rank, failure in enumerate(failures):
        if failure:
            raise OSError(f"rank {rank} failed in {purpose}: {failure}")


@stands_in_for("transformers.modeling_utils", "PreTrainedModel", "save_pretrained")
def _save_pretrained(stock: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    for name, parameter in () if hasattr(model, "peft_config") else model.named_parameters():
        if is_packed(parameter):
            raise ValueError(
                f"{name} is packed, which save_pretrained cannot write. Keep the checkpoint that "
                "it came from, or torch.save the model's state_dict"
            )
    own = _in_saved_model(model)
    if not own:
        return stock(model, *args, **kwargs)
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    share = own[0][0][own[0][1]]._share
    group = share.placement.group
    if not isinstance(group, dist.ProcessGroup):
        writes = share.placement.rank == 0
    elif 0 in (ranks := dist.get_process_group_ranks(group)):
        writes = dist.get_rank() == 0
    else:
        raise ValueError(
            f"transformers writes checkpoints from rank 0 only, and this model is on ranks {ranks}"
        )
    places = own
    if (given := call.arguments.get("state_dict")) is not None:
        state = call.arguments["state_dict"] = dict(given)
        places = _in_dictionary(state)
        _check_whole(state, model)
    with _gathered(places, writes, "save_pretrained", share):
        if not writes:
            return None
        # transformers only logs this.
        if os.path.isfile(folder := call.arguments["save_directory"]):
            raise NotADirectoryError(f"{folder} is a file, not a folder")
        return stock(*call.args, **call.kwargs)


@stands_in_for("peft.peft_model", "PeftModel", "save_pretrained")
def _save_adapter(stock: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Its `modules_to_save` may be experts. A packed embedding has not changed, and stays out."""
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    if any(is_packed(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)):
        call.arguments.setdefault("save_embedding_layers", False)
    places = _in_saved_model(model)
    if (given := call.arguments.get("kwargs", {}).get("state_dict")) is not None:
        state = call.arguments["kwargs"]["state_dict"] = dict(given)
        places = [
            (state, key)
            for _, key in _in_dictionary(state)
            if "lora_" in key or "modules_to_save" in key
        ]
    with _gathered(places, True, "save_pretrained"):
        return stock(*call.args, **call.kwargs)


def _check_whole(state: dict[str, Any], model: nn.Module) -> None:
    for key, shard in model.state_dict().items():
        if isinstance(shard, ExpertShard) and key in state and len(state[key]) != len(shard):
            raise ValueError(
                f"{key} holds {len(state[key])} of {len(shard)} experts, and is no shard"
            )


def _runs_on_megaweave(model: nn.Module) -> bool:
    return any(
        type(module).__module__.startswith("megaweave.")
        or getattr(vars(module).get("config"), "_experts_implementation", None) == "megaweave"
        for module in model.modules()
    )


@stands_in_for("transformers.trainer", "Trainer", "save_model")
def _save_model(
    stock: Method, trainer: Any, output_dir: str | None = None, _internal_call: bool = False
) -> Any:
    model = trainer.model
    with contextlib.ExitStack() as stack:
        # Trainer resumes with a lenient load_state_dict, which would skip the experts of a
        # checkpoint in the family's published format.
        is_plain = hasattr(model, "save_pretrained") and not hasattr(model, "peft_config")
        if _internal_call and is_plain and _runs_on_megaweave(model):
            save = functools.partial(model.save_pretrained, save_original_format=False)
            stack.enter_context(mock.patch.object(model, "save_pretrained", save))
        writes = trainer.args.should_save
        stack.enter_context(_gathered(_in_saved_model(model), writes, "Trainer.save_model"))
        return stock(trainer, output_dir, _internal_call)


@stands_in_for("transformers.trainer", "Trainer", "_issue_warnings_after_load")
def _check_resume(stock: Method, trainer: Any, result: Any) -> Any:
    if result.missing_keys and result.unexpected_keys and _runs_on_megaweave(trainer.model):
        raise ValueError(
            f"Trainer would resume without {result.missing_keys[0]}, which the checkpoint stores "
            "under other names. Load it with from_pretrained, and write it back with "
            "save_pretrained(folder, save_original_format=False)"
        )
    return stock(trainer, result)


@stands_in_for("transformers.trainer", "Trainer", "_save_optimizer_and_scheduler")
def _save_optimizer(stock: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    places = _in_optimizers([trainer.optimizer])
    with _gathered(places, trainer.args.should_save, "saving Trainer's optimizer"):
        return stock(trainer, *args, **kwargs)


def _writes(accelerator: Any) -> bool:
    if accelerator.project_configuration.save_on_each_node:
        return bool(accelerator.is_local_main_process)
    return bool(accelerator.is_main_process)


@stands_in_for("accelerate.accelerator", "Accelerator", "save_state")
def _save_state(stock: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    places = [place for model in accelerator._models for place in _in_model(model)]
    places += _in_optimizers(accelerator._optimizers)
    with _gathered(places, _writes(accelerator), "Accelerator.save_state"):
        return stock(accelerator, *args, **kwargs)


@stands_in_for("accelerate.accelerator", "Accelerator", "save_model")
def _save_weights(stock: Method, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    places, writes = _in_model(model), _writes(accelerator)
    with _gathered(places, writes, "Accelerator.save_model"):
        return stock(accelerator, model, *args, **kwargs) if writes or not places else None


@stands_in_for("accelerate.accelerator", "Accelerator", "get_state_dict")
def _get_state_dict(stock: Method, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    with _gathered(_in_model(model), True, "Accelerator.get_state_dict"):
        return stock(accelerator, model, *args, **kwargs)
