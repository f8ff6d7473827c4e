"""Usage: check_layers.py FILE...

Fails if a C file includes a header of a layer that it must not know.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. A file may include from its own layer and from those before it.
LAYERS = (
    "base",
    "formats",
    "kernels",
    "shmem",
    "graph",
    "runtime",
    "cuda",
    "diagnostics",
    "ops",
    "tools",
)

# What a layer must not know, although it lies below.
APART = {"graph": {"shmem"}, "shmem": {"kernels"}}

# The layers that a layer sees through their public headers alone.
PUBLIC_ONLY = {"ops": {"graph", "runtime", "shmem", "diagnostics"}}

# The layer of each public header, by the first word of its name.
PUBLIC = {
    "activation": "base",
    "dtype": "base",
    "status": "base",
    "version": "base",
    "weight": "base",
    "shmem": "shmem",
    "graph": "graph",
    "task": "graph",
    "image": "graph",
    "launch": "runtime",
    "program": "runtime",
    "workspace": "runtime",
    "mhc": "ops",
    "block": "ops",
    "gate": "ops",
    "adapter": "diagnostics",
    "diagnostics": "diagnostics",
    "moe": "ops",
    "decoder": "ops",
    "nodes": "ops",
    "slices": "ops",
    "stages": "ops",
    "megaweave": "ops",
}

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def layer_of(path: Path) -> str | None:
    if path.parts[0] == "include":
        return PUBLIC.get(path.stem.split("_")[0], path.name)
    if path.parts[0] == "src":
        return path.parts[1]
    return "tools" if path.parts[0] == "tools" else None


def find(file: Path, name: str) -> Path | None:
    """The project's header that `file` gets for `name`, relative to the project's root."""
    for folder in (file.parent, Path("include"), Path("src")):
        header = (folder / name).resolve()
        if header.is_file() and header.is_relative_to(Path.cwd()):
            return header.relative_to(Path.cwd())
    return None


def objection(file: Path, header: Path) -> str | None:
    own, other = layer_of(file), layer_of(header)
    if file.parts[0] in ("include", "examples") and header.parts[0] == "src":
        return "it is not public"
    if own is None:
        return None
    if other not in LAYERS:
        return "it belongs to no layer"
    if LAYERS.index(other) > LAYERS.index(own):
        return f"{other} lies above {own}"
    if other in APART.get(own, ()):
        return f"{own} must not know {other}"
    if other in PUBLIC_ONLY.get(own, ()) and header.parts[0] != "include":
        return f"{own} uses only the public interface of {other}"
    return None


def problems(file: Path) -> Iterator[str]:
    if layer_of(file) not in (*LAYERS, None):
        yield f"{file}: give it a layer in scripts/check_layers.py"
        return
    for number, line in enumerate(file.read_text().splitlines(), 1):
        match = INCLUDE.match(line)
        header = match and find(file, match[1])
        if header and (reason := objection(file, header)):
            yield f"{file}:{number}: cannot include {header}: {reason}"


if __name__ == "__main__":
    found = [problem for name in sys.argv[1:] for problem in problems(Path(name))]
    sys.exit("\n".join(found) or None)
