"""The machine's NUMA nodes, and each rank's processors, as mwrun shares them out."""

import contextlib
import ctypes
import os

from megaweave import _loader


def count_nodes() -> int:
    return int(_loader.library().mw_numa_nodes())


def cpus_of(rank: int, ranks: int) -> set[int]:
    numbers = (ctypes.c_int * len(os.sched_getaffinity(0)))()
    count = _loader.library().mw_cpus_of_rank(rank, ranks, numbers, len(numbers))
    return set(numbers[:count])


def move_to(cpus: set[int]) -> None:
    """All threads. The pages that they touch first then lie on the nodes of those processors."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
