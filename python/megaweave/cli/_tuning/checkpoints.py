"""Folders OUTPUT/step-N, of which the link OUTPUT/latest names the newest complete one."""

import copy
import json
import os
import shutil
import uuid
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


def own(tensor: Tensor) -> Tensor:
    """What this rank holds of it."""
    return tensor.to_local().detach() if isinstance(tensor, ExpertShard) else tensor


def _read(file: Path) -> dict[str, Any]:
    state: dict[str, Any] = json.loads(file.read_text())
    return state


class Checkpoints:
    def __init__(self, output: Path, rank: int, keeps_all: bool) -> None:
        self.keeps_all = keeps_all
        self.output, self.latest, self.rank = output, output / "latest", rank
        self.optimizer_file = f"optimizer-{rank}.pt"
        output.mkdir(parents=True, exist_ok=True)
        # A copy of the folder may have lost the link.
        files = [] if self.latest.exists() else output.glob("step-*/finetune.json")
        self.newest = max(files, key=lambda f: _read(f)["step"], default=self.latest / "-").parent

    def read_state(self) -> dict[str, Any]:
        """The step and the settings of the run so far. It is empty if there is none."""
        if not self.newest.exists():
            return {}
        state = _read(self.newest / "finetune.json")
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
        state = torch.load(self.newest / self.optimizer_file)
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
        folder = self.output / f"step-{state['step']}"
        folder.mkdir(exist_ok=True)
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
            (folder / "finetune.json").write_text(json.dumps({"version": VERSION, **state}))
            previous = self.newest.resolve()
            if self.latest.is_dir() and not self.latest.is_symlink():
                # A copy has made a folder of the link.
                previous = self.latest.rename(self.output / f"step-{uuid.uuid4().hex}").resolve()
            link = self.output / "latest.new"
            link.unlink(missing_ok=True)
            link.symlink_to(folder.name)
            link.replace(self.latest)
            self.newest = self.latest
            is_ours = previous.parent == self.output.resolve() and previous.name.startswith("step-")
            if is_ours and not self.keeps_all:
                shutil.rmtree(previous)
