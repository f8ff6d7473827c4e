"""Seeded mutations of a model's files: a load works, or names the cause."""

import collections
import json
import random
import re
import resource
import shutil
import struct
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from fused.subjects import stock
from fused.test_gguf import files  # noqa: F401
from hf.models import tokens
from megaweave import Error
from megaweave.hf import load, load_tokenizer
from packed.test_loading import CASES, write
from stress.modules import quick_or_full
from support import ranks

EXTREMES = (0, 1, 2, 31, 33, 255, 1 << 16, (1 << 31) - 1, (1 << 32) - 1, 1 << 40, (1 << 64) - 1)


def gguf_numbers(path):
    """Where its header has a number, and that number's bytes."""
    reader = gguf.GGUFReader(path)
    fields = [*reader.fields.values(), *(each.field for each in reader.tensors[:8])]
    parts = [part for field in fields for part in field.parts[:7] if part.itemsize > 1]
    start = reader.data.ctypes.data
    return [(part.ctypes.data - start, part.itemsize) for part in parts], reader.data_offset


def damage_gguf(data, choices, numbers, header):
    if (kind := choices.random()) < 0.1:
        return data[: choices.randrange(choices.choice((header, len(data))))]
    at, size = choices.choice(numbers) if kind < 0.8 else (choices.randrange(header), 1)
    value = choices.choice(EXTREMES) if size > 1 else choices.randrange(256)
    return data[:at] + struct.pack("<Q", value)[:size] + data[at + size :]


def damage_safetensors(data, choices):
    (size,) = struct.unpack_from("<Q", data)
    if (kind := choices.random()) < 0.1:
        return data[: choices.randrange(len(data))]
    if kind < 0.25:
        at = choices.randrange(8 + size)
        return data[:at] + choices.randbytes(1) + data[at + 1 :]
    header = json.loads(data[8 : 8 + size])
    name = choices.choice([key for key in header if "expert" in key or choices.random() < 0.3][1:])
    entry, shape = header[name], header[name]["shape"]
    # These leave a valid file, which only the model can refuse.
    if kind < 0.5:
        entry["shape"] = choices.choice((shape[::-1], [1, *shape], [torch.Size(shape).numel()]))
    elif kind < 0.7:
        alike = ("U8", "I8", "F8_E4M3", "F8_E5M2"), ("F16", "BF16", "I16"), ("F32", "I32")
        entry["dtype"] = choices.choice(next((g for g in alike if entry["dtype"] in g), ["F64"]))
    elif kind < 0.85:
        header[name + "x"] = header.pop(name)
    else:
        choices.choice((shape or [0], entry["data_offsets"]))[-1] = choices.choice(EXTREMES)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[8 + size :]


@torch.no_grad()
def try_all(rank, size, source, file, count):
    load(source)(tokens(1, 3))
    used = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), resource.RLIM_INFINITY))
    data, outcomes = file.read_bytes(), collections.Counter()
    layout = gguf_numbers(file) if file == source else None
    for seed in range(count):
        choices = random.Random(seed)
        # A new file, since the last model may still map the old one.
        file.unlink()
        file.write_bytes(
            damage_gguf(data, choices, *layout) if layout else damage_safetensors(data, choices)
        )
        try:
            if layout:
                load_tokenizer(source)("Warp")
            load(source)(tokens(1, 3))
            outcomes["works"] += 1
        except (ValueError, Error) as error:
            outcomes["refused" if len(str(error)) > 30 else f"{seed}: {error!r}"] += 1
        except Exception as error:
            outcomes[f"{seed}: {error!r:.300}"] += 1
    return outcomes


def test_a_missing_tensor_is_not_made_up(tmp_path):
    stock("olmoe").save_pretrained(tmp_path)
    state = load_file(file := tmp_path / "model.safetensors")
    del state["model.norm.weight"]
    save_file({key: value.clone() for key, value in state.items()}, file)
    with pytest.raises(ValueError, match=r"lacks 1 .* such as model\.norm\.weight"):
        load(tmp_path)


def check(source, file):
    with ranks.Ranks(1) as fresh:
        [outcomes] = fresh.run(try_all, source, file, quick_or_full(25, 400), timeout=1800)
    print(f"\n{dict(outcomes)}")
    assert outcomes["refused"] and outcomes.keys() <= {"works", "refused"}, "\n".join(outcomes)


@pytest.mark.parametrize("name", ["q8_0", "gpt_oss", "deepseek_v3"])
def test_gguf(files, name, tmp_path):  # noqa: F811
    file = Path(shutil.copy(files / f"{name}.gguf", tmp_path))
    check(file, file)


@pytest.mark.parametrize("family", CASES)
def test_safetensors(family, tmp_path):
    write(tmp_path, family)
    check(tmp_path, tmp_path / "model.safetensors")
