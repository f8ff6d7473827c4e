"""Sets a model up for training, and takes the steps."""

import argparse
import datetime
import hashlib
import os
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from megaweave import hf
from megaweave.cli import _job
from megaweave.cli._tuning import bases, data, memory
from megaweave.cli._tuning.checkpoints import Checkpoints, claiming, own
from megaweave.cli._tuning.stops import deferring_stops
from megaweave.hf._families import find_experts, parameter_names
from megaweave.hf._fuse import context_of
from megaweave.hf._models import gguf_bytes, load_configs

# The options that a resumed run must share with the run that it continues.
_FIXED = """
    lora batch_size sequence_length learning_rate max_norm only dtype seed quantize precision model
"""
_ATTENTION = r"(att(n|ention)\..*|\.[qkvo]_proj)(?<!kv_b_proj)$"


def _add_adapter(model: Any, options: argparse.Namespace) -> Any:
    """On the experts, and on attention but for DeepSeek's latent weight."""
    from peft import LoraConfig, get_peft_model

    linear = [path for path, each in model.named_modules() if isinstance(each, nn.Linear)]
    attention = [path for path in linear if re.search(_ATTENTION, path)]
    experts = {
        f"{path.rpartition('.')[2]}.{name}"
        for path, each in find_experts(model).items()
        for name in parameter_names(each)[:2]
    }
    config = LoraConfig(
        r=options.lora,
        lora_alpha=2 * options.lora,
        target_modules=sorted({".".join(path.split(".")[-2:]) for path in attention}),
        target_parameters=sorted(experts),
        task_type="CAUSAL_LM",
    )
    return get_peft_model(model, config)


def _choose_parameters(model: nn.Module, pattern: str) -> list[nn.Parameter]:
    candidates = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for name, parameter in candidates.items():
        parameter.requires_grad_(bool(re.search(pattern, name)))
    if not (chosen := [each for each in candidates.values() if each.requires_grad]):
        raise ValueError(f"--only {pattern!r} matches no parameter, such as {[*candidates][-1]}")
    return chosen


def _check_room(options: argparse.Namespace, length: int, ranks: int) -> int:
    config, tokens = load_configs(options.model)[0], options.batch_size * length
    if length > (context := context_of(config)):
        raise ValueError(f"the model's context has {context} tokens: lower --sequence-length")
    is_packed = options.quantize or getattr(config, "quantization_config", None)
    if (is_packed or gguf_bytes(options.model)) and not options.lora:
        raise ValueError("quantised weights and those of a GGUF file are frozen. Pass --lora")
    with torch.device("meta"):
        dtype = {} if options.dtype == "auto" else {"dtype": options.dtype}
        outline = AutoModelForCausalLM.from_config(config, **dtype)
        find_experts(outline)
        outline = _add_adapter(outline, options) if options.lora else outline
    _choose_parameters(outline, options.only)
    needed = memory.estimate(outline, options, tokens, ranks, _job.ranks_here())
    if needed > (room := memory.available()):
        raise ValueError(
            f"this run needs at least {needed / 1e9:.1f} GB, and {room / 1e9:.1f} GB are free. Try "
            "--lora, --quantize, --recompute, --only, or a lower --batch-size or --sequence-length"
        )
    return needed


def _load(options: argparse.Namespace, group: _job.Group, resumed: str | None) -> Any:
    torch.manual_seed(options.seed)
    model = _job.load_model(options, group, None if options.lora else resumed)
    if hasattr(model, "peft_config"):
        raise ValueError(f"{options.model} is an adapter. To go on with it, repeat its command")
    if options.recompute:
        model.gradient_checkpointing_enable()
    if options.lora:
        model = _add_adapter(model, options)
        if os.path.exists(options.model):
            model.peft_config["default"].base_model_name_or_path = options.model
        if resumed:
            # PEFT would look for it on the Hub.
            if not os.path.exists(file := os.path.join(resumed, "adapter_model.safetensors")):
                raise ValueError(f"{file} is missing")
            model.load_adapter(resumed, "default", is_trainable=True)
    return model


def _set_up(model: Any, options: argparse.Namespace) -> tuple[list[nn.Parameter], Any]:
    """Returns the parameters to train, now in fp32, and what makes others fit them."""
    dtype, parameters = model.dtype, _choose_parameters(model, options.only)
    for parameter in parameters:
        parameter.data = parameter.data.float()
    # Weights may still lie in the mapped file, whose alignment can change how BLAS rounds.
    for parameter in () if options.lora else model.parameters():
        if own(parameter).data_ptr() % 64:
            parameter.data = parameter.data.clone()
    casts = dtype != torch.float32 and not options.lora
    return parameters, torch.autocast("cpu", dtype if casts else None, casts, cache_enabled=False)


def _summed(value: torch.Tensor, group: _job.Group) -> float:
    value = value.detach().clone()
    if group:
        dist.all_reduce(value, group=group)
    return float(value)


@torch.no_grad()
def _held_out_loss(model: Any, held: list[data.Sequence], group: _job.Group) -> float:
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    total = torch.zeros(())
    model.eval()
    for index in range(rank, len(held) + -len(held) % ranks, ranks):
        # A rank without a sequence of its own must still serve its experts.
        row = held[index % len(held)]
        loss = model(**data.batch_of([row]), use_cache=False, output_router_logits=False).loss
        total += loss * row.targets * (index < len(held))
    model.train()
    return _summed(total, group) / sum(each.targets for each in held)


def _settle(options: argparse.Namespace, text: str, ranks: int, before: dict[str, Any]) -> Any:
    """This run's settings. Chat templates may write the date, so that is the first run's."""
    settings = {name: getattr(options, name) for name in _FIXED.split()}
    held_out = before.get("held_out", 0.05) if options.held_out is None else options.held_out
    return settings | {
        "ranks": ranks,
        "text": hashlib.sha256(text.encode()).hexdigest()[:16],
        # A run that began by learning chats as raw text goes on so.
        "chat": before.get("chat", data.is_chat(options.data, text)),
        "held_out": held_out,
        "today": before.get("today", datetime.date.today().isoformat()),
    }


def finetune(options: argparse.Namespace, group: _job.Group) -> None:
    text = data.read_text(options.data, options.encoding)
    with claiming(options.output, group.rank() if group else 0):
        _train(options, text, group)


def _train(options: argparse.Namespace, text: str, group: _job.Group) -> None:
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)

    def say(line: str) -> None:
        if rank == 0:
            tqdm.write(line)

    checkpoints = Checkpoints(options.output, rank, options.keep_checkpoints)
    before = checkpoints.read_state()
    settings, done = _settle(options, text, ranks, before), before.get("step", 0)
    checkpoints.check_settings(before, settings)
    if done >= options.steps:
        say(f"{checkpoints.newest} has had {done} steps already; raise --steps for more")
        return
    if options.lora:
        options.model, settings["base"] = bases.settle(
            options.model, checkpoints.newest if done else None, before.get("base")
        )
    resumed = str(checkpoints.newest) if done else None
    tokenizer, length = hf.load_tokenizer(resumed or options.model), options.sequence_length
    if settings["chat"]:
        items, cut = data.read_chats(tokenizer, options.data, text, length, settings["today"])
        if cut:
            say(f"{cut} of {len(items)} chats are cut at --sequence-length {length}")
    else:
        items = [[each] for each in data.cut_text(tokenizer, text, length)]
    sequences, held = data.split(items, settings["held_out"], options.seed)
    longest = max(len(each.ids) for each in sequences)
    needed = _check_room(options, longest, ranks)
    if group:
        dist.barrier(group)

    # A checkpoint is in fp32, so "auto" stands for what it was in the first run.
    options.dtype = before.get("loaded_dtype", options.dtype)
    model = _load(options, group, resumed).train()
    settings["loaded_dtype"] = str(model.dtype).removeprefix("torch.")
    parameters, autocast = _set_up(model, options)
    # Some families have parameters that text never reaches. Looking for them also keeps DDP from
    # rearranging its buckets after a run's first step, which would change the order of its sums.
    parallel = hf.data_parallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(parameters, lr=options.learning_rate, weight_decay=0, fused=True)
    if done:
        checkpoints.load_optimizer(optimizer)
    kind = "chats" if settings["chat"] else "pieces of text"
    say(
        f"{len(sequences)} {kind} of up to {longest} tokens, and {len(held)} held out; at least "
        f"{needed / 1e9:.1f} GB; starting at step {done + 1}"
    )

    def evaluate(step: int) -> None:
        if held:
            with autocast:
                say(f"step {step}: held-out loss {_held_out_loss(model, held, group):.4f}")

    evaluate(done)
    size = options.batch_size
    with (
        deferring_stops() as stops,
        tqdm(initial=done, total=options.steps, unit="step", disable=rank > 0) as bar,
    ):
        for step in range(done + 1, options.steps + 1):
            rows = data.draw(sequences, (step - 1) * ranks * size, ranks * size, options.seed)
            batch = data.batch_of(rows[rank * size :][:size])
            # With this, the mean of the ranks' losses is the mean over all their tokens.
            share = torch.tensor(sum(each.targets for each in rows) / ranks)
            torch.manual_seed(hash((options.seed, step, rank)))
            with autocast:
                loss = parallel(**batch, num_items_in_batch=share, use_cache=False).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(parameters, options.max_norm)
            if not norm.isfinite():
                raise ValueError(f"the gradient of step {step} is {norm}: lower --learning-rate")
            optimizer.step()
            optimizer.zero_grad()

            loss = _summed(loss, group) / ranks
            bar.set_postfix(loss=f"{loss:.4f}", norm=f"{norm:.2f}", refresh=False)
            bar.update()
            is_stopped = step < options.steps and _summed(torch.tensor(len(stops)), group)
            is_due = step % options.save_every == 0 or step == options.steps
            if is_due or is_stopped:
                checkpoints.save(settings | {"step": step}, model, tokenizer, optimizer)
            if is_stopped:
                say(f"stopped after step {step}; saved {checkpoints.latest}")
                if group:
                    dist.barrier(group)
                raise KeyboardInterrupt
            if is_due:
                evaluate(step)
    say(f"step {options.steps}: loss {loss:.4f}; saved {checkpoints.latest}")
