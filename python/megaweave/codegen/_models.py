"""Generating and loading models. torch and transformers are imported at the first call."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _folder

StrPath = str | os.PathLike[str]

_LOCATING_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


@contextlib.contextmanager
def _needs_transformers() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers"):
            raise
        message = f"generated models need {error.name}: install megaweave with its extra [hf]"
        raise ModuleNotFoundError(message, name=error.name) from error


def draft(model: StrPath) -> _folder.Draft:
    with _needs_transformers():
        from . import _draft
    return _draft.draft(model)


def generate_model(model: StrPath, folder: StrPath, *, force: bool = False) -> bool:
    """Writes the fused modeling file of `model`, a checkpoint's folder or name, into `folder`.

    Any number of processes may call it at once. Returns False if `folder` was up to date. Raises a
    ValueError for an unsupported model, and unless `force` is set, for an edited file.
    """
    return _folder.publish(Path(folder), draft(model), force)


def _import(path: Path, content: bytes) -> ModuleType:
    """Named after the content, so that an edit is seen. No bytecode is left in the folder."""
    name = f"{path.stem}_{_folder.digest(content.hex())[-16:]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(content, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_model(folder: StrPath, checkpoint: StrPath, ep_group: Any = None, **options: Any) -> Any:
    """Loads `checkpoint` into the class in `folder`, running that file as it is, edits included.

    With a torch.distributed `ep_group`, each rank reads and keeps only its own experts, as with
    `megaweave.hf.load_sharded`. `options` go to `from_pretrained`.
    """
    with _needs_transformers():
        from megaweave import hf

        from . import _draft
    root = Path(folder).resolve()
    with _folder.locked(root):
        metadata = _folder.read_metadata(root)
        path = root / f"{metadata['module']}.py"
        content = path.read_bytes()
    for name, now in _draft.versions().items():
        if (then := metadata["inputs"].get(name)) != now:
            warnings.warn(
                f"{root} was generated with {name} {then}, and this is {now}", stacklevel=2
            )

    kind = getattr(_import(path, content), metadata["model_class"])
    where = {key: options[key] for key in _LOCATING_OPTIONS if key in options}
    config = _draft.read_config(checkpoint, **where)
    if (found := config.model_type) != metadata["model_type"]:
        raise ValueError(f"{checkpoint} is {found}, but {root} is for {metadata['model_type']}")
    # Some families use another's classes, with a configuration of their own.
    kind.config_class = type(config)
    return hf.load_sharded(checkpoint, ep_group, model_class=kind, **options)
