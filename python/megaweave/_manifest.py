"""The description of the native library that cmake/write_manifest.cmake leaves beside it."""

import hashlib
import json
import os
import platform
from pathlib import Path
from typing import NamedTuple, TypeVar

from megaweave._errors import NativeComponentUnavailableError as Unavailable

FORMAT = 1
# The MW_INTERFACE_VERSION that this package's bindings are written for.
INTERFACE_VERSION = 2
REINSTALL = "Reinstall megaweave on this machine; in a checkout, run `make native`."

_T = TypeVar("_T")


class File(NamedTuple):
    """A shared library inside the package."""

    path: Path
    soname: str
    sha256: str

    def verify(self) -> None:
        """Raises unless the file is as it was built: loading a truncated one kills the process."""
        found = hashlib.sha256(_read(self.path, "file_missing")).hexdigest()
        if found != self.sha256:
            problem = "its SHA-256 has changed since it was built"
            raise Unavailable(
                "file_damaged", str(self.path), problem, REINSTALL, self.sha256, found
            )


class Variant(NamedTuple):
    """One build of the library."""

    name: str
    needs: tuple[str, ...]  # Sonames that the system must have for this variant to be chosen.
    dependencies: tuple[File, ...]  # In loading order.
    library: File
    switch: str = ""  # An environment variable that must be 1 for this variant to be chosen.


class Manifest(NamedTuple):
    path: Path
    version: str
    architecture: str
    variants: tuple[Variant, ...]  # The most preferred first.


def read(folder: Path) -> Manifest:
    """Reads the manifest in `folder`, and checks that it suits this package and machine."""
    path = folder / "manifest.json"
    data = _read(path, "manifest_missing")
    try:
        document = json.loads(data)
        # Nothing else may be looked at before the format is known.
        _agree(path, "manifest_format", "format", FORMAT, _field(document, "format", int))
        interface = _field(document, "interface_version", int)
        _agree(path, "version_mismatch", "interface version", INTERFACE_VERSION, interface)
        architecture = _field(document, "architecture", str)
        _agree(path, "architecture_mismatch", "architecture", platform.machine(), architecture)
        variants = tuple(_variant(folder, entry) for entry in _field(document, "variants", list))
        if not variants:
            raise ValueError("it lists no variant")
        return Manifest(path, _field(document, "version", str), architecture, variants)
    except (ValueError, RecursionError) as error:
        problem = f"it is not a valid manifest: {error}"
        raise Unavailable("manifest_invalid", str(path), problem, REINSTALL) from error


def _read(path: Path, code_if_missing: str) -> bytes:
    try:
        return path.read_bytes()
    except PermissionError as error:
        remedy = "Give this user permission to read it."
        raise Unavailable("file_unreadable", str(path), "permission is denied", remedy) from error
    except OSError as error:
        raise Unavailable(code_if_missing, str(path), f"{error.strerror}", REINSTALL) from error


def _agree(path: Path, code: str, what: str, expected: object, found: object) -> None:
    if found != expected:
        problem = f"it has the wrong {what}"
        raise Unavailable(code, str(path), problem, REINSTALL, str(expected), str(found))


def _field(entry: object, name: str, kind: type[_T], default: _T | None = None) -> _T:
    value = entry.get(name, default) if isinstance(entry, dict) else None
    if type(value) is not kind:
        raise ValueError(f"{name!r} is missing, or is not of type {kind.__name__}")
    return value


def _variant(folder: Path, entry: object) -> Variant:
    return Variant(
        name=_field(entry, "name", str),
        needs=tuple(_soname(name) for name in _field(entry, "needs", list)),
        dependencies=tuple(_file(folder, file) for file in _field(entry, "dependencies", list)),
        library=_file(folder, _field(entry, "library", dict)),
        switch=_field(entry, "switch", str, default=""),
    )


def _soname(name: object) -> str:
    if not isinstance(name, str) or not name or "/" in name or "\0" in name:
        raise ValueError(f"{name!r} is not a soname")
    return name


def _file(folder: Path, entry: object) -> File:
    name = _field(entry, "path", str)
    # Installers such as Bazel, Nix and uv can make every file a link into a store. There, the
    # package is also where the manifest really lies.
    homes = Path(os.path.realpath(folder)), Path(os.path.realpath(folder / "manifest.json")).parent
    path = Path(os.path.realpath(folder / name))
    if not any(path.is_relative_to(home) for home in homes):
        problem = f"the manifest's entry {name!r} leads out of {folder}"
        raise Unavailable("path_outside_package", str(path), problem, REINSTALL)
    return File(path, _soname(_field(entry, "soname", str)), _field(entry, "sha256", str))
