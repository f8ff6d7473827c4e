"""Models in folders: small ones with a tokenizer of bytes, and the real one."""

import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from .models import small_model

REAL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ALPHABET = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
TEXT = "A café by the loom.\nWarp and weft, warp and weft.\n" * 3
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def save_tokenizer(folder, merges=(), **options):
    tokens = [*ALPHABET, *map("".join, merges)]
    inner = Tokenizer(BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", **options)
    tokenizer.save_pretrained(folder)


def save_model(folder, family, chat_template=None, **changes):
    save_tokenizer(folder, chat_template=chat_template)
    small_model(family, "eager", vocab_size=len(ALPHABET), **changes).save_pretrained(folder)
    return folder


def real_model():
    available = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    if int(available[1]) < 9e6:
        pytest.skip("machine: the real model needs 9 GB of free memory")
    for cached in (True, False):
        try:
            return snapshot_download(REAL_MODEL, local_files_only=cached)
        except OSError as error:
            reason = error
    pytest.skip(f"machine: {REAL_MODEL} cannot be downloaded: {reason}")
