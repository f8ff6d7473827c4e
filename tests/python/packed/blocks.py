"""Random packed weights, and their values by an oracle that is not Megaweave."""

import gguf
import numpy as np
import torch

from megaweave import PackedTensor

# Where each of ggml's blocks has its float16 scales.
GGML = {
    "q8_0": [0],
    "q4_0": [0],
    "q5_0": [0],
    "q5_1": [0, 2],
    "q2_k": [80, 82],
    "q3_k": [108],
    "q4_k": [0, 2],
    "q5_k": [0, 2],
    "q6_k": [208],
    "iq4_nl": [0],
    "iq4_xs": [0],
    "mxfp4": [],
}
FORMATS = [*GGML, "fp4", "int4", "fp8"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def kind_of(name):
    return gguf.GGMLQuantizationType[name.upper()]


def decode_ggml(name, blocks):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), kind_of(name)))


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def nibbles(codes):
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2).long()


def spread(scales, block, shape):
    wide = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return wide[..., : shape[-2], : shape[-1]]


def random_packed(name, *shape, wild=False, block=None, dtype=torch.bfloat16):
    """The tensor and its values. `wild` scales have any bits, and the others give values near 1."""
    *leading, rows, columns = shape
    if name in GGML:
        elements, size = gguf.GGML_QUANT_SIZES[kind_of(name)]
        blocks = random_bytes(*leading, rows, columns // elements, size)
        if name == "mxfp4":
            blocks[..., 0] = blocks[..., 0] % 255 if wild else blocks[..., 0] % 4 + 122
        largest = 4000 if name in ("q6_k", "iq4_xs", "q5_k") else 500 if elements > 32 else 60
        for at in () if wild else GGML[name]:
            scales = (torch.randn(*blocks.shape[:-1], 1) / largest).half()
            blocks[..., at : at + 2] = scales.view(torch.uint8)
        return PackedTensor(name, blocks.flatten(-2)), decode_ggml(name, blocks.flatten(-2))
    block = block or ((128, 128) if name == "fp8" else (1, 32))
    grid = (*leading, -(-rows // block[0]), -(-columns // block[1]))
    codes = random_bytes(*leading, rows, columns if name == "fp8" else columns // 2)
    scales = (torch.randn(grid) * (torch.randn(grid).mul(20).exp2() if wild else 0.1)).to(dtype)
    if name == "fp8":
        codes = codes if wild else codes & 0xBF
        values = codes.view(torch.float8_e4m3fn).float()
    elif name == "int4":
        values = nibbles(codes) - 8.0
    else:
        scales = random_bytes(*grid) if wild else random_bytes(*grid) % 4 + 122
        scales, values = scales.view(torch.float8_e8m0fnu), E2M1[nibbles(codes)]
    packed = PackedTensor("mxfp4" if name == "fp4" else name, codes, scales, block)
    return packed, values * spread(scales, block, shape)


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())
