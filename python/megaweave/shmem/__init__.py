"""One-sided communication between processes, on tensors in a symmetric heap.

with Group.from_environment() as group:
    inbox = group.zeros(1024)
    ready = group.zeros(1, dtype=torch.int64)
    group.put_signal(inbox, data, ready, 1, (group.rank + 1) % group.size)
    group.wait(ready, "==", 1)
"""

from megaweave.shmem._bindings import transports, unique_id
from megaweave.shmem._group import Allocation, Group, State

__all__ = ["Allocation", "Group", "State", "transports", "unique_id"]
