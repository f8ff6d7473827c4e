"""Reading a dump. Only the tensors' values need NumPy and safetensors."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megaweave import _memory
from megaweave.diagnostics import _checksum, _files
from megaweave.diagnostics._files import Damage, blaming, get, get_or_none, require

if TYPE_CHECKING:
    from numpy.typing import NDArray

VERSION = 2
_CHECKSUMS = {1: _checksum.of_version_1, 2: _checksum.of}
_DTYPES = {
    "float32": ("F32", "<f4"),
    "bfloat16": ("BF16", "<u2"),
    "float16": ("F16", "<f2"),
    "int32": ("I32", "<i4"),
    "int64": ("I64", "<i8"),
    "byte": ("U8", "u1"),
}


class _File:
    """A launch's safetensors file, read when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._tensors: dict[str, Any] | None = None

    def forget(self) -> None:
        self._tensors = None

    def read(self, key: str, dtype: str, shape: tuple[int, int]) -> NDArray[Any]:
        numpy, safetensors = require("numpy"), require("safetensors")
        if self._tensors is None:
            # It copies the data, and ends the process if there is no memory for that.
            _memory.check(3 * self.path.stat().st_size, self.path)
            # Its loader for NumPy knows no bfloat16.
            try:
                self._tensors = dict(safetensors.deserialize(self.path.read_bytes()))
            except safetensors.SafetensorError as error:
                raise Damage(error) from None
        found = self._tensors.get(key)
        if not found or (found["dtype"], tuple(found["shape"])) != (_DTYPES[dtype][0], shape):
            raise Damage(f"it lacks {key!r}, as the manifest describes it")
        values: NDArray[Any] = numpy.frombuffer(found["data"], _DTYPES[dtype][1]).reshape(shape)
        return values


@dataclass(frozen=True, eq=False)
class DumpedTensor:
    """A rectangle of a tensor, of `shape` and from `origin` on.

    `stage` is None for an input of the launch, and `task` and `tile` are None at kernel level.
    `min`, `max` and `mean` are those of the finite values, and None if there are none.
    """

    rank: int
    step: int
    kernel: str
    label: str
    direction: str
    stage: str | None
    name: str
    io: str
    owner: str | None
    task: int | None
    tile: int | None
    auxiliary: bool
    dtype: str
    origin: tuple[int, int]
    shape: tuple[int, int]
    min: float | None
    max: float | None
    mean: float | None
    finite: int
    nan: int
    inf: int
    _stage_index: int = field(repr=False)
    _firsts: dict[str, tuple[int, int]] = field(repr=False)
    _checksum: int = field(repr=False)
    _version: int = field(repr=False)
    _key: str | None = field(repr=False)
    _file: _File | None = field(repr=False)

    def _stored(self) -> NDArray[Any] | None:
        if self._key is None or self._file is None:
            return None
        with blaming(self._file.path):
            values = self._file.read(self._key, self.dtype, self.shape)
            if _CHECKSUMS[self._version](values, self.origin) != self._checksum:
                raise Damage(f"{self._key!r} does not have the manifest's checksum")
        return values

    def _checksum_of(self, version: int) -> int | None:
        if version == self._version:
            return self._checksum
        values = self._stored()
        return None if values is None else _CHECKSUMS[version](values, self.origin)

    def values(self) -> NDArray[Any] | None:
        """A NumPy array, with bfloat16 widened to float32. None if it was over the size cap."""
        if (values := self._stored()) is None:
            return None
        if self.dtype == "bfloat16":
            widened: NDArray[Any] = (values.astype("<u4") << 16).view("<f4")
            return widened
        return values.copy()


@dataclass
class Launch:
    rank: int  # The process's.
    group_size: int
    step: int
    kernel: str
    label: str
    direction: str
    outcome: str
    level: str
    file: _File | None
    tensors: list[DumpedTensor] = field(default_factory=list)

    def title(self) -> str:
        label = f' "{self.label}"' if self.label else ""
        return f"step {self.step}, {self.kernel} {self.direction}{label}"


# One launch, on each rank that dumped it.
Call = list[Launch]


def _pair(record: object, key: str, least: int = 0) -> tuple[int, int]:
    items = [get({key: item}, key, int) for item in get(record, key, list)]
    if len(items) != 2 or not all(least <= n < 1 << 62 for n in items):
        raise Damage(f'"{key}" is {str(items)[:60]}')
    return items[0], items[1]


def _tensor(launch: Launch, entry: Any, version: int) -> DumpedTensor:
    finite, nan, inf = (get(entry, key, int) for key in ("finite", "nan", "inf"))
    least, most, mean = (get(entry, k, float) if finite else None for k in ("min", "max", "mean"))
    key, checksum = get_or_none(entry, "key", str), get(entry, "checksum", str)
    if get(entry, "dtype", str) not in _DTYPES or get(entry, "io", str) not in ("input", "output"):
        raise Damage(f"a tensor is an {entry.get('io')!r} of dtype {entry['dtype']!r}")
    if min(finite, nan, inf) < 0:
        raise Damage(f"tensor {key!r} has a negative count")
    if (
        not 0 < len(checksum) <= 16
        or set(checksum) - set("0123456789abcdef")
        or (key is not None and not (key and launch.file))
    ):
        raise Damage(f"tensor {key!r} lacks its checksum or its file")
    return DumpedTensor(
        launch.rank,
        launch.step,
        launch.kernel,
        launch.label,
        launch.direction,
        get_or_none(entry, "stage", str),
        get(entry, "name", str),
        entry["io"],
        get_or_none(entry, "owner", str),
        get_or_none(entry, "task", int),
        get_or_none(entry, "tile", int),
        get(entry, "auxiliary", bool),
        entry["dtype"],
        _pair(entry, "origin"),
        _pair(entry, "shape", 1),
        *(least, most, mean, finite, nan, inf),
        get(entry, "stage_index", int),
        {kind: _pair(entry, f"first_{kind}") for kind in ("nan", "inf") if entry[kind]},
        int(checksum, 16),
        version,
        key,
        launch.file,
    )


def _file(folder: Path, record: dict[str, Any]) -> _File | None:
    name = get_or_none(record, "file", str)
    if name is None:
        return None
    if "/" in name or "\0" in name:
        raise Damage(f"it names a file outside its folder, {name!r}")
    path, size = folder / name, get(record, "file_bytes", int)
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    if path.stat().st_size != size:
        raise ValueError(f"{path} is damaged: it has {path.stat().st_size} bytes, not {size}")
    return _File(path)


def _manifest(path: Path) -> tuple[str, list[Launch]]:
    document = _files.load(path)
    if not isinstance(document, dict) or document.get("format") != "megaweave dump":
        raise ValueError(f"{path} is not the manifest of a dump")
    with blaming(path):
        version = _files.check_version(document, VERSION, path)
        launches = []
        for record in get(document, "launches", list):
            launch = Launch(
                get(document, "rank", int),
                max(1, get(record, "ranks", int)),
                get(record, "step", int),
                get(record, "kernel", str),
                get(record, "label", str),
                get(record, "direction", str),
                get(record, "outcome", str),
                get(document, "level", str),
                _file(path.parent, record),
            )
            launch.tensors = [_tensor(launch, e, version) for e in get(record, "tensors", list)]
            launches.append(launch)
        return get(document, "session", str), launches


def _find(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "manifest.json").exists():
        return [path / "manifest.json"]
    windows = [each for each in path.glob("rank*-window*") if each.is_dir()]
    if not windows:
        raise ValueError(f"{path} holds no dump")
    return [window / "manifest.json" for window in sorted(windows)]


def read(path: Path) -> list[Call]:
    """In the order in which they ran. A rank's nth session belongs with the other ranks' nth."""
    sessions: dict[int, dict[str, list[Launch]]] = defaultdict(lambda: defaultdict(list))
    for session, launches in map(_manifest, _find(path)):
        for launch in launches:
            sessions[launch.rank][session].append(launch)
    calls: dict[tuple[int, int, str, str, int], Call] = defaultdict(list)
    for rank in sorted(sessions):
        for ordinal, session in enumerate(sorted(sessions[rank], key=lambda s: (len(s), s))):
            seen: Counter[tuple[int, str, str]] = Counter()
            for launch in sessions[rank][session]:
                key = launch.step, launch.kernel, launch.direction
                calls[(ordinal, *key, seen[key])].append(launch)
                seen[key] += 1
    return [calls[key] for key in sorted(calls, key=lambda key: key[:2])]


def by_operand(call: Call) -> dict[tuple[str | None, str, str], list[DumpedTensor]]:
    """The pieces of each stage's tensors, from the first stage to the last, less auxiliary ones."""
    found = defaultdict(list)
    tensors = [tensor for launch in call for tensor in launch.tensors if not tensor.auxiliary]
    for tensor in sorted(tensors, key=lambda tensor: (tensor._stage_index, tensor.io)):
        found[tensor.stage, tensor.io, tensor.name].append(tensor)
    return found


def by_origin(call: Call) -> dict[tuple[str | None, str, str], list[DumpedTensor]]:
    """The same, less the inputs that an earlier stage wrote. They add nothing, and a stage may
    declare more of them than was written."""
    found: dict[tuple[str | None, str, str], list[DumpedTensor]] = {}
    for (stage, io, name), pieces in by_operand(call).items():
        if io == "output" or not any(key[1:] == ("output", name) for key in found):
            found[stage, io, name] = pieces
    return found


def place(tensor: DumpedTensor) -> str:
    stage = "" if tensor.stage is None else f'stage "{tensor.stage}", '
    return f'{stage}{tensor.io} "{tensor.name}"'
