"""Quantised weights, which are read where they lie."""

from megaweave.packed import _operators  # noqa: F401
from megaweave.packed._tensor import PackedTensor

__all__ = ["PackedTensor"]
