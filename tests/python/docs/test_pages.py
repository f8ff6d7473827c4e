"""The manual names all that is public, and nothing that does not exist."""

import argparse
import importlib
import re
import runpy

import pytest

from megaweave import cli

from .pages import FENCE, PAGES, ROOT, read


def public_c_names():
    code = re.sub(r"(?s)/\*.*?\*/", "", "".join(map(read, ROOT.glob("include/megaweave/*.h"))))
    return set(re.findall(r"\b(?:mw|MW)_\w+", code)) - {"MW_API"}


def public_python_names():
    """What modules without an underscore export, each object under its shortest name."""
    package = ROOT / "python"
    paths = [path.relative_to(package).with_suffix("") for path in package.rglob("*.py")]
    modules = [".".join(path.parts).removesuffix(".__init__") for path in paths]
    names = {}
    for name in sorted((name for name in modules if "._" not in name), key=len):
        module = importlib.import_module(name)
        for export in getattr(module, "__all__", ()):
            names.setdefault(id(getattr(module, export)), f"{name}.{export}")
    return {name for name in names.values() if not name.endswith("__")} - set(modules)


def leaf_commands(name, parser):
    choices = [a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    if not choices:
        return {name}
    return {
        leaf for word, sub in choices[0].items() for leaf in leaf_commands(f"{name} {word}", sub)
    }


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def test_the_c_reference_has_every_name_under_its_header():
    names = public_c_names()
    assert len(names) > 200
    listed = set()
    for rows in re.split(r"(?m)^(?=\| \[)", read("docs/reference-c.md"))[1:]:
        header = read("docs/" + re.search(r"\]\((.*?)\)", rows)[1])
        own = quoted(rows.partition("\n\n")[0])
        assert own <= set(re.findall(r"\w+", header))
        listed |= own
    assert not sorted(names - listed), "add these to docs/reference-c.md"


def test_the_python_reference_has_every_name_under_its_module():
    listed = set()
    for section in read("docs/reference-python.md").split("\n## `")[1:]:
        module = section.partition("`")[0]
        for name, rest in re.findall(r"(?m)^\| `(\w+)` \|(.*)$", section):
            listed |= {f"{module}.{name}", *(f"{module}.{name}.{each}" for each in quoted(rest))}
    names = public_python_names()
    assert len(names) > 30
    assert not sorted(names - listed), "add these to docs/reference-python.md"


def test_every_command_and_variable_is_described():
    leaves = set()
    for name, module in cli._COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser())
        leaves |= leaf_commands(f"megaweave {name}", parser)
    assert "megaweave dump diff" in leaves
    assert not leaves - quoted(read("docs/reference-python.md"))
    sources = [*ROOT.glob("src/**/*.c"), *ROOT.glob("tools/**/*.c"), *ROOT.glob("python/**/*.py")]
    variables = set(re.findall(r'"(MEGAWEAVE_\w*[A-Z])"', "".join(map(read, sources))))
    assert "MEGAWEAVE_CHECK" in variables
    missing = variables - quoted("".join(map(read, PAGES)))
    assert not missing, "describe these in a page of docs/"


def anchors(text):
    headings = re.findall(r"(?m)^#+ (.*)$", FENCE.sub("", text))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_make_targets_exist(page):
    text = read(page)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", text)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(read(target)), f"{path}#{anchor}"
    targets = " ".join(re.findall(r"(?m)^([\w -]+):", read("Makefile"))).split()
    commands = " ".join([*quoted(text), *(code for _, code in FENCE.findall(text))])
    assert set(re.findall(r"\bmake ([\w-]+)", commands)) <= set(targets)


def test_the_readme_leads_to_every_page():
    assert not [page for page in PAGES[1:] if f"]({page}" not in read("README.md")]


def test_the_chart_shows_the_current_table():
    draw = runpy.run_path(str(ROOT / "scripts/draw_chart.py"))["draw"]
    drawn, stored = (
        re.findall(r">([^<]+)</text>", chart)
        for chart in (draw(read("docs/performance.md")), read("docs/peers.svg"))
    )
    assert len(drawn) > 40
    assert drawn == stored, "run scripts/draw_chart.py"
