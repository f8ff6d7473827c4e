"""A call's ids, mask and positions, as the table of tokens that launches take."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _plain

Array = np.ndarray[Any, np.dtype[np.int64]]


class UnusualError(Exception):
    """The model's own code must deal with it. The message says what it is."""


class Tokens(NamedTuple):
    """Those that are computed, row after row. Slots count from the start of a token's sequence."""

    ids: Array
    positions: Array
    slots: Array  # [tokens, 3]: own, first, end
    sequences: Array
    kept: Array  # The tokens whose logits are wanted, in order.
    longest: int  # Of the sequences, without padding and with the cached tokens.


def _array(name: str, tensor: Any, batch: int, length: int) -> Any:
    is_usual = type(tensor) is Tensor and tensor.is_cpu and tensor.dim() == 2
    if not is_usual or tensor.shape[1] != length or len(tensor) not in (1, batch):
        raise UnusualError(f"its {name} is no plain tensor of shape [batch, length]")
    if not _plain.are_plain([tensor]):
        raise UnusualError("the call is traced, or runs under a dispatch mode")
    if name == "attention_mask":
        tensor = tensor.detach().bool() if tensor.is_floating_point() else tensor
    elif tensor.dtype not in (torch.int64, torch.int32):
        raise UnusualError(f"its {name} is {tensor.dtype}")
    array = tensor.numpy()
    return array if len(array) == batch else array.repeat(batch, 0)


def _unmasked(mask: Any, batch: int, total: int) -> tuple[Array, Array]:
    """Each sequence's first slot and its end, as columns."""
    seen = None if mask is None else _array("attention_mask", mask, batch, total)
    if seen is None or seen.all():
        return np.zeros((batch, 1), np.int64), np.full((batch, 1), total)
    seen = seen != 0
    counts = seen.sum(1, keepdims=True)
    first = np.where(counts, seen.argmax(1, keepdims=True), total)
    end = total - seen[:, ::-1].argmax(1, keepdims=True)
    if (end - first != counts).any():
        raise UnusualError("its attention_mask has gaps between tokens")
    return first, end


def _next_of_one(call: dict[str, Any], token: int, past: int) -> Tokens | None:
    """The usual step of decoding, in few of NumPy's calls: each is slow with cold caches."""
    mask, positions = call.get("attention_mask"), call.get("position_ids")
    if mask is not None and np.count_nonzero(_array("attention_mask", mask, 1, past + 1)) <= past:
        return None
    position = past if positions is None else _array("position_ids", positions, 1, 1).item()
    row = np.array([token, position, past, 0, past + 1, 0], np.int64)
    return Tokens(row[:1], row[1:2], row[None, 2:5], row[5:], row[5:], past + 1)


def read(call: dict[str, Any], past: int, has_cache: bool, vocabulary: int) -> Tokens:
    given, keep = call["input_ids"], call.get("logits_to_keep", 0)
    if not isinstance(given, Tensor) or given.dim() != 2:
        raise UnusualError("its input_ids is no tensor of shape [batch, length]")
    batch, length = given.shape
    if not batch * length:
        raise ValueError("the prompt has no tokens")
    if not isinstance(keep, int) or keep < 0:
        raise UnusualError("its logits_to_keep is no count")
    ids = _array("input_ids", given, batch, length)
    is_one = batch * length == 1 and 0 <= ids.item() < vocabulary
    if is_one and (tokens := _next_of_one(call, ids.item(), past)):
        return tokens
    ids = ids.astype(np.int64).ravel()
    if ids.view(np.uint64).max() >= vocabulary:
        wrong = ids[ids.view(np.uint64).argmax()]
        raise ValueError(f"token id {wrong} is outside the vocabulary of {vocabulary}")

    mask, positions = call.get("attention_mask"), call.get("position_ids")
    first, end = _unmasked(mask, batch, past + length)
    own = np.arange(past, past + length)
    if positions is None:
        positions = np.tile(own, batch)
    else:
        positions = _array("position_ids", positions, batch, length).astype(np.int64)
        if mask is None and not has_cache and (np.diff(positions) != 1).any():
            raise UnusualError("its position_ids pack several sequences into a row")
    slots = np.empty((batch, length, 3), np.int64)
    slots[..., 0], slots[..., 1] = own, first
    slots[..., 2] = np.maximum(np.minimum(own + 1, end), first)

    longest, sequences = int((end - first).max()), np.arange(batch).repeat(length)
    is_kept = np.tile(own >= (past + length - keep if keep else 0), batch)
    # Nothing sees padding on the left, so it is computed only for its logits.
    needed = is_kept | (own >= first).ravel()
    return Tokens(
        ids[needed],
        positions.ravel()[needed],
        slots.reshape(-1, 3)[needed],
        sequences[needed],
        is_kept[needed].nonzero()[0],
        longest,
    )
