"""The package's exceptions."""


class Error(RuntimeError):
    """A failure of the runtime, or of another rank."""

    __module__ = "megaweave"
