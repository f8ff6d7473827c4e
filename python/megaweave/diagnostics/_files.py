"""Reading and writing the tools' files. A fault in one is a ValueError that names it."""

from __future__ import annotations

import contextlib
import gzip
import json
import math
import os
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

_T = TypeVar("_T")


class Damage(Exception):
    """What is wrong, for `blaming` to attach to a file."""


@contextlib.contextmanager
def blaming(name: object) -> Iterator[None]:
    try:
        yield
    except Damage as damage:
        raise ValueError(f"{name} is damaged: {damage}") from None


def get(record: object, key: str, kind: type[_T]) -> _T:
    value = record.get(key) if isinstance(record, dict) else None
    # Tools that rewrite JSON do not keep 1.0 and 1 apart.
    if kind is float and isinstance(value, int) and abs(value) < 1 << 1000:
        value = float(value)
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
        raise Damage(f'"{key}" is missing or no {kind.__name__} in {str(record)[:120]}')
    return value


def get_or_none(record: dict[str, Any], key: str, kind: type[_T]) -> _T | None:
    return None if record.get(key) is None else get(record, key, kind)


def check_version(record: object, newest: int, name: object) -> None:
    version = get(record, "version", int)
    if not 1 <= version <= newest:
        raise ValueError(f"{name} has format version {version}, and this reads up to {newest}")


def decode(data: bytes, name: object) -> Any:
    """JSON in any Unicode encoding, gzipped or not."""
    try:
        return json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data, strict=False)
    except (ValueError, OSError, EOFError, RecursionError, zlib.error) as error:
        raise ValueError(f"{name} is damaged, or not JSON: {error}") from None


def encode_path(path: str | os.PathLike[str]) -> bytes:
    name = os.fsencode(path)
    if not name or b"\0" in name:
        raise ValueError(f"{path!r} is not a path")
    return name


def write(path: Path, data: bytes) -> None:
    """Compresses if the name ends in .gz. A file keeps its old contents or gets all the new."""
    data = gzip.compress(data, 6) if path.suffix == ".gz" else data
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_bytes(data)
        return
    partial = path.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
