"""Usage: draw_chart.py [PERFORMANCE.md [CHART.svg]]

Draws the README's chart from the table of whole models of docs/performance.md, into docs/peers.svg.
"""

import io
import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"

# By their columns. The colours differ in lightness too.
COLOURS = {"Megaweave": "#00875f", "llama.cpp": "#e69f00"}
# Text stays text, and the same table gives the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "megaweave", "font.size": 9}


def read_rows(page: str) -> list[dict[str, str]]:
    table = re.search(r"(?ms)^## Whole models$.*?^(\|.*?)(?:\n\n|\Z)", page)
    if not table:
        sys.exit("the page has no table under the heading '## Whole models'")
    lines = table[1].splitlines()
    names, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def panel(axes: Axes, job: str, rows: list[dict[str, str]]) -> None:
    for slot, (name, colour) in enumerate(COLOURS.items()):
        places = [index + (slot - 0.5) * 0.4 for index in range(len(rows))]
        bars = axes.barh(places, [float(row[name]) for row in rows], 0.4, color=colour, label=name)
        axes.bar_label(bars, [row[name] for row in rows], padding=2, fontsize=8)
    details = [row["Job"].removeprefix(job).removeprefix(" of 512").lstrip(",") for row in rows]
    names = [f"{r['Model']} {r['Weights']}{d}" for r, d in zip(rows, details, strict=True)]
    axes.set_yticks(range(len(rows)), [name.replace("`", "") for name in names])
    axes.set(title=job.capitalize(), xlabel="tokens a second", xmargin=0.15)
    axes.invert_yaxis()


def draw(page: str) -> str:
    rows = read_rows(page)
    with matplotlib.rc_context(STYLE):
        figure = Figure((9.5, 3.6), layout="constrained")
        for axes, job in zip(figure.subplots(1, 2), ("prefill", "decode"), strict=True):
            panel(axes, job, [row for row in rows if row["Job"].startswith(job)])
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


if __name__ == "__main__":
    given = [Path(word) for word in sys.argv[1:]]
    source, target = [*given, *[DOCS / "performance.md", DOCS / "peers.svg"][len(given) :]]
    target.write_text(draw(source.read_text(encoding="utf-8")), encoding="utf-8")
