"""The gate of a Mixture-of-Experts layer, as one launch forward and one backward."""

from megaweave.gate._module import MegaGate

__all__ = ["MegaGate"]
