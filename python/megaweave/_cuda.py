"""What a call on CUDA tensors needs of PyTorch: their device, and its current stream."""

from collections.abc import Iterable

import torch
from torch import Tensor

from megaweave import _launch, _loader, _plain
from megaweave._checks import check_size

_workers = [0]


def set_gpu_workers(count: int | None) -> None:
    """The most SMs that this process's launches take. By default they take all, or on several ranks
    seven in eight."""
    _workers[0] = 0 if count is None else min(check_size("count", count), 4096)


def device_of(tensor: object) -> int | None:
    """The index of a CUDA tensor's device. None for anything else."""
    return tensor.get_device() if isinstance(tensor, Tensor) and tensor.is_cuda else None


def stream_of(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def options(device: int | None) -> bytes:
    """An mw_launch_options for that device, or for the CPU."""
    return (
        _launch.options() if device is None else _launch.options_on(stream_of(device), _workers[0])
    )


def check_call(device: int, names: Iterable[str], tensors: Iterable[object]) -> None:
    """Raises unless the library can run on x's `device`, and all the tensors are there."""
    if obstacle := _loader.cuda_obstacle():
        raise ValueError(
            f"x is on device cuda:{device}; it must be on the CPU, since the experimental CUDA "
            f"back end is not in use: {obstacle}"
        )
    for name, tensor in zip(names, tensors, strict=False):
        if type(tensor) in _plain.PACKED_CLASSES:
            raise ValueError(f"{name} is packed, and the CUDA back end reads no quantised weights")
        if isinstance(tensor, Tensor) and device_of(tensor) != device:
            raise ValueError(f"{name} is on device {tensor.device}, and x is on cuda:{device}")
