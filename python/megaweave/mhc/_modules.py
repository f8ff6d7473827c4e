"""The PyTorch modules for a boundary between two blocks, and for the one after the last block."""

from __future__ import annotations

import itertools
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from megaweave import _autograd
from megaweave._checks import check_tensor
from megaweave._operator import Tensors, option
from megaweave._sources import Source, check_plain
from megaweave._workspace import Placement
from megaweave.mhc._boundary import FLOATS, Boundary, Options

Device: TypeAlias = torch.device | str | None
Results: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
_Kind = TypeVar("_Kind", bound="_Base")

_PARAMETERS = ("phi", "alpha", "bias", "norm_weight")
_numbers = itertools.count()


def _label(name: str | None) -> str:
    return f"mhc {next(_numbers)}" if name is None else str(name)


def _require_class(role: str, module: Any, name: str) -> None:
    """By name, so that transformers need not be imported. A subclass might compute otherwise."""
    owners = [kind.__name__ for kind in type(module).__mro__ if "forward" in vars(kind)]
    if owners[:1] != [name]:
        raise TypeError(f"{role} must be a {name}, not {type(module).__name__}")
    check_plain(module)


def _float32(name: str, tensor: Tensor) -> Tensor:
    check_tensor(name, tensor, FLOATS)
    return tensor.float()


class _Base(Module):
    hidden_size: int = option("hidden_size", "_boundary")
    streams: int = option("streams", "_boundary")
    shifted: bool = option("shifted", "_boundary")
    eps: float = option("eps", "_boundary")
    norm_eps: float = option("norm_eps", "_boundary")

    phi: Parameter
    alpha: Parameter
    bias: Parameter
    norm_weight: Parameter | None
    _sources: tuple[Source, ...] = ()

    def __init__(
        self, options: Options, norm: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self._boundary = Boundary(options, Placement(None))
        for name, shape in zip(_PARAMETERS, options.shapes()[-4:], strict=True):
            parameter = None
            if norm if name == "norm_weight" else options.logits:
                parameter = Parameter(torch.empty(shape, device=device, dtype=dtype))
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self._boundary.options.logits:
            torch.nn.init.normal_(self.phi, std=0.02)
            torch.nn.init.constant_(self.alpha, 0.01)
            torch.nn.init.zeros_(self.bias)
        if self.norm_weight is not None:
            torch.nn.init.ones_(self.norm_weight)

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, streams={self.streams}, shifted={self.shifted}, "
            f"norm={self.norm_weight is not None}"
        )

    def _adopt(self: _Kind, source: Any, parameters: Tensors, norm: Any) -> _Kind:
        _require_class("input_norm", source.input_norm, "DeepseekV4UnweightedRMSNorm")
        self.phi, self.alpha, self.bias = parameters
        if norm is not None:
            _require_class("norm", norm, "DeepseekV4RMSNorm")
            if norm.variance_epsilon != self.norm_eps:
                raise ValueError(
                    f"norm has an epsilon of {norm.variance_epsilon} and {type(source).__name__} "
                    f"one of {self.norm_eps}; a boundary has the same for both"
                )
            self.norm_weight = norm.weight
        self._sources = tuple(Source(each) for each in (source, norm) if each is not None)
        return self.train(source.training)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is no longer tied to the modules that were adopted."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_sources": ()}

    def _cross(self, block_output: Tensor, residual: Any, pre: Any, post: Any, mix: Any) -> Tensors:
        for source in self._sources:
            source.check_plain()
        check_tensor("block_output", block_output, FLOATS)
        state: Tensors = (None,) * 4
        if not (residual is None and pre is None and post is None and mix is None):
            check_tensor("residual", residual, FLOATS)
            if residual.dtype == torch.float32:
                # Under autocast, a block returns 16 bits and the streams keep 32.
                block_output = block_output.float()
            pre = _float32("pre", pre) if self._boundary.options.shifted else None
            state = (residual, pre, _float32("post", post), _float32("mix", mix))
        operands = (block_output, *state, self.phi, self.alpha, self.bias, self.norm_weight)
        return _autograd.call(self._boundary, operands, self._boundary.flags)


class MegaMhc(_Base):
    """The boundary between two blocks: it mixes the residual streams, adds the last block's output,
    and makes the next mixes and the next block's input.

    Args:
        streams: The residual streams, from 1 to 8.
        shifted: The block's input is weighted by the incoming `pre`. Otherwise it is weighted by
            the new one, as in DeepSeek-V4, and the incoming one is ignored.
        sinkhorn_rounds: Rounds that balance the rows and columns of the mix.
        eps: Added to `pre`, to the mix and to Sinkhorn's sums.
        norm_eps: Added to both mean squares.
        norm: The block's input is RMS-normalised and scaled by `norm_weight`.
        name: Its label in traces and dumps. By default, boundaries are numbered as they are made.
    """

    sinkhorn_rounds: int = option("sinkhorn_rounds", "_boundary")

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        shifted: bool = True,
        sinkhorn_rounds: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        norm: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        name: str | None = None,
    ) -> None:
        options = Options(
            hidden_size, streams, sinkhorn_rounds, eps, norm_eps, bool(shifted), False, _label(name)
        )
        super().__init__(options, norm, device, dtype)

    @classmethod
    def from_module(
        cls, module: Any, norm: Module | None = None, *, name: str | None = None
    ) -> MegaMhc:
        """Shares the parameters of a DeepseekV4HyperConnection, and of the norm that follows it."""
        _require_class("module", module, "DeepseekV4HyperConnection")
        made = cls(
            module.fn.shape[1] // module.hc_mult,
            module.hc_mult,
            shifted=False,
            # The module divides the columns once, whatever its count.
            sinkhorn_rounds=max(1, module.hc_sinkhorn_iters),
            eps=module.hc_eps,
            norm_eps=module.input_norm.variance_epsilon,
            norm=False,
            device="meta",
            name=name,
        )
        return made._adopt(module, (module.fn, module.scale, module.base), norm)

    def forward(
        self,
        block_output: Tensor,
        residual: Tensor | None = None,
        pre: Tensor | None = None,
        post: Tensor | None = None,
        mix: Tensor | None = None,
    ) -> Results:
        """Returns the new residual, pre, post and mix, and the next block's input.

        The shapes are [..., H], [..., n, H], [..., n], [..., n] and [..., n, n]. With the first
        argument alone, that is the embedding and this is a model's first boundary.
        """
        results = self._cross(block_output, residual, pre, post, mix)
        return results[0], results[1], results[2], results[3], results[4]


class MegaMhcHead(_Base):
    """The boundary after a model's last block, which collapses the streams into one.

    Shifted, it weights them by the incoming `pre`, and has no `phi`, `alpha` or `bias`. Unshifted,
    it makes its own weights from those. The arguments are MegaMhc's.
    """

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        shifted: bool = True,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        norm: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        name: str | None = None,
    ) -> None:
        options = Options(hidden_size, streams, 1, eps, norm_eps, bool(shifted), True, _label(name))
        super().__init__(options, norm, device, dtype)

    @classmethod
    def from_module(
        cls, module: Any, norm: Module | None = None, *, name: str | None = None
    ) -> MegaMhcHead:
        """Shares the parameters of a DeepseekV4HyperHead, and of the norm that follows it."""
        _require_class("module", module, "DeepseekV4HyperHead")
        made = cls(
            module.hc_fn.shape[1] // module.hc_mult,
            module.hc_mult,
            shifted=False,
            eps=module.eps,
            norm_eps=module.input_norm.variance_epsilon,
            device="meta",
            name=name,
        )
        return made._adopt(module, (module.hc_fn, module.hc_scale, module.hc_base), norm)

    def forward(
        self, block_output: Tensor, residual: Tensor, pre: Tensor | None, post: Tensor, mix: Tensor
    ) -> Tensor:
        """Returns the hidden states, [..., H]."""
        hidden: Tensor = self._cross(block_output, residual, pre, post, mix)[4]
        return hidden
