"""What the examples share: joining torchrun's ranks, choosing threads, and reporting bad input."""

import argparse
import gc
import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers

import megaweave

Job = Callable[[argparse.Namespace, dist.ProcessGroup | None], None]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parser(description: str | None, dtype: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("model", help="a transformers MoE model: a name on the Hub, or a folder")
    result.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16"],
        default=dtype,
        help="of the weights; auto is the checkpoint's (default: %(default)s)",
    )
    result.add_argument(
        "--threads", type=positive, help="for each rank (default: its share of the cores)"
    )
    return result


def share_of_cores() -> int:
    """Megaweave's workers are PyTorch's threads, and torchrun leaves each rank only one."""
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if ranks_here > 1 and torch.get_num_threads() == 1:
        return max(1, len(os.sched_getaffinity(0)) // ranks_here)
    return torch.get_num_threads()


def run(job: Job, options: argparse.Namespace) -> None:
    """Calls `job` with the group of all ranks, or with None outside torchrun."""
    torch.set_num_threads(options.threads or share_of_cores())
    transformers.logging.disable_progress_bar()
    group = None
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("gloo")
        group = dist.group.WORLD
    try:
        job(options, group)
    except (ValueError, OSError, megaweave.Error) as error:
        sys.exit(f"{os.path.basename(sys.argv[0])}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if group is not None:
        # A model that still refers to the group would keep its threads running into the exit.
        gc.collect()
        dist.destroy_process_group()
