"""Which rows of a model's weights a rank holds, when each has a slice of every matrix."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from megaweave._workspace import Placement
from megaweave.sharding._slice import RowSlice, own_rows, scaled, slice_of


class Heads(NamedTuple):
    """A rank's share of attention. Queries are shared out in multiples of `grain`."""

    queries: range
    keys: range
    grain: int


def _counts(config: Any) -> tuple[int, int]:
    is_latent = hasattr(config, "kv_lora_rank")
    return config.num_attention_heads, 1 if is_latent else config.num_key_value_heads


def heads_of(config: Any, placement: Placement) -> Heads:
    """The most even cut in which each rank has whole heads of keys, or queries of only one."""
    heads, key_heads = _counts(config)
    group, ranks = heads // key_heads, placement.size

    def largest(grain: int) -> int:
        shares = [slice_of(heads, grain, rank, ranks) for rank in range(ranks)]
        fits = all(
            s.start // group == s[-1] // group or not (s.start % group or s.stop % group)
            for s in shares
        )
        return max(map(len, shares)) if fits else heads + 1

    grain = min((each for each in range(group, 0, -1) if not group % each), key=largest)
    queries = slice_of(heads, grain, placement.rank, ranks)
    return Heads(queries, range(queries.start // group, queries[-1] // group + 1), grain)


def _cut_experts(experts: Any, name: str, whole: Tensor, placement: Placement) -> RowSlice:
    axis = -1 if experts.is_transposed or whole.dim() == 2 else -2
    count = whole.shape[axis] // (2 if name.startswith("gate_up") else 1)
    rows = own_rows(count, placement)
    runs = [rows]
    if name.startswith("gate_up"):
        runs = [rows, scaled(rows, 1, count)] if experts.is_concatenated else [scaled(rows, 2)]
    return RowSlice.cut(whole, axis, runs, count)


def cut(config: Any, path: str, module: Any, whole: Tensor, placement: Placement) -> Tensor | None:
    """The slice of the parameter at `path`, unless all ranks hold it whole."""
    *_, owner, name = path.split(".")
    if owner == "experts":
        return _cut_experts(module, name, whole, placement)
    # OLMoE norms its queries and keys over all heads.
    by_heads = ("v_proj",) + (("q_proj", "k_proj") if config.model_type != "olmoe" else ())
    if name == "sinks" or owner in (*by_heads, "q_b_proj", "kv_b_proj"):
        is_key, own = owner in ("k_proj", "v_proj"), heads_of(config, placement)
        rows = scaled(own.keys if is_key else own.queries, len(whole) // _counts(config)[is_key])
        return RowSlice.cut(whole, 0, [rows], 0)
    if type(module) in (nn.Linear, nn.Embedding) and len(whole) > 1:
        return RowSlice.cut(whole, 0, [own_rows(len(whole), placement)], len(whole))
    return None
