"""Show the stages, tasks and events of a built-in operator, or draw them for Graphviz."""

import argparse
import ctypes
from collections.abc import Callable, Mapping
from typing import NamedTuple

from megaweave import _loader


class _Operator(NamedTuple):
    function: str
    # The leading int64 fields of its options, by flag and with their defaults. The name is null.
    sizes: Mapping[str, int]
    has_name: bool
    has_ranks: bool


_OPERATORS = {
    "block": _Operator(
        "mw_block_plan",
        {
            "hidden_size": 1024,
            "intermediate_size": 512,
            "num_experts": 32,
            "top_k": 8,
            "shared_intermediate_size": 1024,
        },
        has_name=True,
        has_ranks=True,
    ),
    "gate": _Operator(
        "mw_gate_plan",
        {"hidden_size": 1024, "num_experts": 32, "top_k": 8},
        has_name=False,
        has_ranks=False,
    ),
    "moe": _Operator(
        "mw_moe_plan",
        {"hidden_size": 1024, "intermediate_size": 512, "num_experts": 32, "top_k": 8},
        has_name=True,
        has_ranks=True,
    ),
    "mhc": _Operator(
        "mw_mhc_plan", {"hidden_size": 4096, "streams": 4}, has_name=False, has_ranks=False
    ),
}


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
    fields = [0] * operator.has_name + [getattr(arguments, size) for size in operator.sizes]
    words = {"block": 11, "gate": 10, "moe": 9, "mhc": 7}[arguments.operator]
    options = (ctypes.c_int64 * words)(8 * words, *fields)
    place = (arguments.rank, arguments.ranks) if operator.has_ranks else ()
    image = ctypes.c_void_p()
    plan = getattr(library, operator.function)
    _loader.check(plan(options, *place, arguments.backward, ctypes.byref(image)))
    try:
        room = ctypes.c_size_t()
        describe = library.mw_image_describe
        _loader.check(describe(image, arguments.graphviz, None, room, ctypes.byref(room)))
        text = ctypes.create_string_buffer(room.value)
        _loader.check(describe(image, arguments.graphviz, text, room, None))
    finally:
        library.mw_image_destroy(image)
    print(text.value.decode(), end="")
    return 0
