"""`megaweave plan`."""

import re

import pytest

from megaweave.cli import main, plan


def output(capsys, *arguments, status=0):
    assert main(["plan", *arguments]) == status
    captured = capsys.readouterr()
    return captured.err if status else captured.out


def test_the_plan_follows_the_shape_and_the_rank(capsys):
    text = output(capsys, "moe", "--num-experts=7", "--ranks=3", "--rank=2", "--hidden-size=40")
    assert text.startswith("moe forward: 3 ranks, ")
    assert "  x: input, any dtype [any, 40]\n" in text
    down = re.search(r"(?ms)^  down: matrix task .*?(?=^  \S)", text)[0]
    assert "3 groups" in down
    assert "waits on 3 events with threshold 1\n    after gate_up, 1:1\n" in down


@pytest.mark.parametrize("direction", [(), ("--backward",)])
@pytest.mark.parametrize("operator", plan._OPERATORS)
def test_the_drawing_has_a_node_for_each_stage(capsys, operator, direction):
    stages = int(re.search(r"(\d+) stages", output(capsys, operator, *direction))[1])
    drawing = output(capsys, operator, *direction, "--graphviz")
    nodes = re.findall(r"(?m)^  (s\d+) \[", drawing)
    assert len(nodes) == stages
    assert set(re.findall(r"\bs\d+\b", drawing)) == set(nodes)


def test_a_bad_shape_is_named(capsys):
    assert "top_k is 0" in output(capsys, "moe", "--top-k=0", status=1)
    assert "no rank 2 among 2" in output(capsys, "moe", "--rank=2", "--ranks=2", status=1)
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "moe", "--ranks=0"])
