"""The memory in which an attention node keeps keys and values. decoder.h has its layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from megaweave import _storage
from megaweave._abi import CACHE_PAGE


def whole_pages(count: int) -> int:
    return -(-count // CACHE_PAGE) * CACHE_PAGE


class CacheForm(NamedTuple):
    """The sizes are a head's. A cache is [heads, ..., slots, slot_elements], in whole pages."""

    heads: int
    key_size: int
    value_size: int

    @property
    def slot_elements(self) -> int:
        return self.key_size + whole_pages(self.value_size)

    def new(self, *slots: int, dtype: torch.dtype) -> Tensor:
        shape = self.heads, *slots[:-1], whole_pages(slots[-1]), self.slot_elements
        with torch.inference_mode(False):
            return _storage.zeros(shape, dtype)

    def views(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Its keys and values, as [heads, ..., pages, CACHE_PAGE, size]."""
        pages = cache.unflatten(-2, (-1, CACHE_PAGE)).flatten(-2)
        keys = pages[..., : CACHE_PAGE * self.key_size].unflatten(-1, (-1, CACHE_PAGE)).mT
        pitch = whole_pages(self.value_size)
        values = pages[..., CACHE_PAGE * self.key_size :].unflatten(-1, (CACHE_PAGE, pitch))
        return keys, values[..., : self.value_size]
