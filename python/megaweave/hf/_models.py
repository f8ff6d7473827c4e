"""Loads a model or its tokenizer from any kind of source, ready to run."""

import os
from typing import Any

import torch.distributed as dist
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ._fuse import fuse
from ._load import load_sharded

Source = str | os.PathLike[str]


def _is_gguf(source: Source, options: dict[str, Any]) -> bool:
    return (
        options.get("gguf_file") is not None
        or os.path.isfile(source)
        or (os.fspath(source).lower().endswith(".gguf") and not os.path.isdir(source))
    )


def load(
    name_or_path: Source,
    ep_group: dist.ProcessGroup | None = None,
    *,
    quantize: str | None = None,
    precision: str | None = None,
    placement: str = "experts",
    **options: Any,
) -> Any:
    """`load_sharded` and then `fuse`. It also reads a GGUF file: by its path, or as the `gguf_file`
    of a folder or of a repository on the Hub. Its weights stay mapped from the file."""
    if placement != "experts":
        raise ValueError(f'placement is {placement!r}; the only one is "experts"')
    if _is_gguf(name_or_path, options):
        from ._gguf.model import load_model

        return fuse(load_model(name_or_path, ep_group, quantize, precision, options))
    options.pop("gguf_file", None)
    result = load_sharded(name_or_path, ep_group, quantize=quantize, precision=precision, **options)
    fuse(result[0] if isinstance(result, tuple) else result)
    return result


def load_tokenizer(name_or_path: Source, **options: Any) -> Any:
    """The tokenizer and chat template of what `load` reads."""
    if _is_gguf(name_or_path, options):
        from ._gguf.tokenizer import load_tokenizer

        return load_tokenizer(name_or_path, options)
    return AutoTokenizer.from_pretrained(name_or_path, **options)


def load_configs(name_or_path: Source, options: dict[str, Any]) -> tuple[Any, GenerationConfig]:
    """Those of the model that `load` would give, and of its `generate`."""
    if _is_gguf(name_or_path, options):
        from ._gguf.config import read_config, read_generation_config
        from ._gguf.file import File

        file = File(name_or_path, options)
        return read_config(file.metadata, file.tensors()), read_generation_config(file.metadata)
    config = AutoConfig.from_pretrained(name_or_path, **options)
    try:
        return config, GenerationConfig.from_pretrained(name_or_path, **options)
    except OSError:
        return config, GenerationConfig.from_model_config(config)
