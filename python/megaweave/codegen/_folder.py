"""A generated folder: its metadata, what is stale or edited in it, and publishing it whole."""

import contextlib
import ctypes
import fcntl
import hashlib
import json
import os
import reprlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaweave import _memory

METADATA = "megaweave.json"
FORMAT = 1

_SIGNED = {"model_type": str, "model_class": str, "module": str, "inputs": dict, "files": dict}
# What a byte of a file takes at most, decoded and parsed.
_READ_GROWTH = 64
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def digest(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _signature(metadata: dict[str, Any]) -> str:
    return digest(json.dumps({key: metadata[key] for key in _SIGNED}, sort_keys=True))


def _read(path: Path) -> str:
    """Other line ends or a byte-order mark, as a checkout on Windows has them, are no edit."""
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    _memory.check(_READ_GROWTH * path.stat().st_size, path)
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


@dataclass(frozen=True)
class Draft:
    model_type: str
    model_class: str
    module: str
    # Digests and versions of all that the files depend on.
    inputs: dict[str, str]
    files: dict[str, str]

    @property
    def metadata(self) -> dict[str, Any]:
        signed = {**vars(self), "files": {name: digest(text) for name, text in self.files.items()}}
        return {"format": FORMAT, "signature": _signature(signed), **signed}


def read_metadata(folder: Path) -> dict[str, Any]:
    path = folder / METADATA
    if not path.is_file():
        raise ValueError(f"{folder} is not a generated folder: it has no {METADATA}")
    text = _read(path)
    try:
        metadata = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(metadata, dict) or "format" not in metadata:
        raise ValueError(f"{path} is damaged: it has no format version")
    if metadata["format"] != FORMAT:
        found = reprlib.repr(metadata["format"])
        raise ValueError(f"{path} has format {found}; this version reads {FORMAT}")
    complete = all(isinstance(metadata.get(key), kind) for key, kind in _SIGNED.items())
    complete = complete and all(
        isinstance(text, str) for key in ("inputs", "files") for text in metadata[key].values()
    )
    if not complete or metadata.get("signature") != _signature(metadata):
        raise ValueError(f"{path} was edited: its signature does not match its contents")
    if not metadata["module"].isidentifier() or any("/" in name for name in metadata["files"]):
        raise ValueError(f"{path} is damaged: it names a file outside its folder")
    return metadata


def _edited(folder: Path, *digests: dict[str, str]) -> list[str]:
    """Those of the first `digests` whose contents have none of them."""
    return [
        f"{folder / name} was edited"
        for name in digests[0]
        if (folder / name).exists()
        and digest(_read(folder / name)) not in [each.get(name) for each in digests]
    ]


def problems(folder: Path, draft: Draft) -> list[str]:
    """Why the folder is not what `draft` would write. Empty if it is."""
    try:
        metadata = read_metadata(folder)
        found = _edited(folder, metadata["files"])
    except ValueError as error:
        return [str(error)]
    found += [f"{folder / n} is missing" for n in metadata["files"] if not (folder / n).exists()]
    for name, now in draft.inputs.items():
        if (then := metadata["inputs"].get(name)) == now:
            continue
        change = f"the {name} has changed" if ":" in now else f"{name} was {then} and is now {now}"
        found.append(f"{folder} is stale: {change}")
    if not found and metadata["signature"] != draft.metadata["signature"]:
        found.append(f"{folder} is stale: its signature has changed")
    return found


@contextlib.contextmanager
def locked(folder: Path, mode: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Locks the parent, since the folder itself gets replaced. Some network file systems cannot."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            parent = os.open(folder.parent, os.O_RDONLY)
            stack.callback(os.close, parent)
            fcntl.flock(parent, mode)
        yield


def _replaceable(folder: Path, draft: Draft, force: bool) -> set[str]:
    """The files that may go. Raises if that would lose somebody's work."""
    names = {METADATA, *draft.files}
    if not folder.exists() or not any(folder.iterdir()):
        return names
    try:
        metadata = read_metadata(folder)
        # Another writer may be half done.
        edits = _edited(folder, metadata["files"], draft.metadata["files"])
        others = sorted(names - {METADATA, *metadata["files"]})
        edits += [f"{folder / n} was not generated" for n in others if (folder / n).exists()]
        names.update(metadata["files"])
    except ValueError as error:
        edits = [str(error)]
    if edits and not force:
        raise ValueError(f"{'; '.join(edits)}. Nothing was written. Use --force to overwrite")
    return names


def _exchange(new: Path, folder: Path, names: set[str]) -> None:
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and not exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE):
        return
    # The file system cannot swap two names, and may have no locks. While the folder was moved away,
    # another writer could take its name, and the user's own files would be lost.
    for name in sorted(names, key=lambda name: name == METADATA):
        if (new / name).exists():
            (new / name).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def publish(folder: Path, draft: Draft, force: bool) -> bool:
    """Returns False if the folder already holds the draft. Other files in it are kept."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder, fcntl.LOCK_EX):
        if not problems(folder, draft):
            return False
        replaced = _replaceable(folder, draft, force)
        if Path.cwd().is_relative_to(folder):
            raise ValueError(f"{folder} gets replaced as a whole, so run this from outside it")
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as staging:
            new = Path(staging, "new")
            exists = folder.exists()
            if exists:
                shutil.copytree(folder, new, symlinks=True, copy_function=_link_or_copy)
            new.mkdir(exist_ok=True)
            for name in replaced:
                (new / name).unlink(missing_ok=True)
            contents = {**draft.files, METADATA: json.dumps(draft.metadata, indent=2) + "\n"}
            for name, text in contents.items():
                with open(new / name, "x", encoding="utf-8") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
            try:
                _exchange(new, folder, replaced) if exists else new.rename(folder)
            except OSError:
                # Without a lock, a rank on another host may have been first.
                if problems(folder, draft):
                    raise
                return False
    return True
