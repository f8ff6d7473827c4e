"""The package's exceptions."""


class Error(RuntimeError):
    """A failure of the runtime, or of another rank.

    `status` is the library's mw_status, or None if the failure arose outside the library.
    """

    __module__ = "megaweave"

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class NativeComponentUnavailableError(Error):
    """The native library cannot be loaded.

    `code` is stable, and `path` is the file at fault. `expected` and `found` are the versions,
    architectures, checksums or paths that disagree, or None. The message holds all of these and
    the `remedy`.
    """

    __module__ = "megaweave"

    def __init__(
        self,
        code: str,
        path: str,
        problem: str,
        remedy: str,
        expected: str | None = None,
        found: str | None = None,
    ) -> None:
        difference = "" if expected is None else f" (expected {expected}, found {found})"
        super().__init__(f"[{code}] {path}: {problem}{difference}. {remedy}")
        self.code = code
        self.path = path
        self.remedy = remedy
        self.expected = expected
        self.found = found
        self._problem = problem

    def __reduce__(self) -> tuple[object, ...]:
        fields = (self.code, self.path, self._problem, self.remedy, self.expected, self.found)
        return type(self), fields
