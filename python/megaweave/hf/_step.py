"""Runs a model's graph on a table of tokens and a cache: one launch for each chunk of them."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _abi
from .._launch import FLOATS
from ..graph import Program
from ..models._adapters import TransposedCopies
from ..packed._piece import FLOAT_FORMATS
from ..sharding._slice import RowSlice
from ..sharding._tensor import ExpertShard
from ._cache import PagedLayer, slots_for
from ._slices import slices_of
from ._tokens import Tokens

# Raising it reads the weights fewer times, and takes more workspace.
CHUNK_TOKENS = 1024


def count_chunks(tokens: Tokens) -> int:
    return -(-len(tokens.ids) // CHUNK_TOKENS)


def _cache_dtype(model: Any, precision: str | None) -> torch.dtype:
    """The model's own. Beside activations of 8 bits, 16 are enough."""
    weights = [
        each._local if isinstance(each, ExpertShard | RowSlice) else each
        for each in model.parameters()
    ]
    formats = {piece.format for each in weights for piece in getattr(each, "_pieces", ())}
    is_rounded = precision in (None, "int8") and formats - {"fp8", *FLOAT_FORMATS}
    dtype: torch.dtype = model.dtype
    return torch.float16 if is_rounded and dtype == torch.float32 else dtype


def _sample_weights(model: Any, copies: TransposedCopies) -> int:
    """A checksum of the beginnings of what every rank with slices holds whole."""
    held = [each for each in model.parameters() if type(each) is torch.nn.Parameter]
    samples = [each.detach().flatten()[:64].float() for each in (*held, *copies.sources)]
    return zlib.crc32(torch.cat(samples).numpy().tobytes())


class Step:
    """It holds no module, and reads the weights where they lay when it was made."""

    def __init__(
        self, model: Any, program: Program, precision: str | None, copies: TransposedCopies
    ) -> None:
        self.program, self.copies = program, copies
        self.forms = list(program._caches.values())
        self.vocabulary = len(model.model.embed_tokens.weight)
        self._dtypes = _cache_dtype(model, precision), model.dtype
        self._rotated = 0 if self.forms[0].value_size else model.config.qk_rope_head_dim
        self._logits = program._outputs[0].columns
        ports = (*program._inputs, *program._outputs)
        self._arguments = (_abi.Argument * (len(ports) + len(self.forms)))()
        for argument, port in zip(self._arguments, ports, strict=False):
            argument.tensor = port.number
            argument.view.dtype = FLOATS.get(port.dtype, _abi.Dtype.INT64)  # type: ignore[arg-type]
        self._views = [each.view for each in self._arguments[: len(ports)]]
        self._bound: list[Any] = []
        self._weights = _sample_weights(model, copies) if slices_of(model) else None

    def make_room(self, layers: Sequence[PagedLayer], batch: int, tokens: int) -> list[Tensor]:
        """The pages of each layer, all with as many slots."""
        found: list[Any] = [layer.pages for layer in layers]
        slots = 0 if found[0] is None else found[0].shape[2]
        slots = slots if slots >= tokens else slots_for(tokens)
        for index, (layer, form) in enumerate(zip(layers, self.forms, strict=True)):
            pages = found[index]
            fits = pages is not None and pages.shape[1:3] == (batch, slots) and layer.form == form
            if not fits or pages.dtype != self._dtypes[0]:
                layer.make_room(form, self._rotated, (batch, slots), self._dtypes)
                found[index] = layer.pages
        return found

    def _pass_caches(self, pages: list[Tensor]) -> None:
        places = [*map(Tensor.data_ptr, pages), pages[0].shape]
        if places == self._bound:
            return
        for index, (number, each) in enumerate(zip(self.program._caches, pages, strict=True)):
            view = each.data_ptr(), FLOATS[each.dtype], len(each), each.numel() // len(each)
            self._arguments[len(self._views) + index] = _abi.Argument(number, view)
        self._bound = places

    def _terms(self, tokens: Tokens, first: PagedLayer) -> tuple[bytes | None, int]:
        """What ranks with slices compare, and the cache's history after the call."""
        if self._weights is None:
            return None, 0
        tables = tokens.ids, tokens.positions, tokens.slots, tokens.sequences, tokens.kept
        checksum = zlib.crc32(b"".join(each.tobytes() for each in tables))
        history = first.history if first.length else 0
        terms = (
            f"an input of {len(tokens.ids)} tokens with checksum {checksum:08x}\n"
            f"a cache whose earlier inputs have checksum {history:08x}\n"
            f"weights or adapters with checksum {self._weights:08x}"
        )
        return terms.encode(), zlib.crc32(terms.encode())

    def run(self, tokens: Tokens, pages: list[Tensor], first: PagedLayer, chunks: int) -> Tensor:
        """The logits of the kept tokens. Other ranks may need more `chunks` than this one."""
        terms, history = self._terms(tokens, first)
        slots = tokens.slots
        if pages[0].shape[1] > 1:
            slots = slots + (tokens.sequences * pages[0].shape[2])[:, None]
        logits = torch.empty(len(tokens.kept), self._logits, dtype=self._dtypes[1], device="cpu")
        size, done = -(-len(slots) // chunks), 0
        for start in range(0, size * chunks, size):
            part = slice(start, start + size)
            kept = tokens.kept
            if chunks > 1:
                kept = kept[done : kept.searchsorted(part.stop)] - start
            inputs = tokens.ids[part], tokens.positions[part], slots[part], kept
            with self.program._lock:
                for view, array in zip(self._views, inputs, strict=False):
                    view.data, view.rows = array.ctypes.data, len(array)
                self._views[-1].data = logits.data_ptr() + done * self._logits * logits.itemsize
                self._views[-1].rows = len(kept)
                self._pass_caches(pages)
                self.program._launch(self._arguments, terms)
            done += len(kept)
        first.history = history
        return logits
