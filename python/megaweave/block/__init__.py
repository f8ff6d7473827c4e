"""A whole Mixture-of-Experts block, as one launch forward and one backward."""

from megaweave.block._module import MegaMoe

__all__ = ["MegaMoe"]
