"""A megakernel runtime that runs and fine-tunes Mixture-of-Experts models.

Importing this package imports neither torch nor the native library: each is loaded at first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megaweave._errors import Error as Error
    from megaweave._errors import NativeComponentUnavailableError as NativeComponentUnavailableError
    from megaweave.block import MegaMoe as MegaMoe
    from megaweave.experts import MegaMoeExperts as MegaMoeExperts
    from megaweave.gate import MegaGate as MegaGate
    from megaweave.mhc import MegaMhc as MegaMhc
    from megaweave.mhc import MegaMhcHead as MegaMhcHead
    from megaweave.packed import PackedTensor as PackedTensor
    from megaweave.sharding import ExpertShard as ExpertShard

_EXPORTS = {
    "Error": "megaweave._errors",
    "ExpertShard": "megaweave.sharding",
    "MegaGate": "megaweave.gate",
    "MegaMhc": "megaweave.mhc",
    "MegaMhcHead": "megaweave.mhc",
    "MegaMoe": "megaweave.block",
    "MegaMoeExperts": "megaweave.experts",
    "NativeComponentUnavailableError": "megaweave._errors",
    "PackedTensor": "megaweave.packed",
}

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = importlib.import_module(_EXPORTS[name])
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"megaweave.{name} needs PyTorch: install megaweave with its extra [torch]",
            name="torch",
        ) from error
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
