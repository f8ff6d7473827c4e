"""Usage: draw_chart.py [PERFORMANCE.md [CHART.svg]]

Draws the README's chart from the forward table of docs/performance.md, into docs/peers.svg.
"""

import io
import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"

SHAPES = {"granite": "Granite 3 1B", "qwen": "Qwen3-30B-A3B"}
WEIGHTS = ("bf16", "fp32")
# By their columns. The colours differ in lightness too.
PEERS = {
    "transformers": ("transformers' default", "#e69f00"),
    "loop": ("a careful PyTorch loop", "#56b4e9"),
    "ggml": ("ggml, unquantised", "#00875f"),
}
# Text stays text, and the same table gives the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "megaweave", "font.size": 9}

# By token count, and then by peer: that peer's time over Megaweave's.
Ratios = dict[int, dict[str, float]]


def forward_rows(page: str) -> list[dict[str, str]]:
    table = re.search(r"(?ms)^## Forward$.*?^(\|.*?)(?:\n\n|\Z)", page)
    if not table:
        sys.exit("the page has no table under the heading '## Forward'")
    lines = table[1].splitlines()
    names, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def ratios_of(rows: list[dict[str, str]], shape: str, weights: str) -> Ratios:
    """In the out-in layout, which all peers are made for. Of rows with one T, the first counts."""
    found: Ratios = {}
    for row in rows:
        if (row["Shape"], row["Weights"], row["Layout"]) == (shape, weights, "out_in"):
            cells = {
                peer: re.search(r"\(([\d.]+)\N{MULTIPLICATION SIGN}\)", row[peer]) for peer in PEERS
            }
            ratios = {peer: float(cell[1]) for peer, cell in cells.items() if cell}
            if ratios:
                found.setdefault(int(row["T"]), ratios)
    if not found:
        sys.exit(f"the forward table has no out_in row of {shape} in {weights} with a peer's ratio")
    return dict(sorted(found.items()))


def panel(axes: Axes, title: str, ratios: Ratios) -> None:
    width = 0.8 / len(PEERS)
    for slot, (peer, (name, colour)) in enumerate(PEERS.items()):
        found = {i: peers[peer] for i, peers in enumerate(ratios.values()) if peer in peers}
        places = [i + (slot - (len(PEERS) - 1) / 2) * width for i in found]
        bars = axes.bar(places, list(found.values()), width, color=colour, label=name)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=1, label="Megaweave")
    axes.set_xticks(range(len(ratios)), map(str, ratios))
    axes.set(title=title, xlabel="tokens", ymargin=0.1)


def draw(page: str) -> str:
    rows = forward_rows(page)
    with matplotlib.rc_context(STYLE):
        figure = Figure((9.5, 5), layout="constrained")
        figure.suptitle("One MoE layer, forward: each peer's time as a multiple of Megaweave's")
        grid = figure.subplots(len(SHAPES), len(WEIGHTS), sharey=True)
        for row, (shape, model) in zip(grid, SHAPES.items(), strict=True):
            for axes, weights in zip(row, WEIGHTS, strict=True):
                panel(axes, f"The shape of {model}, {weights}", ratios_of(rows, shape, weights))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


if __name__ == "__main__":
    given = [Path(word) for word in sys.argv[1:]]
    source, target = [*given, *[DOCS / "performance.md", DOCS / "peers.svg"][len(given) :]]
    target.write_text(draw(source.read_text(encoding="utf-8")), encoding="utf-8")
