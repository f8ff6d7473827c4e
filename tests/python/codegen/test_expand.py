"""Each expansion runs in a fresh interpreter, against its original in another."""

import dataclasses
import functools
import os
import subprocess
import sys

import pytest

from megaweave.codegen import expand_function

from . import packages

ORDINARY = packages.read_cases("ordinary.txt")
REFUSED = packages.read_cases("refused.txt")


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    root = tmp_path_factory.mktemp("ordinary")
    names = {title: f"case{number}" for number, title in enumerate(ORDINARY)}
    expansions, errors = {}, {}
    for title, package in names.items():
        packages.write(root, package, ORDINARY[title])
        try:
            expansions[package] = packages.expand(root, package)
        except Exception as error:
            errors[package] = error
    return root, names, expansions, errors, packages.outcomes(root, expansions)


@pytest.mark.parametrize("title", ORDINARY)
def test_ordinary_code_behaves_as_its_original(ordinary, title):
    _, names, expansions, errors, outcomes = ordinary
    package = names[title]
    if package in errors:
        raise errors[package]
    expansion = expansions[package]
    original, copy = outcomes[package]
    assert original.startswith("["), original
    assert copy == original, packages.text_of(expansion)
    assert list(expansion.imports) == sorted(set(expansion.imports))
    assert any(
        package in line for line in packages.text_of(expansion).splitlines() if "import " in line
    ) == title.endswith("+")


@pytest.mark.parametrize("title", REFUSED)
def test_what_source_cannot_reproduce_is_refused(tmp_path, title):
    _, symbol, reason = title.split(": ")
    packages.write(tmp_path, "refused", REFUSED[title])
    with pytest.raises(ValueError, match="cannot expand") as caught:
        packages.expand(tmp_path, "refused")
    assert reason in str(caught.value)
    assert f"{symbol} ({tmp_path}" in str(caught.value).split(": ")[0]


def test_a_refusal_names_the_place_and_the_chain_of_uses(tmp_path):
    text = "from .util import f\ndef main():\n    return f()\n--- util.py\n"
    packages.write(tmp_path, "chain", text + "def f():\n    return T\nT = []\nT.append(1)\n")
    with pytest.raises(ValueError, match="cannot expand") as caught:
        packages.expand(tmp_path, "chain")
    app, util = tmp_path / "chain/app.py", tmp_path / "chain/util.py"
    assert str(caught.value) == (
        f"cannot expand T ({util}:3): {util}:4 changes T at import. Uses: main -> f -> T\n"
        f"  main uses f at {app}:3\n  f uses T at {util}:2"
    )


def test_every_process_writes_the_same_bytes_without_torch(ordinary):
    root, _, expansions, _, _ = ordinary
    script = (
        "import sys, pathlib; from codegen import packages\n"
        "print(ascii([packages.expand(pathlib.Path(sys.argv[1]), p) for p in sys.argv[2:]]))\n"
        "assert not {'torch', 'megaweave._loader'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, root, *expansions]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": "7"}, text=True)
    assert output.strip() == ascii(list(expansions.values()))


def test_the_result_is_readable_and_frozen(tmp_path):
    app = "import math\nfrom .util import f\nK = 1\ndef main():\n    return f(K), math.pi\n"
    packages.write(tmp_path, "neat", app + "--- util.py\nK = 2\ndef f(x):\n    return x * K\n")
    expansion = packages.expand(tmp_path, "neat")
    assert expansion.imports == ("import math",)
    assert expansion.source == (
        "UTIL_K = 2\n\n\ndef f(x):\n    return x * UTIL_K\n\n\n"
        "K = 1\n\n\ndef main():\n    return f(K), math.pi\n"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        expansion.source = ""


TEXT = '''# About K.
K = "é"  # One letter.


# About main.
def main():
    """Café.

      Indented.
    """
    text = """a\\
\tb \x0c
""" + K  # Joined.
    return text
    # The end.
'''


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-8-sig"),
        b"#!/usr/bin/env python\n# -*- coding: latin-1 -*-\n" + TEXT.encode("latin-1"),
        TEXT.rstrip().encode(),
    ],
    ids=["plain", "crlf", "cr", "byte-order mark", "coding line", "no last newline"],
)
def test_comments_and_strings_come_through(tmp_path, content):
    packages.write(tmp_path, "text", "")
    (tmp_path / "text/app.py").write_bytes(content)
    assert packages.expand(tmp_path, "text").source == TEXT


def test_state_starts_from_its_initialiser(tmp_path):
    body = "def main():\n    global N\n    N += 1\n    CACHE[N] = object()\n"
    packages.write(tmp_path, "warm", "N = 0\nCACHE = {}\n" + body)
    with packages.imported(tmp_path, "warm") as app:
        cold = expand_function(app.main)
        app.main()
        assert expand_function(app.main) == cold
    assert cold.source.startswith("N = 0\nCACHE = {}\n")


@pytest.mark.parametrize(
    ("old", "new", "symbol"),
    [
        ("x + K", "x - K", "f"),
        ("x=1", "x=2", "f"),
        ("K = 3", "K = 4", "K"),
        ("K = 3", "K =", "main"),
    ],
)
def test_a_file_that_changed_since_its_import_is_refused(tmp_path, old, new, symbol):
    text = "K = 3\ndef f(x=1): return x + K\ndef main(): return f()\n"
    packages.write(tmp_path, "edited", text)
    with packages.imported(tmp_path, "edited") as app:
        packages.write(tmp_path, "edited", text.replace(old, new))
        with pytest.raises(ValueError, match=f"cannot expand {symbol} "):
            expand_function(app.main)


def test_a_patched_helper_is_refused(tmp_path):
    packages.write(tmp_path, "patched", "def f(): return 1\ndef main(): return f()\n")
    with packages.imported(tmp_path, "patched") as app:
        app.f = lambda: 2
        with pytest.raises(ValueError, match="cannot expand f .* patched"):
            expand_function(app.main)


def test_prefixes_match_whole_components(tmp_path):
    app = "from .ops import a\nfrom .ops_extra import b\ndef main(): return a(), b()\n"
    files = "--- ops.py\ndef a(): pass\n--- ops_extra.py\ndef b(): pass\n"
    packages.write(tmp_path, "parts", app + files)
    with packages.imported(tmp_path, "parts") as module:
        expand = functools.partial(expand_function, module.main)
        assert expand(primitives=["parts.ops"]).imports == ("from parts.ops import a",)
        assert expand(inline=["parts.ops"]).imports == ("from parts.ops_extra import b",)
        assert len(expand(inline=["part"]).imports) == 2


def test_the_runtime_is_always_a_primitive(tmp_path):
    packages.write(
        tmp_path, "user", "from megaweave._loader import library\ndef main(): library()\n"
    )
    with packages.imported(tmp_path, "user") as app:
        expansion = expand_function(app.main, inline=("user", "megaweave"))
    assert expansion.imports == ("from megaweave._loader import library",)


def test_a_script_expands_its_own_functions_but_cannot_export_a_class(tmp_path):
    (tmp_path / "script.py").write_text(
        "from megaweave.codegen import expand_function\nSEEN = []\nclass Box: pass\n"
        "def f(): SEEN.append(1)\ndef g(): return Box()\n"
        "print(expand_function(f).source)\nexpand_function(g)\n"
    )
    command = [sys.executable, tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.startswith("SEEN = []\n\n\ndef f()")
    assert "another process cannot import __main__" in done.stderr


def test_bad_arguments():
    with pytest.raises(ValueError, match="cannot expand len .* not a function with Python source"):
        expand_function(len)
    with pytest.raises(TypeError, match="expected a function"):
        expand_function("main")
    with pytest.raises(TypeError, match="inline must be a sequence"):
        expand_function(packages.write, inline="codegen")
    with pytest.raises(ValueError, match="primitives holds 'a.'"):
        expand_function(packages.write, primitives=["a."])
