"""What generated modeling files import. Users keep those files, so these names are public."""

from megaweave.hf._activation import Activation, identify
from megaweave.hf._clip import register as include_in_gradient_norms
from megaweave.hf._families import check_parameters
from megaweave.hf._hook import _ScaleGradient as ScaleGradient
from megaweave.hf._hook import experts_forward
from megaweave.hf._hook import sizes as expert_sizes
from megaweave.hf._placement import Placement, placement_of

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
