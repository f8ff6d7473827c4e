"""The ctypes binding has the layouts and the constants of the headers."""

import ctypes
import enum
import subprocess
from pathlib import Path

from megaweave import _abi

INCLUDE = Path(__file__).parents[3] / "include"
ENUMS = {"Role": "MW_ROLE_"}
TUPLES = {
    "ACTIVATIONS": "MW_",
    "LAYOUTS": "MW_LAYOUT_",
    "SCORINGS": "MW_SCORING_",
    "GROUP_SCORES": "MW_GROUP_",
    "NORMALIZATIONS": "MW_NORMALIZE_",
}


def claims():
    yield f"MW_SLICE_GRAIN == {_abi.SLICE_GRAIN}"
    yield f"MW_CACHE_PAGE == {_abi.CACHE_PAGE}"
    for kind in _abi.STRUCTS:
        name = kind.__name__
        yield f"sizeof({name}) == {ctypes.sizeof(kind)}"
        for field, inner in kind._fields_:
            member = f"(({name} *)0)->{field.removesuffix('_')}"
            yield f"offsetof({name}, {field.removesuffix('_')}) == {getattr(kind, field).offset}"
            yield f"sizeof({member}) == {ctypes.sizeof(inner)}"
            is_real = inner in (ctypes.c_float, ctypes.c_double)
            yield f"_Generic({member}, float: 1, double: 1, default: 0) == {int(is_real)}"
    for name, value in vars(_abi).items():
        if isinstance(value, enum.EnumMeta):
            yield from (f"{ENUMS.get(name, 'MW_')}{each.name} == {each.value}" for each in value)
    for name, prefix in TUPLES.items():
        yield from (f"{prefix}{each.upper()} == {i}" for i, each in enumerate(getattr(_abi, name)))


def test_every_struct_and_constant_matches_its_header(tmp_path):
    lines = [f'_Static_assert({claim}, "");' for claim in claims()]
    assert len(lines) > 500
    (tmp_path / "abi.c").write_text("\n".join(["#include <megaweave/megaweave.h>", *lines]))
    command = ["cc", "-std=c11", "-fsyntax-only", f"-I{INCLUDE}", tmp_path / "abi.c"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_a_packer_gives_the_bytes_of_its_struct():
    packer = _abi.packer(_abi.GateInputs, "x_stride weight.stride logit_bias bias_vl image_mask")
    expected = _abi.GateInputs(tokens=3, x=64, dtype=1, weight=(128, 2), bias=256)
    assert packer.pack(packer.size, 3, 64, 1, 128, 2, 256) == bytes(expected)
