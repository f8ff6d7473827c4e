"""Decoding, quantising, and a PackedTensor among PyTorch's operators."""

import copy
import io

import gguf
import pytest
import torch
from safetensors.torch import save
from torch import nn
from torch.testing import assert_close

from megaweave import PackedTensor
from megaweave.graph import Graph

from .blocks import FORMATS, GGML, error, kind_of, random_bytes, random_packed

pytestmark = pytest.mark.oldest


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", FORMATS)
def test_decoding_gives_the_oracles_bits(name):
    for shape in ((3, 37, 768), (1, 256), (2, 2, 16, 1280)):
        packed, values = random_packed(name, *shape, wild=True)
        assert packed.shape == shape
        found = packed.dequantize()
        same(found, values)
        # Only E2M1's negative zero is a plain one here, as in ggml.
        numbers = ~values.isnan() & ((values != 0) | (name != "fp4"))
        assert torch.equal(found[numbers].signbit(), values[numbers].signbit())


@pytest.mark.parametrize(
    ("name", "shape", "block", "dtype"),
    [
        ("fp8", (192, 576), (128, 128), torch.float32),
        ("fp8", (2, 576, 200), (128, 128), torch.float32),
        ("fp8", (45, 77), (1, 77), torch.float16),
        ("fp8", (45, 1100), (20, 16), torch.bfloat16),
        ("int4", (33, 1664), (1, 128), torch.float16),
        ("int4", (33, 70), (1, 32), torch.float32),
        ("fp4", (40, 2880), (1, 32), None),
    ],
)
def test_the_last_block_of_scales_may_be_short(name, shape, block, dtype):
    packed, values = random_packed(name, *shape, block=block, dtype=dtype)
    same(packed.dequantize(), values)
    matrix, x = packed[0] if packed.dim() == 3 else packed, torch.randn(5, shape[-1])
    expected = x.double() @ values.view(-1, *shape[-2:])[0].double().T
    assert error(x @ matrix.T, expected) < (1e-6 if name == "fp8" else 1e-2)


def test_the_ends_of_mxfp4s_scale():
    blocks = torch.full((2, 17), 0x22, dtype=torch.uint8)
    blocks[:, 0] = torch.tensor([0, 255])
    expected = torch.tensor([2.0**-127, torch.nan])[:, None].expand(2, 32)
    same(PackedTensor("mxfp4", blocks).dequantize(), expected)
    same(PackedTensor("mxfp4", blocks[:, None, 1:], blocks[:, :1]).dequantize(), expected)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantising_gives_ggmls_blocks(name, dtype):
    values = (torch.randn(3, 50, 96) * torch.randn(3, 50, 1).mul(3).exp2()).to(dtype)
    values[0, 0] = 0
    packed = PackedTensor.quantize(values.mT.contiguous().mT, name)
    expected = gguf.quants.quantize(values.float().numpy(), kind_of(name))
    assert (packed.format, packed.shape) == (name, values.shape)
    assert torch.equal(packed.blocks[:, 1:], torch.from_numpy(expected)[:, 1:])
    assert not packed.dequantize()[0, 0].any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PackedTensor("iq2_xs", random_bytes(2, 74)), 'no format "iq2_xs".* q4_k'),
        (lambda: PackedTensor("q4_k", random_bytes(2, 150)), "150 bytes are not whole q4_k"),
        (lambda: PackedTensor("q4_0", random_bytes(18)), r"must be \[..., N, bytes"),
        (lambda: PackedTensor("q4_0", torch.ones(2, 18)), "dtype torch.float32"),
        (lambda: PackedTensor("fp8", random_bytes(2, 18)), "fp8 needs scales"),
        (lambda: PackedTensor("q4_0", random_bytes(2, 18), torch.ones(2, 1)), "takes no scales"),
        (lambda: PackedTensor("fp8", random_bytes(192, 128), torch.ones(2, 1)), "pass block="),
        (lambda: PackedTensor("fp8", random_bytes(8, 64), torch.ones(3, 1), (4, 64)), "do not fit"),
        (lambda: PackedTensor("int4", random_bytes(8, 32), torch.ones(8, 4)), "multiple of 32"),
        (lambda: PackedTensor.quantize(torch.ones(2, 40), "q4_0"), "40 are not whole q4_0"),
        (lambda: PackedTensor.quantize(torch.ones(2, 256), "q4_k"), "q4_k cannot be made"),
        (lambda: PackedTensor.quantize(torch.ones(2, 32) / 0, "mxfp4"), "not finite"),
        (lambda: PackedTensor.quantize(torch.ones(2, 32) * 1e7, "q8_0"), "too large for q8_0"),
    ],
)
def test_mistakes_name_their_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("name", ["q4_k", "fp4", "fp8"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_linear_layers_and_embeddings_never_decode_it_whole(name, mode, monkeypatch):
    packed, values = random_packed(name, 200, 512)
    monkeypatch.setattr(PackedTensor, "dequantize", None)
    linear, table = nn.Linear(512, 200), nn.Embedding(200, 512)
    linear.weight = table.weight = nn.Parameter(packed, requires_grad=False)
    ids = torch.randint(200, (3, 9))
    with mode():
        same(table(ids), values[ids])
        x = torch.randn(3, 9, 512, requires_grad=mode is torch.enable_grad)
        y = linear(x)
        assert error(y.detach(), x.detach() @ values.T + linear.bias.detach()) < 1e-2
    if x.requires_grad:
        y.backward(dy := torch.randn_like(y))
        assert error(x.grad, dy.double() @ values.double()) < 1e-6
    assert linear.bfloat16()(x.detach().bfloat16()).dtype == torch.bfloat16
    assert linear.weight.blocks.data_ptr() == packed.blocks.data_ptr()
    with pytest.raises(IndexError):
        table(torch.tensor([200]))


def test_other_operators_see_its_values_and_cannot_change_them():
    packed, values = random_packed("q5_1", 4, 8, 64)
    for function in (torch.sum, lambda t: t * 2, lambda t: t[1:3].mT[0], lambda t: t.double()):
        same(function(packed) + 0, function(values))
    for write in (lambda t: t.mul_(2), lambda t: t[0].zero_(), lambda t: t.copy_(values)):
        with pytest.raises(NotImplementedError, match="frozen"):
            write(packed)
    # A view of a decoded copy would take the write, and lose it.
    for write in (lambda t: t[0, 0].zero_(), lambda t: t.view(-1).fill_(1)):
        with pytest.raises(NotImplementedError, match="frozen"):
            write(packed)
    with pytest.raises((TypeError, NotImplementedError), match="no floats in memory"):
        save({"weight": packed})


@pytest.mark.parametrize("name", ["q6_k", "fp8"])
def test_copies_and_files_keep_it_packed(name):
    (packed, values), (other, before) = (random_packed(name, 40, 256) for _ in range(2))
    first, second = nn.Linear(256, 40, bias=False), nn.Linear(256, 40, bias=False)
    first.weight, second.weight = (nn.Parameter(each, False) for each in (packed, other))
    torch.save(first.state_dict(), file := io.BytesIO())
    blocks = other.blocks.detach()
    kept = blocks.clone()
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for each in (second.weight, copy.deepcopy(first).weight):
        assert each.format == name
        same(each.dequantize(), values)
    assert torch.equal(blocks, kept)
    assert not torch.equal(before, values)


@pytest.mark.parametrize("name", [*GGML][::3])
def test_a_graphs_linear_node_rounds_its_input_once(name):
    (gate, gates), (up, ups) = random_packed(name, 70, 512), random_packed("q8_0", 70, 512)
    g, x = Graph(), torch.randn(40, 512)
    program = g.compile(g.linear(g.input("x", 512), gate, up=up, activation="swiglu"))
    assert "linear.quantize" in program.plan()
    assert error(program(x), nn.functional.silu(x @ gates.T) * (x @ ups.T)) < 3e-2
    assert torch.equal(program(x[7:8]), program(x)[7:8])
    with pytest.raises(ValueError, match="packed"):
        g = Graph()
        g.norm(g.input("x", 512), PackedTensor.quantize(x[None, :1], "q8_0")[0])


def test_a_write_to_a_part_is_refused_and_a_converted_one_stands_alone():
    first, second = (PackedTensor.quantize(torch.randn(4, 32, 64), "q8_0") for _ in range(2))
    with pytest.raises(NotImplementedError, match="frozen"):
        first[1] = second[1]
    with pytest.raises(TypeError, match="no floats"):
        torch.from_dlpack(first[0][0])
    twin, values = first.to(torch.bfloat16), first.dequantize()
    first.copy_(second)
    assert torch.equal(twin.dequantize(), values)
