"""A compiled graph: one foreign call for each launch."""

import contextlib
import ctypes
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from megaweave import _abi, _image, _launch, _loader, _plain
from megaweave._checks import check_size, check_tensor
from megaweave._errors import Error
from megaweave._locks import Locked
from megaweave._workspace import Placement, Workspace
from megaweave.graph._cache import CacheForm
from megaweave.graph._weights import Bound, Places

DTYPES = {**_launch.DTYPES, torch.bool: _abi.Dtype.BYTE.value}


class Port(NamedTuple):
    """An input or an output. The numbers are those of the graph's tensors."""

    name: str
    number: int
    columns: int
    rows: int  # Or 0, and it has `factor` times those of the input `origin`.
    origin: int
    factor: int
    dtype: torch.dtype | None  # Or that of the input `typed_like`.
    typed_like: int
    bounds: int


def argument(number: int, matrix: Tensor) -> Any:
    stride = matrix.stride(0) if len(matrix) > 1 else 0
    view = matrix.data_ptr(), DTYPES[matrix.dtype], len(matrix), matrix.shape[1], stride
    return _abi.Argument(number, view)


class Program(Locked):
    """What `Graph.compile` returns. Call it with a tensor for each input, in order or by name.

    It returns new tensors: one, or a tuple for any other number of outputs. They have the leading
    axes of the input whose rows they follow. With an `ep_group`, each call is collective.
    """

    def __init__(
        self,
        name: str,
        image: ctypes.c_void_p,
        placement: Placement,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        weights: Mapping[int, Bound],
        caches: Mapping[int, CacheForm],
        wave_tokens: int,
    ) -> None:
        weakref.finalize(self, _loader.library().mw_image_destroy, image).atexit = False
        self._name = name
        self._image, self._placement, self._weights = image, placement, weights
        self._inputs, self._outputs, self._caches = inputs, outputs, caches
        self._wave = (
            {"wave_tensor": inputs[0].number, "wave_rows": wave_tokens} if wave_tokens else {}
        )
        self._written = [each.source for each in weights.values() if each.is_gradient]
        # The lock keeps a call from running on weights that another is about to let go of.
        super().__init__()
        self._workspace: Workspace | None = None
        self._close: Any = None
        self._places: Places | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Program cannot be copied or pickled: build its graph again")

    def plan(self) -> str:
        """Its tensors, stages and dependencies, for people to read."""
        return _image.describe(self._image, graphviz=False)

    def graphviz(self) -> str:
        """Its stages and their dependencies, as input for `dot`."""
        return _image.describe(self._image, graphviz=True)

    def workspace_stats(self) -> dict[str, int]:
        """Counts the launches and bytes of all that runs on its `ep_group`."""
        return self._placement.workspace().stats()

    def new_caches(self, slots: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """An empty one for each attention node, as [key heads, slots in whole pages, elements]. A
        copy into the first slots of a larger one keeps its tokens."""
        check_size("slots", slots)
        return [form.new(slots, dtype=dtype) for form in self._caches.values()]

    def _match_caches(self, caches: Sequence[Tensor]) -> dict[int, Tensor]:
        if len(caches) != len(self._caches):
            raise TypeError(f"the graph needs the {len(self._caches)} `caches` of new_caches()")
        for form, cache in zip(self._caches.values(), caches, strict=True):
            check_tensor("a cache", cache, tuple(_launch.FLOATS))
            _plain.check_memory("a cache", cache)
            fits = cache.dim() == 3 and cache.shape[::2] == (form.heads, form.slot_elements)
            if not (fits and cache.is_contiguous()):
                raise ValueError(f"a cache of shape {list(cache.shape)} is not from new_caches()")
        return {number: each.flatten(1) for number, each in zip(self._caches, caches, strict=True)}

    def _open(self, workspace: Workspace) -> None:
        if workspace is self._workspace:
            return
        library, handle = _loader.library(), ctypes.c_void_p()
        _loader.check(
            library.mw_program_create(workspace.handle, self._image, ctypes.byref(handle))
        )
        if self._workspace is not None:
            self._close()
        self._close = weakref.finalize(self, library.mw_program_destroy, handle)
        self._close.atexit = False
        self._workspace, self._handle, self._places = workspace, handle, None

    def _bind(self) -> None:
        """Once, and again when a weight has moved, as after `module.to(dtype)`."""
        if self._places and self._places.hold():
            return
        held = [each.local(self._placement) for each in self._weights.values()]
        arguments = [
            _abi.Argument(
                number, weight=ctypes.pointer(each.describe(local)), accumulate=each.accumulate
            )
            for (number, each), local in zip(self._weights.items(), held, strict=True)
        ]
        array = (_abi.Argument * len(arguments))(*arguments)
        _loader.check(_loader.library().mw_program_bind(self._handle, array, len(arguments)))
        self._held = held
        self._places = Places(each.source for each in self._weights.values())

    def _match(self, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> dict[int, Tensor]:
        names = [port.name for port in self._inputs]
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            raise TypeError(
                f"the graph's inputs are {names}; it got {len(args)} in order and {list(kwargs)}"
            )
        tensors = _plain.settle(names, [*args, *(kwargs[name] for name in names[len(args) :])])
        for port, tensor in zip(self._inputs, tensors, strict=True):
            check_tensor(port.name, tensor, (port.dtype,) if port.dtype else tuple(DTYPES))
            if tensor.shape[-1:] != (port.columns,) and port.columns > 1:
                raise ValueError(
                    f"{port.name} has shape {list(tensor.shape)}; it must be [..., {port.columns}]"
                )
            if port.rows and tensor.numel() != port.rows * port.columns:
                raise ValueError(f"{port.name} must have {port.rows} rows")
        learning = (*tensors, *(each.source for each in self._weights.values()))
        if torch.is_grad_enabled() and any(each.requires_grad for each in learning):
            raise ValueError("a graph has no autograd, so call it under torch.no_grad()")
        return {port.number: each for port, each in zip(self._inputs, tensors, strict=True)}

    def _new_output(self, port: Port, given: dict[int, Tensor], rows: dict[int, int]) -> Tensor:
        leading: Sequence[int] = (port.factor * (port.rows or rows[port.origin]),)
        if not port.rows and given[port.origin].shape[:-1].numel() == leading[0]:
            leading = given[port.origin].shape[:-1]
        dtype = port.dtype or given[port.typed_like].dtype
        return torch.empty(*leading, port.columns, dtype=dtype, device="cpu")

    def _prepare(self, given: dict[int, Tensor]) -> tuple[dict[int, Tensor], list[Tensor]]:
        """Every argument as a matrix, and the outputs."""
        matrices = {
            port.number: given[port.number].detach().contiguous().view(-1, port.columns)
            for port in self._inputs
        }
        rows = {number: len(matrix) for number, matrix in matrices.items()}
        for port in self._inputs:
            if not port.rows and rows[port.number] != rows[port.origin]:
                raise ValueError(
                    f"{port.name} has {rows[port.number]} rows, and needs {rows[port.origin]}"
                )
            if port.bounds in matrices:
                edges = matrices[port.bounds].flatten().tolist()
                if edges != sorted(edges) or (edges[0], edges[-1]) != (0, rows[port.number]):
                    raise ValueError(
                        f"the bounds of {port.name} must rise from 0 to its "
                        f"{rows[port.number]} rows"
                    )
        made = {port.number: self._new_output(port, given, rows) for port in self._outputs}
        matrices |= {number: each.view(-1, each.shape[-1]) for number, each in made.items()}
        return matrices, [made[port.number] for port in self._outputs]

    def _launch(self, arguments: Any, terms: bytes | None = None) -> None:
        """With the weights where they lay at the first launch, or at the last `_bind`."""
        if isinstance(arguments, list):
            arguments = (_abi.Argument * len(arguments))(*arguments)
        call = _abi.Call(
            arguments=arguments,
            argument_count=len(arguments),
            options=_launch.options(),
            terms=terms,
            **self._wave,
        )
        with self._lock:
            self._open(self._placement.workspace())
            if self._places is None:
                self._bind()
            with _launch.seen_by_torch(self._name):
                _loader.check(_loader.library().mw_program_run(self._handle, ctypes.byref(call)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Tensor, **kwargs: Any) -> Any:
        workspace = self._placement.workspace()
        with self._lock:
            try:
                caches = self._match_caches(kwargs.pop("caches", ()) if self._caches else ())
                if _plain.are_traced([*args, *kwargs.values()]):
                    raise TypeError("a graph's launch cannot be traced")
                matrices, outputs = self._prepare(self._match(args, kwargs))
                matrices |= caches
                self._open(workspace)
                self._bind()
            except Exception as error:
                with contextlib.suppress(Error):
                    workspace.refuse(str(error) or type(error).__name__)
                raise
            self._launch([*map(argument, matrices, matrices.values())])
        torch.autograd.graph.increment_version(self._written)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
