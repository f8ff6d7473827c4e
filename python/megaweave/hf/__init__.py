"""Megaweave for transformers. Importing this registers `experts_implementation="megaweave"`."""

# ruff: noqa: E402
from transformers.utils.versions import require_version

for _requirement in ("torch>=2.11", "transformers>=5.17"):
    require_version(_requirement, f"megaweave.hf needs it: pip install '{_requirement}'")

from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils import clip_grad_norm_
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from . import _families, _hook, _request, _shard
from ._fuse import Path, fuse, path_of
from ._load import load_sharded
from ._models import load, load_tokenizer
from ._replicas import data_parallel
from ._shard import shard_experts

__all__ = [
    "Path",
    "clip_grad_norm_",
    "data_parallel",
    "fuse",
    "load",
    "load_sharded",
    "load_tokenizer",
    "path_of",
    "shard_experts",
]

ALL_EXPERTS_FUNCTIONS.register(_families.IMPLEMENTATION, _hook.experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(_families.IMPLEMENTATION, _families.refuse_quantised)
register_module_module_registration_hook(_families.refuse_quantised_replacement)
register_module_module_registration_hook(_shard.note_model)
_request.install()
