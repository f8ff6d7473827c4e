"""A graph's tensors, scopes and stages, on which the nodes are built."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megaweave import _abi, _loader
from megaweave._abi import AccessMode, Dtype, Role, Span
from megaweave._checks import check_size
from megaweave._workspace import Placement
from megaweave.graph._cache import CacheForm
from megaweave.graph._program import DTYPES, Port, Program
from megaweave.graph._weights import Bound
from megaweave.sharding._slice import local_of

if TYPE_CHECKING:
    from megaweave._workspace import AnyGroup

_TORCH_DTYPES = {code: dtype for dtype, code in DTYPES.items()}


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor of a graph: a matrix, usually with a row for each token."""

    name: str
    columns: int
    _number: int = dataclasses.field(repr=False)
    _graph: object = dataclasses.field(repr=False)


def _dtype_code(dtype: torch.dtype | None) -> int:
    if dtype is not None and dtype not in DTYPES:
        raise TypeError(f"dtype is {dtype}; it must be one of {list(DTYPES)}")
    return Dtype.ANY_DTYPE if dtype is None else DTYPES[dtype]


def check_scale(scale: float) -> float:
    if not 1e-37 < abs(scale) < 1e38:
        raise ValueError(f"scale is {scale}; it must be finite, and not zero")
    return scale


def check_epsilon(value: float, name: str = "eps") -> float:
    if not 1e-37 < value < 1e38:
        raise ValueError(f"{name} is {value}; it must be positive and finite in float32")
    return value


class Builder:
    def __init__(self, name: str = "graph", ep_group: AnyGroup = None) -> None:
        self._library = _loader.library()
        self._title = name
        self._placement = Placement(ep_group)
        self._handle = ctypes.c_void_p()
        self._identity = object()
        self._scopes: list[str] = []
        self._counts: collections.Counter[tuple[str, ...]] = collections.Counter()
        self._inputs: list[Value] = []
        self._weights: dict[int, Bound] = {}
        self._caches: dict[int, CacheForm] = {}
        self._known: dict[tuple[int, bool, bool], int] = {}
        self._unwritten: set[int] = set()
        self._is_compiled = False
        create = self._library.mw_graph_create
        _loader.check(create(_abi.encode(name), self._placement.size, ctypes.byref(self._handle)))
        weakref.finalize(self, self._library.mw_graph_destroy, self._handle).atexit = False
        self._call("set_rank", self._placement.rank)

    def _call(self, function: str, *arguments: Any, result: Any = ctypes.c_int) -> Any:
        native = self._library[f"mw_graph_{function}"]
        native.restype = result
        passed = [ctypes.byref(a) if isinstance(a, ctypes.Structure) else a for a in arguments]
        returned = native(self._handle, *passed)
        _loader.check(self._library.mw_graph_check(self._handle))
        return returned

    def _spec(self, number: int) -> Any:
        spec = _abi.TensorSpec()
        _loader.check(self._library.mw_graph_tensor_spec(self._handle, number, ctypes.byref(spec)))
        return spec

    def _value(self, number: int) -> Value:
        spec = self._spec(number)
        return Value(spec.name.decode(errors="replace"), spec.columns, number, self._identity)

    def _number(self, value: Value | None) -> int:
        if value is None:
            return 0
        if not isinstance(value, Value):
            raise TypeError(f"a node takes a value of its graph here, not {type(value).__name__}")
        if value._graph is not self._identity:
            raise ValueError(f"{value.name} belongs to another graph")
        return value._number

    def _name(self, name: str | None, kind: str) -> str:
        """By default, the node's kind, numbered from its second use in a scope on."""
        if name is not None:
            return name
        self._counts[key := (*self._scopes, kind)] += 1
        return kind if self._counts[key] == 1 else f"{kind} {self._counts[key]}"

    def _tensor(self, name: str, **fields: Any) -> int:
        number: int = self._call("tensor", _abi.TensorSpec(name=_abi.encode(name), **fields))
        return number

    def _output(self, name: str, like: Value, columns: int, dtype: torch.dtype | None) -> int:
        """0 leaves it to the node, which makes it float32."""
        number = 0 if dtype is None else self.tensor(name, columns, like=like, dtype=dtype)._number
        self._unwritten.discard(number)
        return number

    def _weight(
        self, name: str, tensor: Tensor | None, axes: int, *, is_sharded: bool = False, **use: bool
    ) -> int:
        """`axes` is 1 for a vector and 2 for a matrix. One more is the experts'."""
        if tensor is None:
            return 0
        tensor = local_of(tensor)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() - axes not in (0, 1) or 0 in tensor.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; it must have elements and {axes} axes, or "
                "one more for the experts"
            )
        key = (id(tensor), axes == 1, is_sharded)
        known = self._weights.get(self._known.get(key, 0))
        # Tied weights add to one gradient.
        if known and (known.accumulate and use["accumulate"] if use else not known.is_gradient):
            return self._known[key]
        is_grouped = tensor.dim() > axes
        path = "/".join([*self._scopes, name])
        bound = Bound(path, tensor, axes == 1, is_grouped, is_sharded, tuple(tensor.shape), **use)
        bound.describe(bound.local(self._placement))
        number = self._tensor(
            name,
            role=Role.GRADIENT if use else Role.WEIGHT,
            rows=tensor.shape[-2] if axes == 2 else 1,
            columns=tensor.shape[-1],
            experts=len(tensor) if is_grouped else 0,
            sharded=is_sharded,
        )
        if known or (use and any(each.source is tensor for each in self._weights.values())):
            raise ValueError(f"{path} is a tensor that the graph uses already")
        self._weights[number] = bound
        self._known[key] = number
        return number

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Inside, the names of new nodes begin with "<name>/", in plans, traces and dumps too."""
        self._call("enter", _abi.encode(name))
        self._scopes.append(name)
        try:
            yield
        finally:
            self._scopes.pop()
            self._library.mw_graph_leave(self._handle)

    def input(
        self,
        name: str,
        columns: int,
        *,
        dtype: torch.dtype | None = None,
        rows: int | None = None,
        like: Value | None = None,
        bounds: Value | None = None,
        parts: int | None = None,
    ) -> Value:
        """A tensor [..., columns] that each call passes, in any dtype unless one is given.

        It has any number of rows, or `rows`, or those of `like`. With `bounds`, an int64 value of
        E + 1 rows, those are cut into a part for each expert of a grouped product. With `parts`,
        they are cut into so many equal ones, which flow through the graph independently.
        """
        number = self._tensor(
            name,
            role=Role.INPUT,
            dtype=_dtype_code(dtype),
            columns=check_size("columns", columns),
            rows=0 if rows is None else check_size("rows", rows),
            like=self._number(like),
            bounds=self._number(bounds),
            parts=self._spec(bounds._number).rows - 1 if bounds else parts or 0,
        )
        self._inputs.append(self._value(number))
        return self._inputs[-1]

    def tensor(
        self, name: str, columns: int, *, like: Value, dtype: torch.dtype = torch.float32
    ) -> Value:
        """A tensor in the workspace with the rows and the cut of `like`, for a stage to write."""
        model = self._spec(self._number(like))
        cut = {field: getattr(model, field) for field in ("parts", "grain", "bounds")}
        columns = check_size("columns", columns)
        code = _dtype_code(dtype)
        number = self._tensor(name, dtype=code, columns=columns, like=like._number, **cut)
        self._unwritten.add(number)
        return self._value(number)

    def stage(
        self,
        name: str,
        task: str,
        *,
        reads: Sequence[Value] = (),
        writes: Sequence[Value] = (),
        whole: Sequence[Value] = (),
        params: bytes = b"",
        scratch_bytes: int = 0,
    ) -> None:
        """Runs a task type that C code has registered, with a group for each part of its first
        tensor. Its accesses are its share of `reads` and `writes`, and then all of `whole`."""
        uses = (
            (AccessMode.READ, Span.OWN),
            (AccessMode.WRITE, Span.OWN),
            (AccessMode.READ, Span.ALL),
        )
        accesses = [
            _abi.Access(self._number(value), *use)
            for values, use in zip((reads, writes, whole), uses, strict=True)
            for value in values
        ]
        spec = _abi.StageSpec(
            name=_abi.encode(name),
            task=_abi.encode(task),
            params=params,
            params_bytes=len(params),
            accesses=(_abi.Access * len(accesses))(*accesses),
            access_count=len(accesses),
            scratch_bytes=scratch_bytes,
        )
        self._call("stage", spec)
        self._unwritten -= {value._number for value in writes}

    def _port(self, value: Value) -> Port:
        """Follows `like` to the inputs that give an output its rows and its dtype."""
        number, factor = value._number, 1
        spec = self._spec(number)
        while spec.like and not spec.rows:
            number, factor = spec.like, factor * spec.factor
            spec = self._spec(number)
        typed, typed_spec = value._number, self._spec(value._number)
        while typed_spec.dtype == Dtype.ANY_DTYPE and typed_spec.role != Role.INPUT:
            typed = typed_spec.like
            typed_spec = self._spec(typed)
        dtype = _TORCH_DTYPES.get(typed_spec.dtype)
        shape = value.columns, spec.rows, number, factor
        return Port(
            value.name, value._number, *shape, dtype, typed, self._spec(value._number).bounds
        )

    def compile(self, *outputs: Value, wave_tokens: int | None = None) -> Program:
        """Plans and verifies the graph, which takes no more nodes afterwards. It is not collective.

        With `wave_tokens`, a call with more rows in the first input makes several launches, which
        bounds the workspace. The graph must then treat each of those rows by itself.
        """
        if self._is_compiled:
            raise ValueError("the graph has been compiled already")
        ports = [self._port(value) for value in outputs if self._number(value)]
        inputs = [self._port(value) for value in self._inputs]
        for port in ports:
            if port.number in self._unwritten:
                raise ValueError(f"no stage writes the output {port.name}")
        for number in dict.fromkeys(port.number for port in ports):
            self._call("output", number)
        if wave_tokens is not None:
            check_size("wave_tokens", wave_tokens)
            sums = any(each.is_gradient for each in self._weights.values())
            if not self._inputs or sums or self._caches:
                raise ValueError("waves need an input, and can neither sum a gradient nor attend")
            for port in inputs:
                if port.bounds or not (port.rows or port.origin == inputs[0].number):
                    raise ValueError(f"for waves, {port.name} must be `like` the first input")
        image = ctypes.c_void_p()
        _loader.check(self._library.mw_graph_compile(self._handle, ctypes.byref(image)))
        self._is_compiled = True
        tensors = inputs, ports, self._weights, self._caches
        return Program(self._title, image, self._placement, *tensors, wave_tokens or 0)
