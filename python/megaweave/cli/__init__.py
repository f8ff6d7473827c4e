"""The `megaweave` command.

Each subcommand is a module here whose docstring is its help, with `add_arguments(parser)` and
`run(arguments)`, which returns the exit status. All are imported for any command, so they import
what is slow inside `run`.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from megaweave import _loader
from megaweave._errors import Error
from megaweave.cli import chat, codegen, dump, finetune, generate, info, plan, serve, trace
from megaweave.diagnostics._text import plain

__all__ = ["main"]

_COMMANDS = {"generate": generate, "chat": chat, "serve": serve, "finetune": finetune}
_COMMANDS |= {"info": info, "plan": plan, "trace": trace, "dump": dump, "codegen": codegen}
_EXTRAS = {"generate": "hf", "chat": "hf", "serve": "serve", "finetune": "hf"}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        try:
            print("megaweave", _loader.native().manifest.version)
        except Error as error:
            parser.exit(1, f"megaweave: {error}\n")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a failed job or check, or 3 for an undecided one. Wrong usage gives 2."""
    parser = argparse.ArgumentParser(
        prog="megaweave", description="Run models, and inspect what runs.", allow_abbrev=False
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
        print(end="", flush=True)
    except BrokenPipeError:
        # A reader such as `head` has left. At exit, Python would flush again and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, ValueError, OSError) as error:
        problem = str(error)
    except ImportError as error:
        if arguments.command not in _EXTRAS:
            raise
        cause = str(error).partition(" Install with")[0].rstrip(".")
        problem = f"{cause}. It needs: pip install 'megaweave[{_EXTRAS[arguments.command]}]'"
    except KeyboardInterrupt:
        return 130
    except MemoryError:
        problem = "out of memory: the input is too large for this process"
    except RecursionError:
        problem = "the input is damaged: it is nested too deeply"
    else:
        return status
    # These quote names from files, which may hold anything.
    if arguments.command in ("trace", "dump"):
        problem = plain(problem)
    print(f"megaweave {arguments.command}: {problem}", file=sys.stderr)
    return 1
