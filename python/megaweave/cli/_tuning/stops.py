"""Lets a run that is told to stop finish its step and save it."""

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast


class _Output:
    """A stream that may fail, as when Ctrl-C ends `tee`. That counts as a stop."""

    def __init__(self, stream: TextIO, stops: list[int]) -> None:
        self._stream, self._stops = stream, stops
        self._error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            self._error = error
            self._stops.append(signal.SIGPIPE)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def finish(self) -> None:
        """Reports a failure now, unless it was only that the reader left."""
        self.flush()
        if self._error and self._error.errno not in (errno.EPIPE, errno.EIO):
            raise OSError(f"cannot write to {self._stream.name}: {self._error.strerror}")


@contextlib.contextmanager
def deferring_stops() -> Iterator[list[int]]:
    """Inside, a first Ctrl-C, SIGTERM, a hangup and a failed output are only added to the list."""
    stops: list[int] = []
    # torchrun passes a second Ctrl-C on as SIGTERM.
    second = signal.SIGTERM if "TORCHELASTIC_RUN_ID" in os.environ else signal.SIGINT

    def note(number: int, _: object) -> None:
        if signal.SIGINT in stops and number in (signal.SIGINT, second):
            raise KeyboardInterrupt
        stops.append(number)

    with contextlib.ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, note))
        out, err = _Output(sys.stdout, stops), _Output(sys.stderr, stops)
        restore.enter_context(contextlib.redirect_stdout(cast("TextIO", out)))
        restore.enter_context(contextlib.redirect_stderr(cast("TextIO", err)))
        restore.callback(out.finish)
        restore.callback(err.finish)
        yield stops
