"""Manifold-constrained hyper-connections (mHC): the boundaries between a model's blocks."""

from megaweave.mhc._modules import MegaMhc, MegaMhcHead

__all__ = ["MegaMhc", "MegaMhcHead"]
