"""A MegaMoe's routed experts on several ranks. Pickles name these hooks."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from megaweave.block._layer import Layer
from megaweave.experts._operands import PARTS
from megaweave.sharding import _modules
from megaweave.sharding._share import Share


def _describe(module: nn.Module) -> tuple[Sequence[str], Share] | None:
    layer = vars(module).get("_layer")
    if isinstance(layer, Layer) and layer.placement.size > 1:
        return PARTS, Share(layer.options.num_experts, layer.placement)
    return None


_modules.DESCRIBERS.append(_describe)


def label_state(*_: object) -> None:
    """The state_dict hook in a pickle of version 0.1.0. A shard carries its own label."""


def select_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """A load_state_dict hook."""
    _modules.select_state(module, state, prefix, metadata)
