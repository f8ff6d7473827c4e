"""Experts that are spread over ranks, as tensors that say so."""

from megaweave.sharding import _operators, _optimizers, _saving, _wrappers  # noqa: F401
from megaweave.sharding._tensor import ExpertShard

__all__ = ["ExpertShard"]
