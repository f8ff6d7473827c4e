"""What generated modeling files import. Users keep those files, so these names are public."""

from torch import nn

from megaweave.hf._activation import Activation, identify
from megaweave.hf._families import check_parameters
from megaweave.hf._hook import experts_forward
from megaweave.hf._hook import sizes as expert_sizes
from megaweave.hf._placement import Placement, placement_of
from megaweave.sharding._wrappers import ScaleGradient

__all__ = [
    "Activation",
    "Placement",
    "ScaleGradient",
    "check_parameters",
    "expert_sizes",
    "experts_forward",
    "identify",
    "include_in_gradient_norms",
    "placement_of",
]


def include_in_gradient_norms(experts: nn.Module) -> None:
    """Files of version 0.1.0 call this. It has nothing to do: a shard's norm counts all ranks."""
