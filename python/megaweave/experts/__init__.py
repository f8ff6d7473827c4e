"""The experts of a Mixture-of-Experts layer, as one launch forward and one backward."""

from megaweave._cuda import set_gpu_workers
from megaweave.experts._module import MegaMoeExperts, reset

__all__ = ["MegaMoeExperts", "reset", "set_gpu_workers"]
