"""Finds the parts of a GGUF file, and gives its metadata and its tensors where they lie."""

import math
import mmap
import os
import re
import struct
from typing import Any

import gguf
import numpy as np
import torch
from transformers.utils.hub import cached_file

from ...packed._piece import Piece, traits_of

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)")
_HUB_OPTIONS = "cache_dir force_download local_files_only proxies revision subfolder token"
# Python 3.11 has no name for it. Without it, a file larger than memory is refused.
_MAP_NORESERVE = 0x4000


class _Reader(gguf.GGUFReader):
    """The library's own way takes seconds and a gigabyte for a vocabulary, and its errors do not
    name the tensor."""

    def __init__(self, path: str) -> None:
        self.arrays: dict[int, list[Any]] = {}
        super().__init__(path)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(count):
                start, at = at + 8, at + 8 + struct.unpack_from("<Q", data, at)[0]
                items.append(str(data[start:at], "utf-8"))
        else:
            values = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, at)
            items, at = values.tolist(), at + values.nbytes
        self.arrays[len(self.fields)] = items
        return at - orig_offs, [self.data[orig_offs:at]], [], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.entries = fields

    def metadata(self) -> dict[str, Any]:
        return {
            name: self.arrays[index] if index in self.arrays else field.contents()
            for index, (name, field) in enumerate(self.fields.items())
        }


def _read_header(path: str) -> tuple[_Reader, dict[str, Any]]:
    with open(path, "rb") as file:
        start = file.read(8)
    if start[:4] != b"GGUF":
        raise ValueError(f"{path} is no GGUF file: it begins with {start!r}")
    if start[4:6] == b"\0\0":
        raise ValueError(f"{path} is for big-endian machines")
    try:
        reader = _Reader(path)
        return reader, reader.metadata()
    except (LookupError, OverflowError, ValueError, struct.error) as error:
        raise ValueError(f"the header of {path} is damaged or cut short: {error}") from None


def _piece(entry: gguf.ReaderField, data: torch.Tensor) -> Piece:
    sizes, code, offset = entry.parts[3].tolist(), int(entry.parts[4][0]), int(entry.parts[5][0])
    names = {kind.value: kind.name.lower() for kind in gguf.GGMLQuantizationType}
    name = names.get(code, f"type {code}")
    traits = traits_of(name)
    if not 1 <= len(sizes) <= 3 or 0 in sizes or sizes[0] % traits.block:
        raise ValueError(f"its shape {sizes[::-1]} is no vector or matrices of whole {name} blocks")
    shape = [*(sizes[:0:-1] or [1]), sizes[0] // traits.block * traits.block_bytes]
    if (missing := offset + math.prod(shape) - len(data)) > 0:
        raise ValueError(
            f"it ends {missing} bytes past the end of the file, which may be cut short"
        )
    return Piece.checked(name, data[offset : offset + math.prod(shape)].view(shape), None, None)


def _locate(source: Any, options: dict[str, Any]) -> list[str]:
    """Takes the options that say where it is."""
    hub = {name: options.pop(name) for name in _HUB_OPTIONS.split() if name in options}
    name = options.pop("gguf_file", None)
    is_local = name is None
    name = os.fspath(source if is_local else name)
    names = [name]
    if match := _PART.fullmatch(name):
        count = int(match[2])
        names = [f"{match[1]}-{i + 1:05}-of-{count:05}{match[3]}" for i in range(count)] or names
    return names if is_local else [str(cached_file(source, each, **hub)) for each in names]


class File:
    """A vector is a matrix of one row here. Nothing is read of a tensor until it is used."""

    def __init__(self, source: Any, options: dict[str, Any]) -> None:
        inner = options.get("gguf_file")
        self.name = f"{source}:{inner}" if inner else os.path.abspath(source)
        self.paths = _locate(source, options)
        self.path = self.paths[0]
        self._first, self.metadata = _read_header(self.path)

    def tensors(self) -> dict[str, Piece]:
        found: dict[str, Piece] = {}
        if (count := self.metadata.get("split.count") or 1) != len(self.paths):
            raise ValueError(
                f"{self.path} is one of {count} parts, whose names must end as in "
                f"-00001-of-{count:05}.gguf"
            )
        for index, path in enumerate(self.paths):
            reader, own = _read_header(path) if index else (self._first, self.metadata)
            if own.get("split.no", 0) != index:
                raise ValueError(f"{path} is not part {index + 1} of its model")
            with open(path, "rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            data = torch.frombuffer(mapping, dtype=torch.uint8)[int(reader.data_offset) :]
            for entry in reader.entries:
                try:
                    if entry.name in found:
                        raise ValueError("it is there twice")
                    found[entry.name] = _piece(entry, data)
                except ValueError as error:
                    raise ValueError(f"{path}: tensor {entry.name}: {error}") from None
        return found
