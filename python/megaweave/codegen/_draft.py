"""Works out a generated folder's contents from a model's configuration."""

import difflib
import json
import os
from typing import Any

import torch
import transformers

from megaweave import _loader

from . import _modeling
from ._folder import Draft, digest

# They say where the configuration was read and by what, and do not change the model.
_INCIDENTAL = ("_name_or_path", "transformers_version")


def versions() -> dict[str, str]:
    return {
        "megaweave": _loader.library().mw_version().decode(),
        "torch": torch.__version__.partition("+")[0],
        "transformers": transformers.__version__,
    }


def read_config(model: str | os.PathLike[str], **where: Any) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(model, trust_remote_code=False, **where)
    # A bad field is reported with exceptions of many classes.
    except Exception as error:
        what = model if os.path.exists(model) else f"{model}, which is no folder here"
        raise ValueError(f"cannot read the configuration of {what}: {error}") from error


def _skeleton(config: Any) -> Any:
    if getattr(config, "quantization_config", None):
        raise ValueError("it is quantised")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError("transformers has no causal language model for it")
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def draft(model: str | os.PathLike[str]) -> Draft:
    config = read_config(model)
    settings = {key: value for key, value in config.to_dict().items() if key not in _INCIDENTAL}
    try:
        skeleton = _skeleton(config)
        original, fused = _modeling.rewrite(skeleton)
    except (ValueError, ImportError) as error:
        raise ValueError(f"{model} ({config.model_type}) is not supported: {error}") from error

    module = type(skeleton).__module__
    stem = module.rpartition(".")[2]
    lines = original.splitlines(keepends=True), fused.splitlines(keepends=True)
    diff = difflib.unified_diff(*lines, module.replace(".", "/") + ".py", f"{stem}.py")
    return Draft(
        model_type=config.model_type,
        model_class=type(skeleton).__name__,
        module=stem,
        inputs={
            "configuration": digest(json.dumps(settings, sort_keys=True, default=str)),
            "original source": digest(original),
            "expanded source": digest(fused),
            **versions(),
        },
        files={f"{stem}.py": fused, f"{stem}.diff": "".join(diff)},
    )
