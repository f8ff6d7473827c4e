"""Small packages, written from text, whose module `app` has a function `main`."""

import importlib
import re
import sys
from contextlib import contextmanager
from pathlib import Path

from megaweave.codegen import expand_function

from . import fresh

# State shows in the later calls.
CALLS = "[main() for _ in range(3)]"


def read_cases(name):
    """`=== title` begins a case with its app.py, and `--- path` another file of it."""
    parts = re.split(r"^=== (.*)\n", (Path(__file__).parent / name).read_text(), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def write(root, package, text):
    """PKG in the text stands for the package's name."""
    parts = ["app.py", *re.split(r"^--- (.*)\n", text.replace("PKG", package), flags=re.M)]
    for name, content in {
        "__init__.py": "",
        **dict(zip(parts[::2], parts[1::2], strict=True)),
    }.items():
        path = root / package / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


@contextmanager
def imported(root, package):
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    try:
        yield importlib.import_module(f"{package}.app")
    finally:
        sys.path.remove(str(root))
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]


def expand(root, package):
    with imported(root, package) as app:
        return expand_function(app.main, primitives=(f"{package}.kernels",))


def text_of(expansion):
    return "\n".join((*expansion.imports, expansion.source))


def outcomes(root, expansions):
    """For each package, what the original gives and what its expansion gives."""
    jobs = []
    for package, expansion in expansions.items():
        jobs += [(f"from {package}.app import main", CALLS), (text_of(expansion), CALLS)]
    results = fresh.evaluate(jobs, [root])
    return dict(zip(expansions, zip(results[::2], results[1::2], strict=True), strict=True))
