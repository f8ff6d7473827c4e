"""The packed weights of a quantised safetensors checkpoint, under the names of their floats."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..packed._piece import Piece

# The ending of the codes' name, that of the scales', and what the weight's name ends in.
_NAMES = (
    ("_blocks", "_scales", ""),
    ("weight", "weight_scale_inv", "weight"),
    ("weight", "weight_scale", "weight"),
    ("weight", "scale", "weight"),
    ("weight_packed", "weight_scale", "weight"),
    ("_proj", "_proj_scale_inv", "_proj"),
)
_FORMATS = {
    torch.float8_e4m3fn: "fp8",
    torch.int32: "int4",
    torch.uint8: "mxfp4",
    torch.int8: "mxfp4",
}
# Scales of activations and of the cache, which are not rounded as those say.
_UNUSED = re.compile(r"\.(weight_shape|input_scale|activation_scale|[qkv]_scale)$")
_UNKNOWN = re.compile(r"\.weight_(zero_point|g_idx|global_scale|scale_2)$")


def check_scheme(scheme: dict[str, Any]) -> None:
    """Refuses a `quantization_config` whose weights would be read wrongly, or not at all."""
    method = scheme.get("quant_method")
    if method not in ("fp8", "mxfp4", "compressed-tensors"):
        raise ValueError(
            f"the checkpoint is quantised with {method}. Megaweave reads fp8, mxfp4 and "
            "compressed-tensors"
        )
    for extra in ("transform_config", "sparsity_config"):
        if scheme.get(extra) and scheme[extra].get("format") != "dense":
            raise ValueError(f"the checkpoint has a {extra}, which Megaweave does not apply")
    for group in (scheme.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if weights and (
            kind not in ("int4", "float4", "float8") or weights.get("symmetric") is False
        ):
            sign = "" if weights.get("symmetric", True) else "asymmetric "
            raise ValueError(
                f"the checkpoint has {sign}{kind} weights. Of compressed-tensors, Megaweave reads "
                "symmetric int4, MXFP4 and FP8"
            )


def _block(scheme: dict[str, Any], name: str, codes: Tensor, scales: Tensor) -> Any:
    """The one that the configuration names and the scales fit. Without one, the shapes tell."""
    inputs = codes.shape[-1] * codes.element_size() * (1 if name == "fp8" else 2)
    groups = [each.get("weights") or {} for each in (scheme.get("config_groups") or {}).values()]
    named = [scheme.get("weight_block_size"), *(each.get("block_structure") for each in groups)]
    named += [(1, each["group_size"]) for each in groups if (each.get("group_size") or 0) > 0]
    for outputs, width in filter(None, named):
        if scales.shape[-2:] == (-(-codes.shape[-2] // outputs), -(-inputs // width)):
            return outputs, width
    if name == "mxfp4" or scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return 1, 32
    if scales.shape[-1] == 1 and scales.shape[-2] in (1, codes.shape[-2]):
        return codes.shape[-2] // scales.shape[-2], inputs
    return next(filter(None, named), None)


@dataclasses.dataclass(frozen=True)
class Stored:
    """A weight that has not been read yet."""

    key: str
    codes: Any
    scales: Any
    scheme: dict[str, Any]

    def read(self, experts: slice | None = None) -> Piece:
        codes, scales = (each[experts or ...] for each in (self.codes, self.scales))
        if self.key.endswith("_blocks"):
            codes = codes.flatten(-2)
        if scales.dim() < 2:
            scales = scales.reshape(-1, 1)
        try:
            if codes.dtype not in _FORMATS or codes.dim() < 2:
                raise ValueError(f"it has scales, and is {codes.dtype} {list(codes.shape)}")
            name = _FORMATS[codes.dtype]
            return Piece.checked(name, codes, scales, _block(self.scheme, name, codes, scales))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.key}: {error}") from None

    def __getitem__(self, index: Any) -> Tensor:
        """For transformers' loader, if no module can take it packed."""
        return self.read().decode()[index]


def take_packed(checkpoint: dict[str, Any], scheme: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    """Removes them from `checkpoint`."""
    for key in list(checkpoint):
        if _UNKNOWN.search(key):
            raise ValueError(
                f"the checkpoint has {key}. Megaweave reads no zero points, reordered groups or "
                "NVFP4"
            )
        if _UNUSED.search(key):
            del checkpoint[key]
    for key in list(checkpoint):
        for codes, scales, weight in _NAMES:
            stem = key.removesuffix(codes)
            if stem != key and key in checkpoint and stem + scales in checkpoint:
                # A norm may have a weight and a scale too.
                if scales == "scale" and checkpoint[key].get_dtype() not in ("I8", "F8_E4M3"):
                    continue
                pair = checkpoint.pop(key), checkpoint.pop(stem + scales)
                yield stem + weight, Stored(key, *pair, scheme)
    for key, source in checkpoint.items():
        is_codes = hasattr(source, "get_dtype") and source.get_dtype() in ("F8_E4M3", "F8_E5M2")
        if is_codes or key.endswith(("_blocks", ".weight_packed")):
            raise ValueError(f"{key} is quantised, and the checkpoint lacks its scales")
