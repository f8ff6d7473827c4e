"""Fine-tunes a transformers MoE model on a text file, with its experts on Megaweave.

    python examples/finetune.py ibm-granite/granite-3.1-1b-a400m-instruct book.txt --output tuned
    torchrun --standalone --nproc-per-node 2 examples/finetune.py MODEL book.txt --output tuned

OUTPUT/latest is an ordinary checkpoint. Run the same command again to resume from it: the result
has the same bits as that of a run that never stopped. All ranks must see the same OUTPUT.
"""

import argparse
import hashlib
import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

import common
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only
from tqdm import tqdm
from transformers import AutoTokenizer

import megaweave.hf
from megaweave import ExpertShard

# The options that a resumed run must share with the run that it continues.
FIXED = ("batch_size", "sequence_length", "learning_rate", "max_norm", "only", "dtype", "seed")


def read_text(path: Path, encoding: str) -> str:
    advice = "If it is text, name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        text = path.read_text(encoding)
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{path}: {error}. {advice}") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters. {advice}")
    return text.removeprefix("\ufeff")


def cut_sequences(tokenizer: Any, text: str, length: int) -> torch.Tensor:
    """Rows of equal length, so that the mean of the ranks' losses is the mean over all tokens."""
    # What looks like one of the model's control tokens is still text.
    ids = tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
    if len(ids) < 2 or not text.strip():
        raise ValueError("the file has too little text to learn from: it takes two tokens")
    length = min(length, len(ids))
    starts = [*range(0, len(ids) - length, length), len(ids) - length]
    return torch.tensor(ids).unfold(0, length, 1)[starts]


def draw(sequences: torch.Tensor, first: int, count: int, seed: int) -> torch.Tensor:
    """Part of an endless stream that is shuffled anew each epoch. It has no state to save."""
    rows = []
    for position in range(first, first + count):
        epoch, index = divmod(position, len(sequences))
        generator = torch.Generator().manual_seed(hash((seed, epoch)))
        rows.append(sequences[torch.randperm(len(sequences), generator=generator)[index]])
    return torch.stack(rows)


def own(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of it."""
    return tensor.to_local().detach() if isinstance(tensor, ExpertShard) else tensor


class Checkpoints:
    """Folders OUTPUT/step-N, of which the link OUTPUT/latest names the newest complete one."""

    def __init__(self, output: Path, settings: dict[str, object], rank: int) -> None:
        self.output = output
        self.latest = output / "latest"
        self.settings = settings
        self.rank = rank
        self.optimizer_file = f"optimizer-{rank}.pt"
        output.mkdir(parents=True, exist_ok=True)

    def steps_done(self) -> int:
        if not self.latest.exists():
            return 0
        state = json.loads((self.latest / "finetune.json").read_text())
        for name, value in self.settings.items():
            if state[name] != value:
                raise ValueError(
                    f"{self.output} holds a run with {name} {state[name]!r}, not {value!r}. Repeat "
                    f"its command, or choose a new --output and give {self.latest} as the model"
                )
        return int(state["step"])

    def load_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        state = torch.load(self.latest / self.optimizer_file)
        # The file's name says whose experts it holds.
        for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
            if isinstance(parameter, ExpertShard):
                for key, value in state["state"].get(index, {}).items():
                    if value.dim():
                        state["state"][index][key] = parameter.with_local(value)
        optimizer.load_state_dict(state)

    def save(self, step: int, model: Any, tokenizer: Any, optimizer: torch.optim.Optimizer) -> None:
        folder = self.output / f"step-{step}"
        folder.mkdir(exist_ok=True)
        # Given a path, torch.save reports a full disk without saying so.
        with (folder / self.optimizer_file).open("wb") as file:
            torch.save(tree_map_only(ExpertShard, own, optimizer.state_dict()), file)
        # This waits for all ranks, so their files are complete when it returns.
        model.save_pretrained(folder)
        if self.rank == 0:
            tokenizer.save_pretrained(folder)
            (folder / "finetune.json").write_text(json.dumps({"step": step, **self.settings}))
            previous = self.latest.resolve()
            link = self.output / "latest.new"
            link.unlink(missing_ok=True)
            link.symlink_to(folder.name)
            link.replace(self.latest)
            if previous.parent == self.output.resolve() and previous.name.startswith("step-"):
                shutil.rmtree(previous)


def choose_parameters(model: torch.nn.Module, pattern: str) -> list[torch.nn.Parameter]:
    for name, parameter in model.named_parameters():
        if not re.search(pattern, name):
            parameter.requires_grad_(False)
    chosen = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not chosen:
        raise ValueError(f"--only {pattern!r} matches no parameter; the last one is {name}")
    return chosen


def finetune(options: argparse.Namespace, group: dist.ProcessGroup | None) -> None:
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    text = read_text(options.text, options.encoding)
    settings = {name: getattr(options, name) for name in FIXED}
    settings.update(
        model=options.model, ranks=ranks, text=hashlib.sha256(text.encode()).hexdigest()[:16]
    )
    checkpoints = Checkpoints(options.output, settings, rank)
    done = checkpoints.steps_done()
    if done >= options.steps:
        if rank == 0:
            print(f"{checkpoints.latest} has had {done} steps already; raise --steps for more")
        return
    source = str(checkpoints.latest) if done else options.model
    tokenizer = AutoTokenizer.from_pretrained(source)
    sequences = cut_sequences(tokenizer, text, options.sequence_length)

    torch.manual_seed(options.seed)
    model = megaweave.hf.load_sharded(source, group, dtype=options.dtype).train()
    # Weights may still lie in the mapped file, whose alignment can change how BLAS rounds.
    for parameter in model.parameters():
        if own(parameter).data_ptr() % 64:
            parameter.data = parameter.data.clone()
    parameters = choose_parameters(model, options.only)
    # Some families have parameters that text never reaches. Looking for them also keeps DDP from
    # rearranging its buckets after a run's first step, which would change the order of its sums.
    parallel = megaweave.hf.data_parallel(
        model, find_unused_parameters=True, gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(parameters, lr=options.learning_rate, weight_decay=0, fused=True)
    if done:
        checkpoints.load_optimizer(optimizer)
    if rank == 0:
        size = sum(own(p).nbytes * (4 if p.requires_grad else 1) for p in model.parameters())
        print(
            f"{len(sequences)} sequences of {sequences.shape[1]} tokens; weights, gradients and "
            f"AdamW take {size / 1e9:.1f} GB a rank; starting at step {done + 1}",
            flush=True,
        )

    with tqdm(initial=done, total=options.steps, unit="step", disable=rank > 0) as bar:
        for step in range(done + 1, options.steps + 1):
            first = ((step - 1) * ranks + rank) * options.batch_size
            batch = draw(sequences, first, options.batch_size, options.seed)
            torch.manual_seed(hash((options.seed, step, rank)))
            loss = parallel(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(parameters, options.max_norm)
            if not norm.isfinite():
                raise ValueError(f"the gradient of step {step} is {norm}: lower --learning-rate")
            optimizer.step()
            optimizer.zero_grad()

            loss = loss.detach() / ranks
            if group:
                dist.all_reduce(loss, group=group)
            bar.set_postfix(loss=f"{loss:.4f}", norm=f"{norm:.2f}", refresh=False)
            bar.update()
            if step % options.save_every == 0 or step == options.steps:
                checkpoints.save(step, model, tokenizer, optimizer)
    if rank == 0:
        print(f"step {options.steps}: loss {loss:.4f}; saved {checkpoints.latest}")


def parse() -> argparse.Namespace:
    parser = common.parser(__doc__, dtype="float32")
    parser.add_argument("text", type=Path, help="the text file to learn from")
    parser.add_argument("--output", type=Path, required=True, help="the folder for checkpoints")
    for flag, kind, default, meaning in (
        ("--steps", common.positive, 100, "in all, with those of the run that is resumed"),
        ("--save-every", common.positive, 50, "steps between checkpoints"),
        ("--batch-size", common.positive, 1, "sequences for each rank and step"),
        ("--sequence-length", common.positive, 256, "tokens"),
        ("--learning-rate", float, 1e-5, "AdamW's, constant"),
        ("--max-norm", float, 1.0, "of the gradient over all ranks"),
        ("--only", str, ".", "train only the parameters whose names match this regular expression"),
        ("--encoding", str, "utf-8", "of the text file"),
        ("--seed", int, 0, "for shuffling and dropout"),
    ):
        parser.add_argument(
            flag, type=kind, default=default, help=f"{meaning} (default: {default})"
        )
    options = parser.parse_args()
    if options.sequence_length < 2:
        parser.error("--sequence-length must be at least 2")
    if not (0 < options.learning_rate < math.inf and options.max_norm > 0):
        parser.error("--learning-rate and --max-norm must be positive")
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only {options.only!r}: {error}")
    return options


if __name__ == "__main__":
    common.run(finetune, parse())
