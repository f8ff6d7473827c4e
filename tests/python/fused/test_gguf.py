"""GGUF files from llama.cpp's converter give the models and tokenizers that they were made from."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoTokenizer

from hf.models import assert_close, tokens
from hf.saved import TEMPLATE, save_tokenizer
from megaweave import PackedTensor, cli
from megaweave.hf import load, load_tokenizer
from megaweave.hf._gguf.config import read_generation_config
from support import ranks

from .subjects import LLAMA3, logits, rope, stock
from .test_slices import same_bits

SOURCES = Path(os.environ.get("LLAMA_DIR", Path.home() / ".cache/megaweave/llama")) / "src"
SIZES = {"vocab_size": 272, "hidden_size": 64, "intermediate_size": 32}
# The converter records neither a window nor whether routing weights are normalised for some.
CHANGES = {
    "granitemoe": {},
    "granitemoe-biases": {"hidden_act": "silu"} | rope(),
    "mixtral": {"sliding_window": None} | rope(**LLAMA3),
    "mixtral-linear": {},
    "qwen2_moe-window": {"use_sliding_window": False},
    "qwen3_moe": {"moe_intermediate_size": 32, "head_dim": 32},
    "olmoe": {"rms_norm_eps": 1e-5},
    "gpt_oss": {},
    "glm4_moe": {"num_nextn_predict_layers": 0},
    "deepseek_v3": {},
    "deepseek_v3-direct": {"rope_interleave": True, "attention_bias": False} | rope(),
}
VARIANTS = {
    "bf16": "--outtype bf16",
    "q8_0": "--outtype q8_0",
    "split": "--outtype f32 --split-max-tensors 12",
}
IDS = tokens(2, 50)
TEXT = "Warp's 1234 wefts,\n\n  a café </s> 織🧶"


def source(case):
    return stock(case, **SIZES | CHANGES[case])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    if not SOURCES.exists():
        pytest.skip("llama.cpp's sources are not installed")
    folder, jobs = tmp_path_factory.mktemp("gguf"), []
    special = ["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"]
    for case in CHANGES:
        source(case).save_pretrained(folder / case)
        options = {"chat_template": TEMPLATE, "extra_special_tokens": special}
        save_tokenizer(folder / case, [("a", "r"), ("W", "ar")], **options)
        jobs.append(f"{folder / case} --outtype f32 --outfile {folder / case}.gguf")
    jobs += [f"{folder}/qwen3_moe {how} --outfile {folder}/{n}.gguf" for n, how in VARIANTS.items()]
    converter = [sys.executable, Path(__file__).with_name("convert.py"), SOURCES]
    done = subprocess.run([*converter, *jobs], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.parametrize("case", CHANGES)
def test_a_file_gives_its_source_checkpoint(files, case):
    model, wanted = load(files / f"{case}.gguf"), source(case)(IDS).logits
    assert_close(logits(model, IDS), wanted)
    assert_close(model(IDS, output_hidden_states=True).logits, wanted)


@pytest.mark.parametrize("name", ["q8_0", "gpt_oss", "deepseek_v3"])
def test_slices_of_a_file_have_the_bits_of_one_rank(files, name):
    ranks.run(2, same_bits, files / f"{name}.gguf")


def test_the_tokenizer_and_the_template_come_from_the_file(files, capsys):
    ours, theirs = (
        load_tokenizer(files / "mixtral-linear.gguf"),
        load_tokenizer(files / "mixtral-linear"),
    )
    assert ours.encode(TEXT) == theirs.encode(TEXT) and ours.decode(ours.encode(TEXT)) == TEXT
    assert ours.chat_template == TEMPLATE
    printed = []
    for name in (f"{files}:mixtral-linear.gguf", f"{files}/mixtral-linear"):
        assert cli.main(["generate", name, "Warp", "--raw", "--max-new-tokens", "6"]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]


@pytest.mark.parametrize("name", ["refact", "qwen2", "gpt-2", "llama-spm"])
def test_real_vocabularies_split_text_as_their_models_do(name, tmp_path):
    path = SOURCES / f"models/ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("llama.cpp's sources are not installed")
    tokenizer = load_tokenizer(path)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=False):
        # With SentencePiece, llama.cpp adds a space even before one, and transformers does not.
        if name != "llama-spm" or not text.startswith(" "):
            assert tokenizer.encode(text, add_special_tokens=False) == [*map(int, line.split())], (
                text
            )
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) == tokenizer.encode(TEXT)
    if name == "llama-spm":
        tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}"
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "Warp"}])["input_ids"]
        assert chat.count(1) == tokenizer.encode("Warp").count(1) == 1


def decoded(model):
    twin = source("qwen3_moe")
    twin.load_state_dict({k: v + 0 for k, v in model.state_dict().items()})
    return twin


@pytest.mark.parametrize(("name", "quantize"), [("bf16", None), ("q8_0", None), ("bf16", "q4_0")])
def test_packed_weights_stay_in_the_file_and_give_their_values(files, name, quantize):
    model = load(files, gguf_file=f"{name}.gguf", precision="fp32", quantize=quantize)
    down = model.model.layers[0].mlp.experts.down_proj
    assert down.format == (quantize or name)
    spans = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [[int(end, 16) for end in s[0].split("-")] for s in spans if s[-1].endswith(".gguf")]
    assert any(a <= down.blocks.data_ptr() < b for a, b in spans) == (quantize is None)
    assert_close(logits(model, IDS), decoded(model)(IDS).logits)


def test_any_part_of_a_split_file_stands_for_all(files, tmp_path):
    parts = sorted(files.glob("split-*.gguf"))
    assert len(parts) > 2
    wanted = logits(load(files / "qwen3_moe.gguf"), IDS)
    assert torch.equal(logits(load(parts[1]), IDS), wanted)
    with pytest.raises(FileNotFoundError, match=parts[1].name):
        load(shutil.copy(parts[0], tmp_path))
    with pytest.raises(ValueError, match="is one of 3 parts"):
        load(shutil.copy(parts[0], tmp_path / "renamed.gguf"))


def rewrite(path, to, change_tensor=lambda name, data: (data, None), **keys):
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(to, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for name, value in keys.items():
        writer.add_float32(name, value)
    for tensor in reader.tensors:
        data, kind = change_tensor(tensor.name, tensor.data)
        if data is not None:
            writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return to


@torch.no_grad()
def sharded_logits(rank, size, path):
    return logits(load(path, torch.distributed.group.WORLD), IDS)


@pytest.mark.parametrize("case", ["gpt_oss", "qwen3_moe"])
def test_each_tensor_may_have_a_type_of_its_own_on_any_ranks(files, case, tmp_path):
    kinds = [gguf.GGMLQuantizationType[n] for n in ("Q5_0", "MXFP4", "F16", "Q8_0", "Q5_1", "Q4_0")]

    def quantize(name, data):
        if data.ndim == 1 or "bias" in name or "inp" in name:
            return data, None
        kinds.append(kinds.pop(0))
        return gguf.quants.quantize(data, kinds[0]), kinds[0]

    path = rewrite(files / f"{case}.gguf", tmp_path / "mixed.gguf", quantize)
    exact, twin = load(path, precision="fp32"), source(case)
    twin.load_state_dict({k: v + 0 for k, v in exact.state_dict().items()})
    assert_close(logits(exact, IDS), twin(IDS).logits)
    model = load(path)
    assert isinstance(model.lm_head.weight, PackedTensor)
    whole, cache = logits(model, IDS), model(IDS[:, :-1]).past_key_values
    assert torch.equal(logits(model, IDS[:, -1:], past_key_values=cache), whole[:, -1:])
    assert all(torch.equal(each, whole) for each in ranks.run(2, sharded_logits, path))


def with_type(data, code):
    at = data.index(b"blk.1.attn_q.weight") + len("blk.1.attn_q.weight") + 4 + 16
    return data[:at] + struct.pack("<I", code) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], r"tensor \S+: it ends \d+ bytes past the end"),
        (lambda data: data[:3000], "damaged or cut short"),
        (lambda data: b"", "no GGUF file"),
        (lambda data: b"version https://git-lfs", "no GGUF file"),
        (lambda data: with_type(data, 16), 'blk.1.attn_q.weight: there is no format "iq2_xxs"'),
        (lambda data: with_type(data, 999), 'blk.1.attn_q.weight: there is no format "type 999"'),
        (lambda data: data.replace(b"blk.1.attn_q.", b"blk.1.attn_x."), "lacks .* blk.1.attn_q"),
        (lambda data: data.replace(b"qwen3moe", b"qwen9moe"), "holds a qwen9moe model"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(files, damage, message, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(damage((files / "q8_0.gguf").read_bytes()))
    with pytest.raises(ValueError, match=f"bad.gguf.*{message}"):
        load(tmp_path / "bad.gguf")


def test_no_setting_or_option_is_ignored(files, tmp_path):
    keys = {"olmoe.final_logit_softcapping": 30}
    with pytest.raises(ValueError, match="does not know its olmoe.final_logit_softcapping"):
        load(rewrite(files / "olmoe.gguf", tmp_path / "new.gguf", **keys))
    with pytest.raises(TypeError, match="the option loom"):
        load(files / "olmoe.gguf", loom=1)
    assert logits(load(files / "olmoe.gguf", dtype="bfloat16"), IDS).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({"temp": 0, "top_p": 0.5}, {"do_sample": None, "top_p": None}),
        (
            {"top_k": -1, "penalty_repeat": 2},
            {"do_sample": True, "top_k": 0, "repetition_penalty": 2},
        ),
    ],
)
def test_sampling_follows_the_file(keys, wanted):
    config = read_generation_config({f"general.sampling.{k}": v for k, v in keys.items()})
    assert {name: getattr(config, name) for name in wanted} == wanted
