"""What the commands that run a model share: joining torchrun's ranks, threads, and loading."""

import argparse
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers

from megaweave import hf

Group = dist.ProcessGroup | None


def load_model(
    options: argparse.Namespace, group: Group, model: str | None = None, placement: str = "experts"
) -> Any:
    how = {key: getattr(options, key) for key in ("dtype", "quantize", "precision")}
    return hf.load(model or options.model, group, placement=placement, **how)


def report_path(model: Any) -> None:
    if not (path := hf.path_of(model)).is_fused:
        print(f"This model runs {path}", file=sys.stderr)


def ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _share_of_cores() -> int:
    """Megaweave's workers are PyTorch's threads, and torchrun leaves each rank only one."""
    if ranks_here() > 1 and torch.get_num_threads() == 1:
        return max(1, len(os.sched_getaffinity(0)) // ranks_here())
    return torch.get_num_threads()


def check_alone() -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("it starts its --ranks itself, and does not run under torchrun")


def run(job: Callable[[argparse.Namespace, Group], None], options: argparse.Namespace) -> int:
    """Calls `job` with the group of all ranks, or with None outside torchrun."""
    torch.set_num_threads(options.threads or _share_of_cores())
    group = None
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("gloo")
        group = dist.group.WORLD
        if dist.get_rank():
            transformers.logging.disable_progress_bar()
    job(options, group)
    if group is not None:
        # A model that still refers to the group would keep its threads running into the exit.
        gc.collect()
        dist.destroy_process_group()
    return 0
