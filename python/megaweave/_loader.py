"""Loads the native library at first use, and turns its statuses into exceptions."""

import contextlib
import ctypes
import os
from pathlib import Path
from typing import NamedTuple

from megaweave import _dl, _manifest
from megaweave._errors import Error
from megaweave._errors import NativeComponentUnavailableError as Unavailable
from megaweave._locks import Locked
from megaweave._manifest import INTERFACE_VERSION, REINSTALL, File, Manifest, Variant

_ERROR_ARGUMENT = 1
_ERROR_CANCELLED = 9


class Native(NamedTuple):
    """What was loaded, and why."""

    library: ctypes.CDLL
    manifest: Manifest
    variant: Variant
    passed_over: tuple[str, ...]  # Why each variant before this one was not chosen.
    reused: bool  # Something else had loaded the same file already.


_native: Native | None = None
_loading = Locked()


def library() -> ctypes.CDLL:
    """The library. Callers declare the argument and result types of the functions that they use."""
    return (_native or native()).library


def check(status: int) -> None:
    """Raises this thread's last error, unless `status` is MW_OK."""
    if status == 0:
        return
    message = library().mw_last_error().decode(errors="replace")
    if status == _ERROR_ARGUMENT:
        raise ValueError(message)
    if status == _ERROR_CANCELLED:
        from megaweave import _cancel

        _cancel.reraise()
    raise Error(message, status)


def native() -> Native:
    """Loads the package's library once. A failure is not kept, so the next call tries again."""
    global _native
    with _loading._lock:
        if _native is None:
            _native = load(_folder())
        return _native


def cuda_obstacle() -> str | None:
    """Why the loaded library is not the one with the CUDA back end, if it is not."""
    loaded = _native or native()
    if loaded.variant.name == "cuda":
        return None
    reasons = (reason for reason in loaded.passed_over if reason.startswith("cuda "))
    return next(reasons, "this package was built without it, which takes nvcc and MW_CUDA=ON")


def load(folder: Path) -> Native:
    """Loads what the manifest in `folder` describes. After a failure, none of it stays loaded."""
    manifest = _manifest.read(folder)
    with contextlib.ExitStack() as undo:
        variant, passed_over = _choose(manifest, undo)
        files = (*variant.dependencies, variant.library)
        for file in files:
            file.verify()
            _refuse_other_copy(file)
        reused = _dl.loaded_from(str(variant.library.path)) is not None
        opened = [_open(file, undo) for file in files]
        _check_versions(opened[-1], variant.library, manifest)
        undo.pop_all()
    return Native(opened[-1], manifest, variant, passed_over, reused)


def _folder() -> Path:
    import megaweave

    # An editable install spreads the package over the checkout and site-packages.
    folders = [Path(part, "_native").absolute() for part in megaweave.__path__]
    return next((folder for folder in folders if os.path.isdir(folder)), folders[0])


def _choose(manifest: Manifest, undo: contextlib.ExitStack) -> tuple[Variant, tuple[str, ...]]:
    reasons: list[str] = []
    for variant in manifest.variants:
        if variant.switch and os.environ.get(variant.switch) != "1":
            reasons.append(f"{variant.name} needs {variant.switch}=1 before Megaweave's first use")
            continue
        with contextlib.ExitStack() as attempt:
            try:
                for name in variant.needs:
                    attempt.callback(_dl.close, _dl.open_local(name))
            except OSError as error:
                reasons.append(f"{variant.name} needs {error}")
            else:
                undo.push(attempt.pop_all())
                return variant, tuple(reasons)
    problem = f"no variant suits this machine: {'; '.join(reasons)}"
    remedy = "Install what one of them needs, or build megaweave on this machine."
    raise Unavailable("no_variant", str(manifest.path), problem, remedy)


def _refuse_other_copy(file: File) -> None:
    # The linker gives each loaded file one name, whichever link or soname leads to it.
    other = _dl.loaded_from(file.soname)
    if other is not None and other != _dl.loaded_from(str(file.path)):
        problem = f"this process has already loaded another {file.soname}"
        remedy = (
            "Use one copy: load megaweave's before whatever brings the other, or take the other "
            "out of LD_PRELOAD."
        )
        raise Unavailable("other_copy", str(file.path), problem, remedy, str(file.path), other)


def _open(file: File, undo: contextlib.ExitStack) -> ctypes.CDLL:
    try:
        opened = _dl.open_local(str(file.path))
    except OSError as error:
        problem = f"the dynamic linker refused it: {error}"
        raise Unavailable("load_failed", str(file.path), problem, REINSTALL) from error
    undo.callback(_dl.close, opened)
    return opened


def _check_versions(opened: ctypes.CDLL, file: File, manifest: Manifest) -> None:
    try:
        opened.mw_version.restype = opened.mw_last_error.restype = ctypes.c_char_p
        version = opened.mw_version().decode(errors="replace")
        found = f"{version} with interface {opened.mw_interface_version()}"
    except AttributeError as error:
        problem = f"it is not Megaweave's library: {error}"
        raise Unavailable("load_failed", str(file.path), problem, REINSTALL) from error
    expected = f"{manifest.version} with interface {INTERFACE_VERSION}"
    if found != expected:
        problem = "it has the wrong version"
        raise Unavailable("version_mismatch", str(file.path), problem, REINSTALL, expected, found)
