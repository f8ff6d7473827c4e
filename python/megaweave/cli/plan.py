"""Show the stages, tasks and events of a built-in operator, or draw them for Graphviz."""

import argparse
import ctypes
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from megaweave import _abi, _image, _loader


class _Operator(NamedTuple):
    options: Any
    sizes: Mapping[str, int]  # By flag, with their defaults.
    has_ranks: bool


_EXPERTS = {"hidden_size": 1024, "intermediate_size": 512, "num_experts": 32, "top_k": 8}
_OPERATORS = {
    "block": _Operator(_abi.BlockOptions, {**_EXPERTS, "shared_intermediate_size": 1024}, True),
    "gate": _Operator(
        _abi.GateOptions, {"hidden_size": 1024, "num_experts": 32, "top_k": 8}, False
    ),
    "moe": _Operator(_abi.MoeOptions, _EXPERTS, True),
    "mhc": _Operator(_abi.MhcOptions, {"hidden_size": 4096, "streams": 4}, False),
}
_FIELDS = {"num_experts": "experts", "shared_intermediate_size": "shared_size"}


def _integer(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) < 1 << 31:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {(1 << 31) - 1}")
        return int(text)

    return integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    operators = parser.add_subparsers(dest="operator", required=True, metavar="OPERATOR")
    for name, operator in _OPERATORS.items():
        sub = operators.add_parser(name, help=f"the {name} operator", allow_abbrev=False)
        for size, default in operator.sizes.items():
            flag = "--" + size.replace("_", "-")
            sub.add_argument(flag, type=_integer(0), default=default, help=f"default: {default}")
        if operator.has_ranks:
            sub.add_argument("--ranks", type=_integer(1), default=1, help="default: 1")
            sub.add_argument("--rank", type=_integer(0), default=0, help="whose plan; default: 0")
        sub.add_argument("--backward", action="store_true", help="the backward pass")
        sub.add_argument("--graphviz", action="store_true", help="write input for `dot`")


def run(arguments: argparse.Namespace) -> int:
    library = _loader.library()
    operator = _OPERATORS[arguments.operator]
    fields = {_FIELDS.get(size, size): getattr(arguments, size) for size in operator.sizes}
    options = ctypes.byref(operator.options(**fields))
    place = (arguments.rank, arguments.ranks) if operator.has_ranks else ()
    image = ctypes.c_void_p()
    plan = getattr(library, f"mw_{arguments.operator}_plan")
    _loader.check(plan(options, *place, arguments.backward, ctypes.byref(image)))
    try:
        print(_image.describe(image, arguments.graphviz), end="")
    finally:
        library.mw_image_destroy(image)
    return 0
