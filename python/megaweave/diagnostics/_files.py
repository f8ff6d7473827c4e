"""Reading and writing the tools' files. A fault in one is a ValueError that names it."""

from __future__ import annotations

import contextlib
import gzip
import importlib
import json
import os
import reprlib
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from megaweave import _memory
from megaweave._errors import Error

_T = TypeVar("_T")

# What a byte of a trace takes once it is parsed, and what a list or an object takes at most.
_PARSED_GROWTH = 8
_CONTAINER_BYTES = 200

# Integers have 64 bits. No statistic or time is beyond the range of float32.
_LARGEST = {int: 1 << 64, float: 1e39}


def require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise Error(
            f"reading a dump's values needs {name}: install megaweave with its extra [diagnostics]"
        ) from None


class Damage(Exception):
    """What is wrong, for `blaming` to attach to a file."""


@contextlib.contextmanager
def blaming(name: object) -> Iterator[None]:
    try:
        yield
    except Damage as damage:
        raise ValueError(f"{name} is damaged: {damage}") from None


def _excerpt(record: object) -> str:
    return reprlib.repr(record)[:120]


def get(record: object, key: str, kind: type[_T]) -> _T:
    value = record.get(key) if isinstance(record, dict) else None
    # Tools that rewrite JSON do not keep 1.0 and 1 apart.
    if kind is float and isinstance(value, int) and abs(value) < 1 << 1000:
        value = float(value)
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not kind or not isinstance(value, kind):
        raise Damage(f'"{key}" is missing or no {kind.__name__} in {_excerpt(record)}')
    if isinstance(value, (int, float)) and not abs(value) <= _LARGEST.get(kind, 1):
        raise Damage(f'"{key}" is out of range in {_excerpt(record)}')
    return value


def get_or_none(record: dict[str, Any], key: str, kind: type[_T]) -> _T | None:
    return None if record.get(key) is None else get(record, key, kind)


def get_time(record: object, key: str) -> float:
    """In microseconds, of which the nanoseconds fit 64 bits."""
    if abs(value := get(record, key, float)) > 2**63 / 1000:
        raise Damage(f'"{key}" is {value} microseconds')
    return value


def check_version(record: object, newest: int, name: object) -> int:
    version = get(record, "version", int)
    if not 1 <= version <= newest:
        raise ValueError(f"{name} has format version {version}, and this reads up to {newest}")
    return version


def load(path: Path) -> Any:
    """JSON in any Unicode encoding, gzipped or not."""
    with path.open("rb") as file:
        try:
            stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = _memory.read(stream, path, _PARSED_GROWTH)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is damaged, or not JSON: {error}") from None
    _memory.check(_CONTAINER_BYTES * (data.count(b"{") + data.count(b"[")), path)
    try:
        return json.loads(data, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or not JSON: {error}") from None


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
