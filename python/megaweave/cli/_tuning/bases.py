"""Keeps an adapter with the weights that it is trained on, although paths and links move."""

import hashlib
import os
from pathlib import Path

from megaweave.cli._tuning.checkpoints import keep
from megaweave.hf._models import base_of_adapter

_PIECES, _PIECE_BYTES = 256, 4096


def _fingerprint(model: str) -> str | None:
    """Of pieces from all over the weights, which may be large. A model on the Hub has none."""
    path, digest = Path(model), hashlib.sha256()
    if not os.path.exists(path):
        return None
    patterns = ("*.safetensors", "*.bin", "finetune.json")
    for file in [path] if path.is_file() else sorted(f for p in patterns for f in path.glob(p)):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
                digest.update(os.pread(stream.fileno(), _PIECE_BYTES, start))
    return digest.hexdigest()[:16]


def _lasting_name(model: str) -> str:
    if not os.path.exists(model):
        return model
    path = Path(model)
    # A file's link may lead into a cache, whose names say nothing.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def settle(model: str, resumed: Path | None, fingerprint: str | None) -> tuple[str, str | None]:
    """Returns the name to load the base by, and its fingerprint, which a resumed run gives."""
    name = _lasting_name(model)
    found = _fingerprint(name)
    if resumed and fingerprint and found != fingerprint:
        name = base_of_adapter(resumed) or name
        if (found := _fingerprint(name)) != fingerprint:
            raise ValueError(
                f"{resumed} was trained on weights that {name} no longer holds. Restore them, or "
                "choose a new --output"
            )
    if os.path.exists(os.path.join(name, "finetune.json")):
        if Path(name).name == "latest":
            raise ValueError(f"its own run would replace {name}: rename that folder first")
        keep(Path(name))
    return name, found
