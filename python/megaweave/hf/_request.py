"""Refuses a model that asks for Megaweave and would never call it.

transformers accepts a registered name for any model, and has no hook for such a check. So two of
its methods are wrapped.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from ._families import IMPLEMENTATION, find_experts


def _asks(module: Any) -> bool:
    config = getattr(module, "config", None)
    return getattr(config, "_experts_implementation", None) == IMPLEMENTATION


def _check(model: PreTrainedModel) -> None:
    if not any(map(_asks, find_experts(model).values())):
        raise ValueError(
            f"{type(model).__name__} would never call Megaweave, because transformers has not "
            "passed the name on to its experts. megaweave.hf.shard_experts(model, None) does"
        )


def _is_a_part(model: PreTrainedModel) -> bool:
    """Whether another model is making it. A vision tower inherits the name, and has no experts."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            maker = frame.f_locals.get("self")
            if isinstance(maker, PreTrainedModel) and maker is not model:
                return True
    return False


def install() -> None:
    post_init: Callable[[PreTrainedModel], None] = PreTrainedModel.post_init
    switch = PreTrainedModel.set_experts_implementation

    @functools.wraps(post_init)
    def checked_post_init(model: PreTrainedModel) -> None:
        parts = (each for each in model.modules() if isinstance(each, PreTrainedModel))
        if any(map(_asks, parts)) and not _is_a_part(model):
            _check(model)
        post_init(model)

    @functools.wraps(switch)
    def checked_switch(model: PreTrainedModel, experts_implementation: Any) -> None:
        wanted = experts_implementation
        asks = IMPLEMENTATION in (wanted.values() if isinstance(wanted, dict) else [wanted])
        if asks:
            find_experts(model)
        switch(model, wanted)
        if asks:
            _check(model)

    PreTrainedModel.post_init = checked_post_init  # type: ignore[method-assign]
    PreTrainedModel.set_experts_implementation = checked_switch  # type: ignore[method-assign, assignment]
