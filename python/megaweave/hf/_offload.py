"""Sharded experts that a device_map puts on "disk".

accelerate's offloading puts plain tensors into a module for each call, from files that may hold all
experts. So the experts are taken out of its hands: each rank writes its own to a file and maps it.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..sharding import ExpertShard
from ._placement import placement_of


def _in_file(values: Tensor, folder: str | None) -> Tensor:
    """The file has no name once this returns, so it goes with the tensor."""
    if not values.numel():
        return values
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        # A write to the mapping would report a full disk as SIGBUS.
        file.write(values.contiguous().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, True, values.numel(), dtype=values.dtype).view(
            values.shape
        )


def _keep_on_cpu(model: nn.Module, device_map: dict[str, Any], path: str) -> bool:
    """Whether the module at `path` was to go to disk. If so, only those around it still do."""
    steps = path.split(".")
    ancestors = [".".join(steps[:depth]) for depth in range(len(steps) + 1)]
    placed = [name for name in ancestors if name in device_map]
    if not placed or device_map[placed[-1]] != "disk":
        return False
    for name in ancestors[ancestors.index(placed[-1]) : -1]:
        module = model.get_submodule(name)
        del device_map[name]
        places = dict.fromkeys((*module._parameters, *module._buffers), "cpu")
        for member, place in (places | dict.fromkeys(module._modules, "disk")).items():
            device_map.setdefault(f"{name}.{member}".lstrip("."), place)
    device_map[path] = "cpu"
    return True


def unlabel(model: nn.Module) -> None:
    """Gives the experts plain parameters, for code that would take them apart. `find_shards` or an
    assignment makes shards of them again."""
    for experts in filter(placement_of, model.modules()):
        for name, shard in experts._parameters.items():
            if isinstance(shard, ExpertShard):
                experts._parameters[name] = nn.Parameter(shard._local, shard.requires_grad)


@contextlib.contextmanager
def keep_experts_in_files(
    model: nn.Module, load_config: Any, offload_index: dict[str, Any] | None
) -> Iterator[None]:
    """Around a load. It changes the load's device_map and its index of offloaded tensors."""
    device_map = load_config.device_map or {}
    offloaded = {
        module: path
        for path, module in model.named_modules()
        if placement_of(module) and _keep_on_cpu(model, device_map, path)
    }
    prefixes = tuple(f"{path}." for path in offloaded.values())
    for key in [key for key in offload_index or () if key.startswith(prefixes)]:
        del offload_index[key]  # type: ignore[union-attr]

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if module in offloaded and isinstance(parameter, ExpertShard):
            local = _in_file(parameter._local, load_config.disk_offload_folder)
            parameter.data = parameter.with_local(local)

    with register_module_parameter_registration_hook(move):
        yield
