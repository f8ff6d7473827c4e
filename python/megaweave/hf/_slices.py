"""Leaves each rank a slice of every matrix of a model, and keeps its `generate` in step."""

import contextlib
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .._errors import Error
from .._workspace import Placement
from ..models import _slices
from ..models._families import FAMILIES
from ..sharding._slice import RowSlice, refuse

ATTRIBUTE = "_megaweave_slices"
# On an exception of which the other ranks know.
_SHARED = "_megaweave_is_shared"

# Only the model's own code gives these.
OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class UnsliceableError(ValueError):
    def __str__(self) -> str:
        return f'with placement="slices" a model runs only as one launch, but {self.args[0]}'


def slices_of(model: nn.Module) -> Placement | None:
    placement: Placement | None = vars(model).get(ATTRIBUTE)
    return placement


class Slicer:
    """Cuts the parameters of a model that is being loaded. Without a placement it does nothing."""

    def __init__(self, model: Any, placement: Placement | None) -> None:
        if placement and type(model).__name__ not in FAMILIES:
            raise UnsliceableError(f"Megaweave has no graph for {type(model).__name__}")
        self._model, self._placement = model, placement
        self._paths = {module: path for path, module in model.named_modules()}

    def cut(self, module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if not self._placement or isinstance(parameter, RowSlice) or parameter.is_meta:
            return parameter
        if not parameter.is_cpu:
            raise UnsliceableError(f"its {self._paths[module]} is on {parameter.device}")
        path = f"{self._paths[module]}.{name}"
        own = _slices.cut(self._model.config, path, module, parameter, self._placement)
        # A copy lets go of the mapped file.
        result = nn.Parameter(parameter.detach().clone() if own is None else own, False)
        result._is_hf_initialized = True  # type: ignore[attr-defined]
        return result

    @contextlib.contextmanager
    def layers(self) -> Iterator[None]:
        """Inside, a layer's parameters are cut as they arrive. The others may yet be tied."""

        def cut(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
            is_layer = ".layers." in self._paths.get(module, "")
            return self.cut(module, name, parameter) if is_layer else None

        with register_module_parameter_registration_hook(cut):  # type: ignore[arg-type]
            yield

    def finish(self) -> None:
        model, placement, made = self._model, self._placement, {}
        if placement is None:
            return
        for module in self._paths:
            for name, parameter in [*module.named_parameters(recurse=False)]:
                if parameter not in made:
                    made[parameter] = self.cut(module, name, parameter)
                setattr(module, name, made[parameter])
        _check_settings(model)
        vars(model)[ATTRIBUTE] = placement
        model.generate = partial(_generate, placement, model.generate)
        model._has_unfinished_sequences = partial(_all_ranks_unfinished, placement)
        model.save_pretrained = partial(refuse, "save_pretrained")


@contextlib.contextmanager
def collective() -> Iterator[None]:
    """What fails inside has failed on all ranks, or has told them."""
    try:
        yield
    except BaseException as error:
        setattr(error, _SHARED, True)
        raise


def _all_gather(placement: Placement, value: torch.Tensor) -> torch.Tensor:
    group = placement.workspace().group
    assert group is not None
    with collective():
        return group.all_gather(value)


def _all_ranks_unfinished(placement: Placement, finished: bool, *_: Any, **__: Any) -> bool:
    """A limit in time or a client that leaves may stop only one."""
    return not any(_all_gather(placement, torch.tensor(int(finished), device="cpu")).tolist())


def _generate(placement: Placement, generate: Any, *args: Any, **kwargs: Any) -> Any:
    """All ranks draw rank 0's random numbers, and compare their results."""
    torch.set_rng_state(_all_gather(placement, torch.get_rng_state())[0].clone())
    try:
        result = generate(*args, **kwargs)
        own = zlib.crc32(getattr(result, "sequences", result).numpy().tobytes())
    except BaseException as error:
        if not hasattr(error, _SHARED):
            with contextlib.suppress(Error):
                placement.workspace().refuse(str(error) or type(error).__name__)
        raise
    if len({*_all_gather(placement, torch.tensor(own, device="cpu")).tolist()}) > 1:
        with collective():
            raise Error("the ranks have generated different tokens: their settings or stops differ")
    return result


def _check_settings(model: Any) -> None:
    """Those that would keep every call from being a launch."""
    for name in OUTPUTS:
        if getattr(model.config, name, None) or getattr(model.generation_config, name, None):
            raise UnsliceableError(f"its configuration has {name}")
    if model.generation_config.cache_implementation not in (None, "dynamic"):
        raise UnsliceableError("its configuration has a cache_implementation")


def placement_for(group: dist.ProcessGroup | None) -> Placement | None:
    return placement if (placement := Placement(group)).size > 1 else None
