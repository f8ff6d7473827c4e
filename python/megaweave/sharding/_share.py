"""Which experts a rank holds, and the collective calls between the ranks that hold the others.

These calls go through the SHMEM group that the layers use. Unlike one of gloo's, a call there names
a rank that does something else, and leaves the group usable.
"""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from megaweave._errors import Error
from megaweave._workspace import Placement
from megaweave.shmem import Group

# The most that a rank receives in one round of a gather, unless one expert of each rank is more.
_ROUND_BYTES = 32 << 20
_SECONDS_BEFORE_WARNING = 20


class Share:
    """This rank's place among those over which `num_experts` are spread."""

    def __init__(self, num_experts: int, placement: Placement) -> None:
        self.num_experts = num_experts
        self.placement = placement
        self.experts = placement.share(num_experts)
        self.key = (num_experts, placement.rank, placement.size)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Share)
            and self.key == other.key
            and self.placement.group is other.placement.group
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        total, rank, size = self.key
        experts = self.experts
        return f"experts {experts.start}:{experts.stop} of {total}, as rank {rank} of {size}"

    def select(self, whole: Tensor) -> Tensor:
        return whole[self.experts.start : self.experts.stop]

    def _group(self) -> Group:
        if self.placement.group is None:
            raise Error(f"this shard holds {self}, and this process is no such rank")
        group = self.placement.workspace().group
        assert group is not None
        return group

    @contextlib.contextmanager
    def _collective(self, purpose: str) -> Iterator[Group]:
        try:
            yield self._group()
        except Error as error:
            error.args = (f"{_rule(purpose)}: {error}", *error.args[1:])
            raise

    def meet(self, purpose: str) -> None:
        """Returns once every rank has come. Rank 0 alone may keep the others at a barrier."""
        message = f"waiting: {_rule(purpose)}"
        reminder = threading.Timer(_SECONDS_BEFORE_WARNING, warnings.warn, [message])
        reminder.start()
        try:
            with self._collective(purpose) as group:
                group.all_gather(torch.empty(0, dtype=torch.uint8, device="cpu"))
        finally:
            reminder.cancel()

    def can_meet(self) -> bool:
        return self.placement.group is not None and not self._group().state().broken

    def gather(self, local: Tensor, purpose: str, keep: bool = True) -> Tensor:
        """All ranks' experts. A rank that does not `keep` them gets a tensor without memory."""
        total, _, size = self.key
        device = local.device if keep else "meta"
        whole = torch.empty(total, *local.shape[1:], dtype=local.dtype, device=device)
        most = math.ceil(total / size)
        step = max(1, _ROUND_BYTES // max(1, size * whole[0].nbytes))
        with self._collective(purpose) as group:
            for first in range(0, most, step):
                part = local[first : first + step].detach()
                padded = part.new_zeros(min(step, most - first), *part.shape[1:], device="cpu")
                padded[: len(part)] = part
                for rank, received in enumerate(group.all_gather(padded)):
                    place = whole[rank * total // size : (rank + 1) * total // size][first:][:step]
                    place.copy_(received[: len(place)])
        return whole

    def all_gather(self, value: Tensor, purpose: str) -> Tensor:
        """Each rank's `value`, stacked."""
        with self._collective(purpose) as group:
            return group.all_gather(value.detach().cpu().contiguous()).to(value.device)

    def all_gather_text(self, text: str, purpose: str) -> list[str]:
        own = torch.tensor(list(text.encode(errors="replace")), dtype=torch.uint8, device="cpu")
        lengths = self.all_gather(torch.tensor(len(own), device="cpu"), purpose).tolist()
        rows = self.all_gather(torch.nn.functional.pad(own, (0, max(lengths) - len(own))), purpose)
        return [bytes(row[:n]).decode() for row, n in zip(rows.tolist(), lengths, strict=True)]


def _rule(purpose: str) -> str:
    return f"the experts are sharded, so every rank must take part in {purpose}"
