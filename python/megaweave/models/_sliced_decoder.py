"""The decoder of a rank that has a slice of every matrix, and some of the heads."""

import ctypes
import functools

from megaweave import _abi
from megaweave.graph import Value
from megaweave.models._decoder import Decoder
from megaweave.models._slices import Heads, heads_of


class SlicedDecoder(Decoder):
    @functools.cached_property
    def _own(self) -> Heads:
        return heads_of(self.config, self._placement)

    def heads(self) -> tuple[int, int]:
        return len(self._own.queries), len(self._own.keys)

    def own_heads(self, q: Value, k: Value) -> tuple[Value, Value]:
        size = q.columns // self.config.num_attention_heads

        def take(name: bytes, x: Value, heads: range) -> Value:
            columns = _abi.Slice(heads.start * size, len(heads) * size)
            return self._value(self._call("columns", name, x._number, columns))

        return take(b"own queries", q, self._own.queries), take(b"own keys", k, self._own.keys)

    def all_heads(self, own: Value) -> Value:
        size = own.columns // len(self._own.queries)
        sizes = (
            ctypes.c_int64(size * n) for n in (self.config.num_attention_heads, self._own.grain)
        )
        return self._value(self._call("all_gather", b"self_attn.heads", own._number, *sizes))
