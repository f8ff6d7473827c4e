"""How Ctrl-C reaches a thread that waits in the native library.

The library polls HOOK, which runs Python's signal handlers. If one raises, the hook asks the
library to stop, and `reraise` raises that exception once the call has returned.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator

_caught: list[BaseException] = []


def _watch() -> Iterator[int]:
    # A pending signal raises as soon as any Python code runs, and on entry to a function that is
    # before its first `try`. A generator can be resumed in the middle of one.
    answers = [0]
    while True:
        try:
            while True:
                yield answers.pop()
                answers.append(0)
                ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            return
        except BaseException as error:
            _caught[:] = [error]
            answers = [1]


# By thread. Only the main one runs signal handlers, and a generator serves one thread at a time.
_watchers: dict[int | None, Iterator[int]] = collections.defaultdict(
    functools.partial(itertools.repeat, 0)
)


def _arm() -> None:
    watcher = _watch()
    next(watcher)
    # A handler may itself wait in the library, and so poll the hook from inside the generator.
    running = iter(functools.partial(getattr, watcher, "gi_running"), None)
    answers = map(next, map((watcher, itertools.repeat(0)).__getitem__, running))
    # A second signal can end the generator while it handles the first.
    _watchers[threading.main_thread().ident] = itertools.chain(answers, itertools.repeat(1))


@contextlib.contextmanager
def when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Inside, this thread's calls fail once `is_cancelled`. It is not for the main thread."""
    _watchers[threading.get_ident()] = map(int, iter(is_cancelled, None))
    try:
        yield
    finally:
        _watchers.pop(threading.get_ident(), None)


def reraise() -> None:
    """Raises what a signal handler raised during this thread's last call, if anything."""
    if threading.current_thread() is threading.main_thread():
        _arm()
        if _caught:
            raise _caught.pop()


_arm()
os.register_at_fork(after_in_child=_watchers.clear)
os.register_at_fork(after_in_child=_arm)

# Built from C callables alone, so that no Python frame is entered on the way to the generator.
_answers = map(next, map(_watchers.__getitem__, iter(threading.get_ident, None)))
_callback = ctypes.CFUNCTYPE(ctypes.c_int)(_answers.__next__)
# Threads that outlive the interpreter's modules may still call it.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_callback))

HOOK: int = ctypes.cast(_callback, ctypes.c_void_p).value or 0
