"""The nodes that only language models have."""

from torch import Tensor

from megaweave import _abi
from megaweave._abi import Dtype, Role, encode
from megaweave._checks import check_size
from megaweave.graph._builder import Builder, Value, check_epsilon, check_scale
from megaweave.graph._cache import CacheForm
from megaweave.graph._weights import precision_code
from megaweave.sharding._slice import gathered_of


class DecoderNodes(Builder):
    def embedding(
        self, ids: Value, table: Tensor | Value, *, scale: float = 1.0, name: str | None = None
    ) -> Value:
        """scale * table[ids], for int64 ids of one column. A value as the table has rows picked."""
        name = self._name(name, "embedding")
        spec = _abi.EmbeddingSpec(
            name=encode(name), ids=self._number(ids), scale=check_scale(scale)
        )
        is_value = isinstance(table, Value)
        spec.sliced_rows = gathered_of(table)
        spec.table = self._number(table) if is_value else self._weight(f"{name}.weight", table, 2)  # type: ignore[arg-type]
        return self._value(self._call("embedding", spec))

    def angles(
        self, positions: Value, frequencies: Tensor, *, scale: float = 1.0, name: str | None = None
    ) -> Value:
        """The cosines and then the sines of position * frequency, times `scale`, for `rope`."""
        name = self._name(name, "angles")
        spec = _abi.AnglesSpec(
            name=encode(name),
            positions=self._number(positions),
            frequencies=self._weight(f"{name}.frequencies", frequencies, 1),
            scale=check_scale(scale),
        )
        return self._value(self._call("angles", spec))

    def rope(
        self,
        x: Value,
        angles: Value | None,
        head_size: int,
        *,
        first: int = 0,
        interleaved: bool = False,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
        limit: float | None = None,
        name: str | None = None,
    ) -> Value:
        """Norms as many of each head's elements as `norm_weight` has, clamps all to `limit`, and
        rotates those from `first` on. An `interleaved` pair is two neighbours on the way in."""
        name = self._name(name, "rope")
        spec = _abi.RopeSpec(
            name=encode(name),
            in_=self._number(x),
            angles=self._number(angles),
            head_size=check_size("head_size", head_size),
            first=first,
            interleaved=interleaved,
            norm_weight=self._weight(f"{name}.norm_weight", norm_weight, 1),
            epsilon=check_epsilon(eps),
            limit=0 if limit is None else check_epsilon(limit, "limit"),
        )
        return self._value(self._call("rope", spec))

    def attention(
        self,
        queries: Value,
        keys: Value,
        values: Value | None,
        slots: Value,
        *,
        heads: int,
        key_heads: int,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
        latent_weight: Tensor | None = None,
        precision: str | None = None,
        name: str | None = None,
    ) -> Value:
        """Stores each token's key and value in a cache of the node's own, and attends over that.

        A token's row of the int64 `slots` is (own, first, end): it is stored at `own`, and sees the
        slots from `first` up to `end`. With a `latent_weight` it is DeepSeek's form, which has no
        `values`. Each call passes the `caches` that `Program.new_caches` makes.
        """
        name = self._name(name, "attention")
        spec = _abi.AttentionSpec(
            name=encode(name),
            queries=self._number(queries),
            keys=self._number(keys),
            values=self._number(values),
            slots=self._number(slots),
            heads=check_size("heads", heads),
            key_heads=check_size("key_heads", key_heads),
            scale=check_scale(scale),
            window=0 if window is None else check_size("window", window),
            sinks=self._weight(f"{name}/sinks", sinks, 1),
            latent_weight=self._weight(f"{name}/latent_weight", latent_weight, 2),
            precision=precision_code(precision, latent_weight),
        )
        spec.cache = self._tensor(
            f"{name}/cache", role=Role.OUTPUT, dtype=Dtype.ANY_DTYPE, rows=key_heads
        )
        result = self._value(self._call("attention", spec))
        sizes = keys.columns // key_heads, values.columns // key_heads if values else 0
        self._caches[spec.cache] = CacheForm(key_heads, *sizes)
        return result
