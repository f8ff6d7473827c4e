"""The tensor type of sharded experts."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from megaweave._plain import PACKED_CLASSES
from megaweave._workspace import Placement, _restore
from megaweave.sharding._share import Share

if TYPE_CHECKING:
    from megaweave._workspace import AnyGroup

_PICKLE_VERSION = 1
REMEDY = "to_local() gives this rank's experts, and full_tensor(), called on every rank, all"


class ExpertShard(Tensor):
    """A tensor [E, ...] with an entry for each expert, of which this rank holds only its own.

    It has the whole tensor's shape. An operation on it gives the whole tensor's result, as a shard
    where the first axis survives, or raises an error. One that reads across the experts, such as
    a norm, is collective.
    """

    _local: Tensor
    _share: Share
    _dispatch: ClassVar[Callable[..., Any]]  # Set by `_operators`.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, local: Tensor, share: Share) -> ExpertShard:
        # A view of an ordinary tensor is an ordinary tensor, in inference mode too.
        if torch.is_inference_mode_enabled() and not local.is_inference():
            with torch.inference_mode(False):
                return cls(local, share)
        shard: ExpertShard = Tensor._make_wrapper_subclass(
            cls,
            (share.num_experts, *local.shape[1:]),
            strides=local.stride(),
            dtype=local.dtype,
            device=local.device,
        )
        shard._local, shard._share = local, share
        return shard

    def __init__(self, local: Tensor, share: Share) -> None:
        pass

    @staticmethod
    def from_local(local: Tensor, num_experts: int, ep_group: AnyGroup) -> ExpertShard:
        """Declares that `local` holds this rank's share of `num_experts`. It is not copied."""
        return label(local, Share(num_experts, Placement(ep_group)))

    def with_local(self, local: Tensor) -> ExpertShard:
        """Declares that `local` holds the same experts as this shard does. It is not copied."""
        return label(local, self._share)

    @property
    def local_experts(self) -> range:
        return self._share.experts

    def to_local(self) -> Tensor:
        """This rank's experts as a plain tensor in the same memory. Gradients flow through it."""
        if self.requires_grad and torch.is_grad_enabled():
            local: Tensor = _ToLocal.apply(self)
            return local
        return self._local

    def full_tensor(self) -> Tensor:
        """Collective. A plain copy of all ranks' experts, without a gradient."""
        return self._share.gather(self._local, "full_tensor()")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ExpertShard({self._local!r}, {self._share})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls._dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, ExpertShard):
            value = ExpertShard(own_part(value, self._share, "the new data").clone(), self._share)
        check_same(value._share, self._share, "the new data")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._local = value._local

    # What reads a tensor's memory, as safetensors does, would take the shape at its word.

    def _refuse_memory(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"a shard has no memory of the whole tensor to read or save: it holds {self._share}. "
            f"Save with torch.distributed.checkpoint or save_pretrained. {REMEDY}"
        )

    data_ptr = numpy = tolist = share_memory_ = __dlpack__ = _refuse_memory

    def storage(self) -> NoReturn:
        raise NotImplementedError(f"a shard has no storage of its own. {REMEDY}")

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Code that packs parameters into flat buffers compares this first."""
        return "megaweave.ExpertShard" if dtype is None else super().type(dtype, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = _like(self, ExpertShard(self._local.clone(), self._share))
        twin.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Collective, since a file that rank 0 alone wrote would lack the others' experts. Once the
        group has broken, each rank may save what it has."""
        share = self._share
        if not self.is_meta and type(self._local) is Tensor and share.can_meet():
            share.meet("torch.save and pickle, each with a file of its own")
        _, place = share.placement.__reduce__()
        flags = (self.requires_grad, isinstance(self, nn.Parameter))
        return _unpickle, (_PICKLE_VERSION, self._local, share.num_experts, place, *flags)

    # torch.compile's protocol.

    def __tensor_flatten__(self) -> tuple[list[str], Share]:
        return ["_local"], self._share

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], share: Share, *_: object) -> ExpertShard:
        return ExpertShard(inner["_local"], share)

    def _stable_hash_for_caching(self) -> str:
        return repr((self._share, self.shape, self.stride(), self.dtype, self.requires_grad))

    # torch.distributed.checkpoint's protocol. A rank without experts has no chunk.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        offsets = torch.Size((self.local_experts.start, *[0] * (self.dim() - 1)))
        return [ChunkStorageMetadata(offsets, self._local.shape)] if self.local_experts else []

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        if _savers() < self._share.placement.size:
            raise ValueError(
                f"{name} holds {self._share}, but this checkpoint is written by fewer ranks. Save "
                "on all of them, in a torch.distributed group and without no_dist"
            )
        properties = metadata.TensorProperties(self.dtype, requires_grad=self.requires_grad)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, _: object) -> Tensor:
        return self._local


def _savers() -> float:
    """The ranks in the checkpoint that is being planned. It checks that chunks cover their tensor
    only if there are several, and does not tell a tensor their number."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_saver = frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint")
        if is_saver and "distW" in frame.f_locals:
            return int(frame.f_locals["distW"].get_world_size())
    return float("inf")


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: ExpertShard) -> Tensor:
        ctx.share = shard._share
        ctx.set_materialize_grads(False)
        return shard._local.view_as(shard._local)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else ExpertShard(gradient, ctx.share)


def is_packed(weight: object) -> bool:
    """Whether it is a PackedTensor, or a shard of one."""
    return type(weight._local if type(weight) is ExpertShard else weight) in PACKED_CLASSES


def to_local(operand: Any, placement: Placement) -> Any:
    """What a layer with that placement reads of an operand."""
    if not isinstance(operand, ExpertShard):
        return operand
    if operand._share.key[1:] != (placement.rank, placement.size):
        raise ValueError(
            f"a shard holds {operand._share}, but the layer runs as rank {placement.rank} of "
            f"{placement.size}"
        )
    return operand.to_local()


def _like(model: Tensor, shard: ExpertShard) -> Tensor:
    if isinstance(model, nn.Parameter):
        return nn.Parameter(shard, model.requires_grad)
    return shard.requires_grad_(model.requires_grad)


def _unpickle(
    version: int,
    local: Tensor,
    num_experts: int,
    place: tuple[int, int, bool],
    requires_grad: bool,
    is_parameter: bool,
) -> Tensor:
    if version != _PICKLE_VERSION:
        raise ValueError(f"this shard has format version {version}: it takes a newer Megaweave")
    shard = label(local, Share(num_experts, _restore(*place)))
    return (
        nn.Parameter(shard, requires_grad) if is_parameter else shard.requires_grad_(requires_grad)
    )


torch.serialization.add_safe_globals([_unpickle])


def label(local: Tensor, share: Share) -> ExpertShard:
    if isinstance(local, ExpertShard) or local.shape[:1] != (len(share.experts),):
        raise ValueError(
            f"this rank holds {share}, so its part is a plain tensor [{len(share.experts)}, ...], "
            f"not {type(local).__name__} {list(local.shape)}"
        )
    return ExpertShard(local.detach(), share)


def check_same(found: Share, wanted: Share, name: str) -> None:
    if found.key != wanted.key:
        raise ValueError(
            f"{name} holds {found}, but this rank has {wanted}. A checkpoint of all experts, or "
            "one of torch.distributed.checkpoint, loads on any rank"
        )


def own_part(value: Tensor, share: Share, name: str) -> Tensor:
    """This rank's experts in a shard or a whole tensor. Any other is refused."""
    if isinstance(value, ExpertShard):
        check_same(value._share, share, name)
        return value._local
    if value.shape[:1] != (share.num_experts,):
        raise ValueError(
            f"{name} has shape {list(value.shape)}, and nothing says which of the "
            f"{share.num_experts} experts it holds. If it is known to be this rank's shard, say so "
            "with parameter.with_local(tensor)"
        )
    return share.select(value.detach())
