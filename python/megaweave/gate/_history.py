"""Gives a pass that checkpointing recomputes the selection biases that it first had.

Balancing may have updated them since, and the gradient would then be that of other experts than
made the output. Checkpointing does not say which pass it repeats. But it does so inside an autograd
node, and nodes are numbered as they are made, so each pass notes the next number.
"""

import collections
import ctypes
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from megaweave._errors import Error
from megaweave._launch import FLOATS
from megaweave.gate._operands import MW_GATE_INPUTS
from megaweave.gate._options import Options

_MAX_PASSES = 256
_BIASES = slice(-3, -1)  # Among the fields of an mw_gate_inputs.
_ITEM_BYTES = {code: dtype.itemsize for dtype, code in FLOATS.items()}

_has_forward_ad = torch._C._is_fwd_grad_enabled
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_running_node = torch._C._current_autograd_node


class _Pass(NamedTuple):
    next_node: int
    # Whether it ran inside the forward of an autograd Function, which turns forward AD off.
    is_inner: bool
    saves: bool
    # A hash of some of its tokens.
    mark: int
    biases: tuple[bytes, ...]


def _repeated(passes: list[_Pass], node: Any) -> _Pass | None:
    """A reentrant checkpoint is a node that was made before its passes. Any other is recomputed
    for a node that came after them."""
    number = node._sequence_nr()
    earlier = [each for each in passes if each.next_node <= number]
    if len(earlier) < len(passes):
        later = next(each for each in passes if each.next_node > number)
        is_in_node = later.is_inner and (later.next_node == number + 1 or not later.saves)
        if is_in_node and isinstance(node, BackwardCFunction):
            return later
    return earlier[-1] if earlier else None


def _lost() -> Error:
    return Error(
        "a gate's selection bias has changed, and Megaweave cannot tell which value it had in the "
        "checkpointed pass that is being recomputed. Update it after the backward pass"
    )


class History:
    """The latest passes of one gate that may be recomputed."""

    def __init__(self, options: Options) -> None:
        self._hidden, self._bias_bytes = options.hidden_size, 4 * options.num_experts
        self._passes: collections.deque[_Pass] = collections.deque(maxlen=_MAX_PASSES)
        # The `next_node` of the latest pass that found other biases than the one before it.
        self._changed_at: int | None = None
        self._last_recall: tuple[Any, ...] = ()

    def settle(self, inputs: bytes, saves: bool, kept: list[Any]) -> bytes:
        """The mw_gate_inputs to run with. What it points to goes to `kept`."""
        is_inner, node = not _has_forward_ad(), _running_node()
        if node is None and not is_inner and _saved_tensor_hooks(False) is None:
            return inputs
        if torch.is_inference_mode_enabled():
            return inputs
        fields = list(MW_GATE_INPUTS.unpack(inputs))
        next_node = torch._C._autograd._get_sequence_nr()
        mark = self._mark(*fields[1:5])
        biases = tuple(
            ctypes.string_at(at, self._bias_bytes) if at else b"" for at in fields[_BIASES]
        )
        if self._passes and biases == self._passes[-1].biases:
            biases = self._passes[-1].biases
        elif self._passes:
            self._changed_at = next_node
        if node is not None and self._changed_at is not None:
            biases = self._recall(node, mark, saves, biases)
            copies = [ctypes.create_string_buffer(each) if each else None for each in biases]
            kept += copies
            fields[_BIASES] = [0 if each is None else ctypes.addressof(each) for each in copies]
            inputs = MW_GATE_INPUTS.pack(*fields)
        # A recomputation holds the first pass of any checkpoint that is nested in it.
        self._passes.append(_Pass(next_node, is_inner, saves, mark, biases))
        return inputs

    def _mark(self, tokens: int, address: int, stride: int, dtype: int) -> int:
        size = _ITEM_BYTES[dtype]
        rows = (0, tokens // 2, tokens - 1) if tokens else ()
        starts = (address + row * (stride or self._hidden) * size for row in rows)
        return hash((tokens, *(ctypes.string_at(at, self._hidden * size) for at in starts)))

    def _recall(
        self, node: Any, mark: int, saves: bool, now: tuple[bytes, ...]
    ) -> tuple[bytes, ...]:
        passes, number = list(self._passes), node._sequence_nr()
        if len(passes) == _MAX_PASSES and number + 1 < passes[0].next_node:
            if self._changed_at is not None and self._changed_at > number + 1:
                raise _lost()
            return now
        alike = [each for each in passes if each.mark == mark]
        first = _repeated(alike or passes, node)
        if first is None:
            return now
        # The hooks tell the recomputations of nested checkpoints apart.
        hooks = getattr((_saved_tensor_hooks(False) or [None])[0], "__qualname__", None)
        recall = (torch._C._current_graph_task_id(), number, saves, hooks, first)
        # One checkpoint has given the gate the same tokens twice.
        is_doubtful = recall == self._last_recall and len({each.biases for each in alike}) > 1
        self._last_recall = recall
        if is_doubtful or not (alike or first.biases == now):
            raise _lost()
        return first.biases
