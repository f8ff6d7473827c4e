"""A model's forward as one launch, or as its own code where a launch would differ from that."""

import inspect
import logging
import sys
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from .._locks import Locked
from .._sources import has_global_hooks
from .._workspace import Placement
from ..graph import Graph, Program
from ..models._decoder import Decoder
from ..models._families import FAMILIES
from ..models._sliced_decoder import SlicedDecoder
from . import _cache, _inspection, _linear, _tokens
from ._families import precision_of
from ._placement import group_of
from ._shard import shard_experts
from ._slices import OUTPUTS, UnsliceableError, collective, slices_of
from ._step import Step, count_chunks
from ._tokens import Tokens, UnusualError

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("megaweave")
ATTRIBUTE = "_megaweave_forward"
# transformers has renamed it, and takes both names.
CACHE = "cache" if "cache" in MoeCausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_FOLLOWED = {"input_ids", "attention_mask", "position_ids", CACHE, "use_cache", "return_dict"}
_FOLLOWED |= {"logits_to_keep", "labels", "shift_labels", "num_items_in_batch"}
# generate passes these on, and no model reads them.
_FOLLOWED |= {"tokenizer", "assistant_tokenizer"}


class Path(NamedTuple):
    """How a call runs. If it is not one launch, `reason` says why."""

    is_fused: bool
    reason: str | None = None

    def __str__(self) -> str:
        if self.is_fused:
            return "one launch a step"
        return f"the model's own code, with Megaweave's experts and linear layers: {self.reason}"


_COMPILED = Path(False, "the call is compiled")


class _Plan(NamedTuple):
    step: Step
    tokens: Tokens
    pages: list[Tensor]
    first: _cache.PagedLayer
    cache: Any
    past: int


def context_of(config: Any) -> int:
    """Its most tokens. Configurations that scale RoPE often keep the length from before."""
    config = config.get_text_config(decoder=True)
    length = getattr(config, "max_position_embeddings", None) or sys.maxsize
    rope = getattr(config, "rope_parameters", None) or {}
    scaled = (rope.get("factor") or 1) * rope.get("original_max_position_embeddings", length)
    return int(max(length, scaled))


class Forward(Locked):
    """What a fused model has as its `forward`. A copy builds its own graph at its first call."""

    def __init__(self, model: Any, replaced: Any) -> None:
        self._model, self._replaced = model, replaced
        super().__init__()
        self._snapshot: _inspection.Snapshot | None = None
        self._vote: Program | None = None
        self._reasons: set[str | None] = {None}
        self.last: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self._model, self._replaced)

    @property
    def __wrapped__(self) -> Any:
        return self._replaced or type(self._model).forward.__get__(self._model)

    def _run_own_code(self, *args: Any, **kwargs: Any) -> Any:
        """After a graph break, the compiler would look a bound method up again, and find this."""
        if self._replaced is not None:
            return self._replaced(*args, **kwargs)
        return type(self._model).forward(self._model, *args, **kwargs)

    def _build(self) -> Step | str:
        model = self._model
        if self._replaced is not None:
            return "its forward had been replaced"
        if reason := _inspection.obstacle(model):
            return reason
        precision = precision_of(model)
        try:
            kind = SlicedDecoder if self._slices else Decoder
            decoder = kind(model, self._group, precision)
            program = FAMILIES[type(model).__name__].build(decoder)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            return f"its graph cannot be built: {error}"
        return Step(model, program, precision, decoder.copies)

    def step(self) -> Step | str:
        """The graph of the model as it is now, or the reason why there is none."""
        with self._lock:
            if self._snapshot is None or not self._snapshot.holds():
                self._snapshot, self._slices = None, slices_of(self._model)
                self._group = self._slices.group if self._slices else group_of(self._model)
                self._names = list(inspect.signature(self.__wrapped__).parameters)
                self._step = self._build()
                self._snapshot = _inspection.Snapshot(self._model)
            return self._step

    def _check_call(self, call: dict[str, Any]) -> None:
        model = self._model
        if torch.is_grad_enabled() and (
            any(each.requires_grad for each in model.parameters())
            or _cache.learns(call.get(CACHE))
            or (self._slices and (model.training or call.get("labels") is not None))
        ):
            raise UnusualError("the call needs gradients")
        if _linear.is_watched() or torch.is_autocast_enabled("cpu"):
            raise UnusualError("the call runs under autocast, a transform or a function mode")
        if has_global_hooks():
            raise UnusualError("there is a global module hook")
        for name in OUTPUTS:
            if call.get(name, getattr(model.config, name, None)):
                raise UnusualError(f"the call asks for {name}")
        for name in call.keys() - _FOLLOWED:
            if call[name] is not None and name not in OUTPUTS:
                raise UnusualError(f"the call passes {name}")
        if call.get("input_ids") is None:
            raise UnusualError("the call has no input_ids")

    def _plan(self, step: Step, call: dict[str, Any]) -> _Plan:
        config, cache = self._model.config, call.get(CACHE)
        if cache is not None:
            if reason := _cache.obstacle(cache, len(step.forms)):
                raise UnusualError(reason)
            # Also for the model's own code, which would drop what lies before a window.
            _cache.adopt(cache, len(step.forms))
        self._check_call(call)
        if cache is None and (
            config.use_cache if call.get("use_cache") is None else call["use_cache"]
        ):
            cache = DynamicCache()
        past = 0 if cache is None else cache.get_seq_length()
        tokens = _tokens.read(call, past, cache is not None, step.vocabulary)
        batch, length = call["input_ids"].shape
        # Generating past the context is left to transformers, which warns.
        is_prompt = not past or 1 < length != call.get("logits_to_keep")
        if is_prompt and tokens.longest > context_of(config):
            raise ValueError(
                f"the prompt has {tokens.longest} tokens, and the model's context has "
                f"{context_of(config)}"
            )
        layers = _cache.adopt(DynamicCache() if cache is None else cache, len(step.forms))
        return _Plan(
            step, tokens, step.make_room(layers, batch, past + length), layers[0], cache, past
        )

    def _agree(self, chunks: int) -> list[int]:
        """Every rank's chunks. One that runs the model's own code has none."""
        group: Any = self._group
        if self._vote is None or self._vote._placement.group is not group:
            g = Graph("agreement on a step", group)
            self._vote = g.compile(g.all_reduce(g.input("chunks", group.size(), rows=1)))
        own = torch.zeros(1, group.size(), dtype=torch.float32, device="cpu")
        own[0, group.rank()] = chunks
        return [int(each) for each in self._vote(own).flatten().tolist()]

    def _plan_or_reason(self, step: Step | str, args: Any, call: dict[str, Any]) -> _Plan | str:
        if len(args) > len(self._names) - 1 or call.keys() & self._names[: len(args)]:
            return "its arguments do not fit"
        call.update(zip(self._names, args, strict=False))
        if "past_key_values" in call and CACHE not in call:
            call[CACHE] = call.pop("past_key_values")
        try:
            return step if isinstance(step, str) else self._plan(step, call)
        except UnusualError as reason:
            return str(reason)

    def _choose(self, args: Any, call: dict[str, Any]) -> tuple[_Plan | str, int]:
        step = self.step()
        try:
            plan = self._plan_or_reason(step, args, call)
            if self._slices and isinstance(plan, str):
                raise UnsliceableError(plan)
        except Exception as error:
            if self._group is not None:
                Placement(self._group).workspace().refuse(str(error))
            raise
        chunks = [0 if isinstance(plan, str) else count_chunks(plan.tokens)]
        if self._group is not None and not self._slices and type(self._model).__name__ in FAMILIES:
            chunks = self._agree(chunks[0])
        if 0 in chunks and not isinstance(plan, str):
            plan = f"rank {chunks.index(0)} runs it"
        return plan, max(chunks)

    def _run(self, plan: _Plan, chunks: int, call: dict[str, Any]) -> Any:
        model, (batch, length) = self._model, call["input_ids"].shape
        plan.step.copies.refresh(is_decoding=length == 1 and plan.past > 0)
        with collective():
            logits = plan.step.run(plan.tokens, plan.pages, plan.first, chunks)
        outputs = {"logits": logits.view(batch, -1, logits.shape[-1]), CACHE: plan.cache}
        if call.get("labels") is not None:
            extras = {k: call[k] for k in ("shift_labels", "num_items_in_batch") if k in call}
            outputs["loss"] = model.loss_function(
                outputs["logits"], call["labels"], vocab_size=model.config.vocab_size, **extras
            )
        for layer in () if plan.cache is None else plan.cache.layers:
            layer.length = plan.past + length
        result = MoeCausalLMOutputWithPast(**outputs)
        as_dict = call.get("return_dict")
        return (
            result
            if (model.config.return_dict if as_dict is None else as_dict)
            else result.to_tuple()
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            self.last = _COMPILED
            return self._run_own_code(*args, **kwargs)
        call = dict(kwargs)
        with collective():
            plan, chunks = self._choose(args, call)
        self.last = Path(False, plan) if isinstance(plan, str) else Path(True)
        if self.last.reason not in self._reasons:
            self._reasons.add(self.last.reason)
            _log.info("%s runs as %s", type(self._model).__name__, self.last)
        if isinstance(plan, str):
            return self._run_own_code(*args, **kwargs)
        return self._run(plan, chunks, call)


def fuse(model: Model) -> Model:
    """Makes each call of `model` one launch where it can be, and returns the model.

    Any other call runs the model's own code, with its experts and linear layers on Megaweave's
    kernels. `path_of` tells which. The model's experts may be sharded, before this or after.
    """
    # One of PEFT's has the model inside.
    inner = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), model)
    shard_experts(inner, group_of(inner))
    _linear.install(inner)
    if ATTRIBUTE not in vars(inner):
        inner.forward = Forward(inner, vars(inner).get("forward"))
        setattr(inner, ATTRIBUTE, inner.forward)
    return model


def path_of(model: nn.Module) -> Path:
    """How the model's last call ran. Before its first, how one of `generate` would."""
    for module in model.modules():
        forward: Forward | None = vars(module).get(ATTRIBUTE)
        if forward is not None and forward.last is not None:
            return forward.last
        if forward is not None:
            step = forward.step()
            return Path(False, step) if isinstance(step, str) else Path(True)
    raise ValueError("the model is not fused: call megaweave.hf.fuse, or megaweave.hf.load")
