"""Loads a model or its tokenizer from any kind of source, ready to run."""

import contextlib
import errno
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ._fuse import fuse, path_of
from ._load import load_checkpoint
from ._slices import UnsliceableError, placement_for, slices_of

Source = str | os.PathLike[str]

_TOKENIZER_FILES = ("*token*", "vocab*", "*.model", "tekken.json")


def _locate(source: Source, options: dict[str, Any]) -> tuple[Source, bool]:
    """Also says whether it is a GGUF file, and moves the FILE of NAME:FILE.gguf into `options`."""
    name, _, file = os.fspath(source).partition(":")
    if file.lower().endswith(".gguf") and not os.path.exists(source):
        source, options["gguf_file"] = name, file
    if options.get("gguf_file") is None:
        options.pop("gguf_file", None)
    files = sorted(Path(source).glob("*.gguf")) if "gguf_file" not in options else []
    if files and not Path(source, "config.json").exists():
        raise ValueError(
            f"{source} has GGUF files and no config.json. Name one, such as {files[0]}"
        )
    names_a_part = "gguf_file" in options or options.get("subfolder")
    has_checkpoints = Path(source, "latest").is_dir() and not Path(source, "config.json").exists()
    if has_checkpoints and not names_a_part:
        raise ValueError(f"{source} holds checkpoints. The newest is {Path(source, 'latest')}")
    if os.path.islink(source) and not os.path.exists(source):
        raise FileNotFoundError(f"{source} is a link to {os.readlink(source)}, which is missing")
    if not os.path.exists(source) and os.fspath(source).startswith(("/", "./", "../", "~")):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(source))
    looks_so = os.fspath(source).lower().endswith(".gguf") and not os.path.isdir(source)
    return source, "gguf_file" in options or looks_so or os.path.isfile(source)


@contextlib.contextmanager
def _naming(source: Source) -> Iterator[None]:
    """A mistyped path is taken for a name on the Hub, whose errors speak only of the network."""
    try:
        yield
    except OSError as error:
        if type(error) is not OSError or os.path.exists(source):
            raise
        raise OSError(
            f"{source} is no file or folder here, and as a name on the Hub: {error}"
        ) from error


def _is_adapter(source: Source) -> bool:
    return (
        Path(source, "adapter_config.json").is_file() and not Path(source, "config.json").exists()
    )


def base_of_adapter(source: Source) -> str | None:
    """The model that a folder's PEFT adapter was made for."""
    if not _is_adapter(source):
        return None
    config = Path(source, "adapter_config.json")
    if not (base := json.loads(config.read_bytes()).get("base_model_name_or_path")):
        raise ValueError(f"{config} names no base model")
    if _is_adapter(base):
        raise ValueError(f"{config} names {base} as its base model, which is an adapter too")
    return str(base)


def _load_whole(source: Source, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """transformers would give random values to what is missing. A caller may ask for that."""
    if options.get("output_loading_info") or options.get("ignore_mismatched_sizes"):
        return load_checkpoint(source, *arguments, **options)
    lenient: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = load_checkpoint(source, *arguments, **options | lenient)
    for name, found, wanted in report["mismatched_keys"]:
        raise ValueError(f"{source} has {name} as {list(found)}, and its model as {list(wanted)}")
    if missing := report["missing_keys"]:
        raise ValueError(
            f"{source} lacks {len(missing)} of its model's tensors, such as {min(missing)}"
        )
    return model


def _adapt(model: Any, folder: Source) -> Any:
    from peft import PeftModel

    try:
        return PeftModel.from_pretrained(model, os.fspath(folder))
    except (TypeError, RuntimeError) as error:
        if slices_of(model) and re.search('RowSlice|placement="slices"', str(error)):
            raise UnsliceableError("its adapter reads or replaces whole weights") from error
        raise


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
    of a folder or of a repository on the Hub. Its weights stay mapped from the file.

    For a folder with a PEFT adapter, it loads the base model so, and returns a PeftModel.

    With `placement="slices"`, each rank holds some rows of every matrix, and all serve the same
    requests, for inference only."""
    if placement not in ("experts", "slices"):
        raise ValueError(f'placement is {placement!r}; it must be "experts" or "slices"')
    if placement == "slices":
        slices, experts = placement_for(ep_group), None
    else:
        slices, experts = None, ep_group
    if base := base_of_adapter(name_or_path):
        options |= {"quantize": quantize, "precision": precision, "placement": placement}
        result = _adapt(load(base, ep_group, **options), name_or_path)
    else:
        name_or_path, is_gguf = _locate(name_or_path, options)
        if is_gguf:
            from ._gguf.model import load_model

            result = load_model(name_or_path, experts, slices, quantize, precision, options)
        else:
            with _naming(name_or_path):
                result = _load_whole(name_or_path, (experts, slices, quantize, precision), options)
    model = fuse(result[0] if isinstance(result, tuple) else result)
    if any(map(slices_of, model.modules())) and (reason := path_of(model).reason):
        raise UnsliceableError(reason)
    return result


def load_tokenizer(name_or_path: Source, **options: Any) -> Any:
    """The tokenizer and chat template of what `load` reads."""
    if not Path(name_or_path, "tokenizer_config.json").exists():
        name_or_path = base_of_adapter(name_or_path) or name_or_path
    name_or_path, is_gguf = _locate(name_or_path, options)
    if is_gguf:
        from ._gguf.tokenizer import load_tokenizer

        return load_tokenizer(name_or_path, options)
    folder = Path(name_or_path, options.get("subfolder") or "")
    if folder.is_dir() and not any(any(folder.glob(each)) for each in _TOKENIZER_FILES):
        raise ValueError(f"{folder} has no tokenizer. Save one there with its save_pretrained")
    with _naming(name_or_path):
        return AutoTokenizer.from_pretrained(name_or_path, **options)


def load_configs(name_or_path: Source) -> tuple[Any, GenerationConfig]:
    """Those of the model that `load` would give, and of its `generate`."""
    options: dict[str, Any] = {}
    name_or_path, is_gguf = _locate(base_of_adapter(name_or_path) or name_or_path, options)
    if is_gguf:
        from ._gguf.config import read_config, read_generation_config
        from ._gguf.file import File

        file = File(name_or_path, options)
        return read_config(file.metadata, file.tensors()), read_generation_config(file.metadata)
    with _naming(name_or_path):
        config = AutoConfig.from_pretrained(name_or_path, **options)
    try:
        return config, GenerationConfig.from_pretrained(name_or_path, **options)
    except OSError:
        return config, GenerationConfig.from_model_config(config)


def gguf_bytes(name_or_path: Source) -> int | None:
    """The size of all its parts, if it is a GGUF file."""
    options: dict[str, Any] = {}
    name_or_path, is_gguf = _locate(name_or_path, options)
    if not is_gguf:
        return None
    from ._gguf.file import File

    return sum(map(os.path.getsize, File(name_or_path, options).paths))
