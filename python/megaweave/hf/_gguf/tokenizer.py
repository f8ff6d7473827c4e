"""A tokenizer and its chat template from a GGUF file's metadata."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from .file import File

_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


# A file only names the way in which text is split before merging. These are the models' patterns.
_SPLITS = {
    "gpt-2": [_GPT2],
    "olmo": [_GPT2],
    "refact": [r"\p{N}", _GPT2],
    "starcoder": [r"\p{N}", _GPT2],
    "qwen2": [_words(r"\p{N}")],
    "deepseek-r1-qwen": [_words(r"\p{N}")],
    "glm4": [_words(r"\p{N}{1,3}")],
    "dbrx": [_words(r"\p{N}{1,3}")],
    "llama-bpe": [_words(r"\p{N}{1,3}")],
    "gpt-4o": [
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?|\p{{N}}{{1,3}}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _SPACES,
    ],
}
_COMPOSED = ("olmo", "qwen2", "deepseek-r1-qwen")
# A word that is a token is taken whole, whatever the merges would make of it.
_WHOLE_WORDS = ("glm4", "llama-bpe", "gpt-4o")


def _byte_level(keys: dict[str, Any], vocabulary: dict[str, int]) -> Any:
    if (name := keys.get("pre")) not in _SPLITS:
        raise ValueError(
            f"its tokenizer splits text as {name!r}, and Megaweave knows {', '.join(_SPLITS)}"
        )
    merges = [tuple(each.split(" ")) for each in keys["merges"]]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=name in _WHOLE_WORDS))
    if name in _COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in _SPLITS[name]]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(keys: dict[str, Any], vocabulary: dict[str, int]) -> Any:
    """It merges the pair that makes the token with the best score."""
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda each: -keys["scores"][vocabulary[each]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
        if keys["token_type"][vocabulary[token]] == TokenType.NORMAL
    ]
    unknown = keys["tokens"][keys.get("unknown_token_id", 0)]
    model = BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer, has_prefix = Tokenizer(model), keys.get("add_space_prefix", True)
    scheme = "first" if has_prefix else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps: list[Any] = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(has_prefix), 0)])
    return tokenizer


def _build(keys: dict[str, Any]) -> tuple[Any, dict[str, str]]:
    kind, tokens = keys["model"], keys["tokens"]
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer is of the kind {kind!r}, which Megaweave does not read")
    # llama.cpp's converter makes these up for the ids that the model's tokenizer lacks.
    vocabulary = {token: index for index, token in enumerate(tokens) if token != f"[PAD{index}]"}
    tokenizer = (_byte_level if kind == "gpt2" else _sentencepiece)(keys, vocabulary)
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=code != TokenType.USER_DEFINED, normalized=False)
            for token, code in zip(tokens, keys["token_type"], strict=True)
            if code in added
        ]
    )
    names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {to: keys[key] for to, name in names.items() if (key := f"{name}_token_id") in keys}
    defaults = {"bos": kind == "llama", "eos": False}
    ends = [end for end, usual in defaults.items() if keys.get(f"add_{end}_token", usual)]
    tokenizer.post_processor = TemplateProcessing(
        single=[each for each in ("bos", "$A", "eos") if each in (*ends, "$A")],
        special_tokens=[{"id": e, "ids": [ids[e]], "tokens": [tokens[ids[e]]]} for e in ends],
    )
    return tokenizer, {f"{name}_token": tokens[index] for name, index in ids.items()}


def load_tokenizer(source: Any, options: dict[str, Any]) -> Any:
    file = File(source, options)
    try:
        tokenizer, special = _build(
            {name.removeprefix("tokenizer.ggml."): value for name, value in file.metadata.items()}
        )
    except KeyError as error:
        raise ValueError(f"{file.path} lacks tokenizer.ggml.{error.args[0]}") from None
    # The tokenizers package raises plain exceptions.
    except Exception as error:
        raise ValueError(f"{file.path}: {error}") from None
    templates = {
        name.removeprefix("tokenizer.chat_template").lstrip(".") or "default": value
        for name, value in file.metadata.items()
        if name.startswith("tokenizer.chat_template") and isinstance(value, str)
    }
    template = templates if len(templates) > 1 else templates.get("default")
    # That is the side on which a batch can be continued.
    settings = (
        special
        | {"padding_side": "left"}
        | {"chat_template": template, "name_or_path": file.path}
        | options
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)
