"""Locks that a forked child finds open, although a thread of its parent may have held them."""

import os
import threading
import weakref

_owners: weakref.WeakSet["Locked"] = weakref.WeakSet()


class Locked:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        _owners.add(self)


def _renew() -> None:
    for owner in _owners:
        owner._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
