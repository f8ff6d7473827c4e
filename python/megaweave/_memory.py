"""How much memory a reader of files may take. It needs no native library.

Beyond a cgroup's limit or the machine's memory there is no MemoryError, only a killed process.
"""

import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# Less than this is not worth reading the kernel's figures for.
_CHECKED_FROM = 4 << 20

# By controller: its mount, and the names of the limit, of the use, and of the use's file cache.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "{}_file"),
    "memory": (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_{}_file",
    ),
}


def _text(path: Path | str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path | str, key: str = "") -> int | None:
    found = re.search(rf"^{key}\s*(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else None


def _left_in_cgroups() -> Iterator[int]:
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", _text("/proc/self/cgroup"), re.M):
        mount, limit, use, cache = _CGROUPS[controller]
        for folder in (Path(mount, each) for each in (Path(path), *Path(path).parents)):
            if (most := _number(folder / limit)) is not None:
                keys = cache.format("active"), cache.format("inactive")
                cached = sum(_number(folder / "memory.stat", key) or 0 for key in keys)
                yield most - (_number(folder / use) or 0) + cached


def _left() -> Iterator[int]:
    yield from _left_in_cgroups()
    if (kibibytes := _number("/proc/meminfo", "MemAvailable:")) is not None:
        yield kibibytes << 10
    for kind, key in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - ((_number("/proc/self/status", key) or 0) << 10)


def available() -> int:
    return max(0, min(_left(), default=sys.maxsize))


def _too_large(name: object, left: int) -> ValueError:
    return ValueError(f"{name} is too large for the {left >> 20} MiB of memory that are available")


def check(size: int, name: object) -> None:
    """Raises ValueError unless `size` more bytes fit."""
    if size >= _CHECKED_FROM and size > (left := available()):
        raise _too_large(name, left)


def read(stream: IO[bytes], name: object, growth: int) -> bytes:
    """All of a stream, each byte of which will take `growth` bytes of memory. It stops early if
    they would not fit, however long the stream is."""
    chunks = [stream.read(_CHECKED_FROM // growth)]
    size, left = len(chunks[0]), None
    while chunk := stream.read(1 << 20):
        chunks.append(chunk)
        size, left = size + len(chunk), available() if left is None else left
        if size * growth > left:
            raise _too_large(name, left)
    return b"".join(chunks)
