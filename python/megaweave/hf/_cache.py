"""A layer of transformers' cache whose keys and values lie where a launch reads them."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .._abi import CACHE_PAGE
from ..graph._cache import CacheForm, whole_pages

# Slots that a sequence gets beyond those that it needs: at least so many, and a quarter more.
_MIN_SPARE = 128


class PagedLayer(DynamicLayer):
    """Its tokens are either in `pages`, or in `keys` and `values` as in any DynamicLayer.

    Whoever looks at those moves them there, and the next launch moves them back. It keeps all
    tokens, under a sliding window too, so that it can be cropped to any length.
    """

    # [key heads, batch, slots, elements]
    pages: Tensor | None = None
    length = 0
    # With slices, a checksum of the calls that have filled it.
    history = 0
    form: CacheForm
    plain_dtype: torch.dtype
    # In the latent form, the part of the key that transformers keeps as the values.
    rotated: int

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def _views(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.form.views(pages)
        if self.rotated:
            return keys[..., : -self.rotated], keys[..., -self.rotated :]
        return keys, values

    def _plain(self) -> dict[str, Any]:
        if self.pages is not None:
            used = self.pages[:, :, : whole_pages(self.length)]
            for name, view in zip(("keys", "values"), self._views(used), strict=True):
                tokens = view.flatten(2, 3)[:, :, : self.length].transpose(0, 1)
                vars(self)[name] = tokens.to(self.plain_dtype, copy=True).contiguous()
            self.pages = None
        return vars(self)

    @property
    def keys(self) -> Any:
        return self._plain()["keys"]

    @keys.setter
    def keys(self, value: Any) -> None:
        self._plain()["keys"] = value

    @property
    def values(self) -> Any:
        return self._plain()["values"]

    @values.setter
    def values(self, value: Any) -> None:
        self._plain()["values"] = value

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.pages is None else self.length

    def _fill(self, pages: Tensor) -> None:
        for plain, view in zip((self.keys, self.values), self._views(pages), strict=True):
            wanted = (view.shape[1], view.shape[0], self.length, view.shape[-1])
            if plain.shape != wanted:
                raise ValueError(f"the cache holds {list(plain.shape)}, not {list(wanted)}")
            padded = torch.nn.functional.pad(plain.detach(), (0, 0, 0, -self.length % CACHE_PAGE))
            paged = padded.transpose(0, 1).unflatten(2, (-1, CACHE_PAGE))
            view[:, :, : paged.shape[2]] = paged

    def make_room(self, form: CacheForm, rotated: int, shape: tuple[int, int], dtypes: Any) -> None:
        """Leaves it with pages of `shape`, which is (batch, slots), in the first of the dtypes."""
        if self.pages is not None and (self.form, self.pages.shape[1]) != (form, shape[0]):
            self._plain()
        self.length = self.get_seq_length()
        self.form, self.rotated, self.plain_dtype = form, rotated, dtypes[1]
        pages = form.new(*shape, dtype=dtypes[0])
        if self.pages is not None:
            used = whole_pages(self.length)
            pages[:, :, :used] = self.pages[:, :, :used]
        elif self.length:
            self._fill(pages)
        vars(self).update(keys=None, values=None, pages=pages, is_initialized=True)
        self.dtype, self.device = dtypes[1], pages.device

    def crop(self, tokens_to_remove: int) -> None:
        if self.pages is None or tokens_to_remove > 0:
            super().crop(tokens_to_remove)
        else:
            self.length = max(0, self.length + int(tokens_to_remove))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.pages is None:
            super().batch_select_indices(indices)
            return
        rows, used = torch.arange(self.pages.shape[1])[indices], whole_pages(self.length)
        if len(rows) == self.pages.shape[1] and not self.pages.is_inference():
            moved = (rows != torch.arange(len(rows))).nonzero().flatten()
            self.pages[:, moved, :used] = self.pages[:, rows[moved], :used]
        else:
            pages = self.form.new(len(rows), self.pages.shape[2], dtype=self.pages.dtype)
            pages[:, :, :used] = self.pages[:, rows, :used]
            self.pages = pages

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)


def slots_for(tokens: int) -> int:
    return whole_pages(tokens + max(_MIN_SPARE, tokens // 4))


def obstacle(cache: Any, layers: int) -> str | None:
    """Why a launch cannot use it."""
    if type(cache) is not DynamicCache or cache.offloading:
        return f"its cache is a {type(cache).__name__}, or is offloaded"
    if len(cache.layers) not in (0, layers):
        return f"its cache has {len(cache.layers)} layers"
    held: list[Any] = cache.layers
    for layer in held:
        if type(layer) is PagedLayer and layer.pages is not None:
            continue
        if type(layer) not in (PagedLayer, DynamicLayer, DynamicSlidingWindowLayer):
            return f"its cache has a {type(layer).__name__}"
        if layer.get_seq_length() and layer.keys.shape[-2] != layer.get_seq_length():
            return "its cache has dropped the tokens before a sliding window"
    if len({layer.get_seq_length() for layer in held}) > 1:
        return "the layers of its cache differ in length"
    return None


def learns(cache: Any) -> bool:
    """Whether gradients flow into its keys or values, as in prefix tuning."""
    held = [
        vars(layer).get(name)
        for layer in getattr(cache, "layers", ())
        for name in ("keys", "values")
    ]
    return any(each is not None and each.requires_grad for each in held)


def adopt(cache: Any, layers: int) -> list[PagedLayer]:
    """Gives a cache that has no obstacle our layers, with the tokens of its own."""
    if not cache.layers:
        cache.layers.extend(PagedLayer() for _ in range(layers))
    for index, old in enumerate(cache.layers):
        if type(old) is not PagedLayer:
            cache.layers[index] = PagedLayer()
            if old.get_seq_length():
                cache.layers[index].update(old.keys, old.values)
    return cache.layers  # type: ignore[no-any-return]
