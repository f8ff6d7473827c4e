"""Folders OUTPUT/step-N, of which the link OUTPUT/latest names the newest complete one.

OUTPUT may hold the user's own files under any name, so nothing there is written over, and only
files that a run has written are deleted.
"""

import contextlib
import copy
import fcntl
import hashlib
import itertools
import json
import os
import pickle
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megaweave.sharding import ExpertShard

VERSION = 2
# What a finetune.json without a version means by the settings that it lacks.
_FIRST_VERSION = {"lora": None, "quantize": None, "precision": None, "held_out": 0, "chat": False}
_KEEP = "keep"


def own(tensor: Tensor) -> Tensor:
    """What this rank holds of it."""
    return tensor.to_local().detach() if isinstance(tensor, ExpertShard) else tensor


def _read(folder: Path) -> dict[str, Any]:
    try:
        state: dict[str, Any] = json.loads((folder / "finetune.json").read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"{folder} has no readable finetune.json: {error}") from None
    if not isinstance(state, dict) or not isinstance(state.get("step"), int):
        raise ValueError(f"{folder} has a finetune.json that names no step")
    return state


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def claiming(output: Path, rank: int) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it where the file system has locks."""
    output.mkdir(parents=True, exist_ok=True)
    with _opened(output) as descriptor:
        try:
            if rank == 0:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                raise ValueError(f"another run is using {output}: choose a new --output") from None
        yield


def _sync(*paths: Path) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


def keep(folder: Path) -> None:
    """Stops the checkpoint's own run from replacing it."""
    if os.access(folder, os.W_OK):
        (folder / _KEEP).touch()


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def _digests(folder: Path) -> dict[str, str]:
    """Of the files that one can edit."""
    return {
        str(path.relative_to(folder)): _digest(path)
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".json", ".jinja", ".md", ".txt") and path.is_file()
    }


def _remove_replaced(
    old: Path, new: Path, written: dict[str, str], carried: dict[str, str]
) -> None:
    """Deletes from `old` the files that `new` has too, but for edits that `new` lacks.

    `written` and `carried` are the digests with which the two were saved.
    """
    edited = {
        old / name
        for name, digest in written.items()
        if (old / name).is_file() and _digest(old / name) not in (digest, carried.get(name))
    }
    # Without this file, a folder that is half deleted does not pass for a checkpoint.
    (old / "finetune.json").unlink(missing_ok=True)
    for path in (*sorted(new.rglob("*"), reverse=True), new):
        twin = old / path.relative_to(new)
        if path.is_file() and twin not in edited:
            twin.unlink(missing_ok=True)
        elif twin.is_dir() and not any(twin.iterdir()):
            twin.rmdir()


class Checkpoints:
    def __init__(self, output: Path, rank: int, keeps_all: bool) -> None:
        self.keeps_all = keeps_all
        self.output, self.latest, self.rank = output, output / "latest", rank
        self.draft = output / ".finetune-draft"
        self.optimizer_file = f"optimizer-{rank}.pt"
        self.identity = output.stat()
        if self.latest.is_symlink() and not self.latest.exists():
            raise ValueError(
                f"{self.latest} is a link to {self.latest.readlink()}, which is missing. Point it "
                "at the checkpoint to resume, or delete it"
            )
        # A copy of the folder may have lost the link.
        files = [] if self.latest.exists() else output.glob("step-*/finetune.json")
        folders = [file.parent for file in files]
        self.newest = max(folders, key=lambda each: _read(each)["step"], default=self.latest)

    def read_state(self) -> dict[str, Any]:
        """The step and the settings of the run so far. It is empty if there is none."""
        if not self.newest.exists():
            return {}
        state = _read(self.newest)
        if state.get("version", 1) > VERSION:
            raise ValueError(f"{self.newest} was written by a newer Megaweave")
        return _FIRST_VERSION | state

    def check_settings(self, state: dict[str, Any], settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if name == "model" and os.path.normpath(state.get(name, value)) == os.path.normpath(
                value
            ):
                continue
            if state.get(name, value) != value:
                raise ValueError(
                    f"{self.output} holds a run with {name} {state[name]!r}, not {value!r}. Repeat "
                    "its command, or choose a new --output"
                )

    def load_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        try:
            state = torch.load(file := self.newest / self.optimizer_file)
        except (EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise ValueError(f"{file} is damaged") from error
        parameters = optimizer.param_groups[0]["params"]
        for parameter, values in zip(parameters, state.pop("parameters", ()), strict=False):
            own(parameter).detach().copy_(values)
        # The file's name says whose experts it holds.
        for index, parameter in enumerate(parameters):
            if isinstance(parameter, ExpertShard):
                for key, value in state["state"].get(index, {}).items():
                    if value.dim():
                        state["state"][index][key] = parameter.with_local(value)
        optimizer.load_state_dict(state)

    def save(
        self, state: dict[str, Any], model: Any, tokenizer: Any, optimizer: torch.optim.Optimizer
    ) -> None:
        if not (self.output.exists() and os.path.samestat(self.output.stat(), self.identity)):
            raise OSError(f"{self.output} was moved during the run. Resume it under its new name")
        try:
            self._write_draft(state, model, tokenizer, optimizer)
        except Exception as error:
            # safetensors and tokenizers report a full disk with errors of their own.
            shutil.rmtree(self.draft, ignore_errors=True)
            raise OSError(f"cannot save step {state['step']} in {self.output}: {error}") from error
        if self.rank == 0:
            self._publish(state)
        # A slow disk must not count against the timeout of the next step.
        if state["ranks"] > 1:
            dist.barrier()

    def _write_draft(
        self, state: dict[str, Any], model: Any, tokenizer: Any, optimizer: torch.optim.Optimizer
    ) -> None:
        folder = self.draft
        if self.rank == 0:
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir()
        if state["ranks"] > 1:
            dist.barrier()
        stored = optimizer.state_dict()
        if not state["lora"] and state["dtype"] != "float32":
            # Loading the model in its own dtype would round them.
            stored["parameters"] = [each.detach() for each in optimizer.param_groups[0]["params"]]
        # Given a path, torch.save reports a full disk without saying so.
        with (folder / self.optimizer_file).open("wb") as file:
            torch.save(tree_map_only(ExpertShard, own, stored), file)
        how = {"is_main_process": self.rank == 0, "save_embedding_layers": False}
        model.save_pretrained(folder, **(how if state["lora"] else {}))
        if state["ranks"] > 1:
            dist.barrier()
        if self.rank == 0:
            tokenizer.save_pretrained(folder)
            if not state["lora"]:
                # In the dtype of the frozen weights, most of what was learnt would be rounded away.
                config = copy.deepcopy(model.config)
                config.dtype = torch.float32
                config.save_pretrained(folder)
            elif (card := self.newest / "README.md").is_file():
                # PEFT writes a blank model card, which the user may have filled in.
                shutil.copyfile(card, folder / card.name)

    def _free_path(self, step: int) -> Path:
        suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
        paths = (self.output / f"step-{step}{suffix}" for suffix in suffixes)
        return next(path for path in paths if not os.path.lexists(path))

    def _is_disposable(self, folder: Path, state: dict[str, Any]) -> bool:
        """A checkpoint is the user's once it has been kept, moved, linked or made read-only."""
        links = (each for each in self.output.iterdir() if each.is_symlink())
        return (
            not (self.keeps_all or state.get("kept") or (folder / _KEEP).exists())
            and all(each == self.latest or Path(os.path.realpath(each)) != folder for each in links)
            and folder.parent == self.output.resolve()
            and folder.name in (state.get("folder", f"step-{state['step']}"), self.latest.name)
            and all(
                each.stat().st_mode & stat.S_IWUSR for each in (folder, folder / "finetune.json")
            )
        )

    def _publish(self, state: dict[str, Any]) -> None:
        """Makes the draft the newest checkpoint, in the place of the one before."""
        folder = self._free_path(state["step"])
        record = {"version": VERSION, "folder": folder.name, "kept": self.keeps_all, **state}
        record["files"] = _digests(self.draft)
        (self.draft / "finetune.json").write_text(json.dumps(record))
        _sync(*self.draft.rglob("*"), self.draft)
        previous = self.newest.resolve()
        before = _read(previous) if (previous / "finetune.json").exists() else {}
        is_disposable = before and self._is_disposable(previous, before)
        (self.draft / "latest").symlink_to(folder.name)
        self.draft.rename(folder)
        if before and self.newest == self.latest and not self.latest.is_symlink():
            # A copy has made a folder of the link.
            previous = self.latest.rename(self._free_path(before["step"]))
        (folder / "latest").replace(self.latest)
        _sync(self.output)
        self.newest = folder
        if is_disposable:
            _remove_replaced(previous, folder, before.get("files", {}), record["files"])
