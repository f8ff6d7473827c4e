"""Which steps a session captures."""

import enum
import operator
from collections.abc import Callable


class ProfilerAction(enum.IntEnum):
    """What a session does in a step. It is mw_action."""

    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


def schedule(
    wait: int = 0, warmup: int = 0, active: int = 1, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps come cycles of `wait` idle steps, `warmup` steps that are not kept,
    and a window of `active` steps. There are `repeat` cycles, or with 0 no end of them."""
    numbers = [operator.index(n) for n in (wait, warmup, active, repeat, skip_first)]
    if min(numbers) < 0 or active < 1:
        raise ValueError(
            f"a schedule needs at least 1 active step, and no negative number; got {wait=}, "
            f"{warmup=}, {active=}, {repeat=}, {skip_first=}"
        )

    def action(step: int) -> ProfilerAction:
        cycle, place = divmod(step - skip_first, wait + warmup + active)
        if cycle < 0 or 0 < repeat <= cycle or place < wait:
            return ProfilerAction.NONE
        if place < wait + warmup:
            return ProfilerAction.WARMUP
        is_last = place == wait + warmup + active - 1
        return ProfilerAction.RECORD_AND_SAVE if is_last else ProfilerAction.RECORD

    return action
