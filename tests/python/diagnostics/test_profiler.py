"""Recording launches, and what the commands make of the records."""

import dataclasses
import gzip
import json
import sys
import threading
from collections import Counter, defaultdict
from xml.etree import ElementTree

import pytest
import torch

from diagnostics.runs import LAYER, ODD_NAME, forward, profile_rank
from megaweave.diagnostics import profiler, schedule
from package import commands
from support import ranks
from support.threads import using_threads


def load(path):
    return json.loads(path.read_text())


def slices(trace, kind):
    return [event for event in trace["traceEvents"] if event.get("cat") == kind]


def nanoseconds(event):
    return round(1000 * event["ts"]), round(1000 * event["ts"]) + round(1000 * event.get("dur", 0))


def assert_viewable(trace):
    """What viewers demand: each track's slices nest, and an arrow's end lies in a slice."""
    tracks = defaultdict(list)
    for event in trace["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(nanoseconds(event))
    for spans in tracks.values():
        ends = []
        for begin, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            ends = [outer for outer in ends if outer > begin]
            assert 0 <= begin <= end <= min(ends, default=end)
            ends.append(end)
    for arrow in slices(trace, "transfer"):
        assert nanoseconds(arrow)[0] in [begin for begin, _ in tracks[arrow["pid"], arrow["tid"]]]


def test_each_task_waits_computes_and_signals_on_its_workers_track(tmp_path):
    layer = dataclasses.replace(LAYER, hidden=256, intermediate=192, tokens=64)
    run = forward(layer)
    with using_threads(3), profiler.profile() as capture:
        run()
    assert capture.export_chrome_trace(tmp_path / "new" / "trace.json")
    trace = load(tmp_path / "new" / "trace.json")
    assert_viewable(trace)
    tracks = [e["args"]["name"] for e in trace["traceEvents"] if e["name"] == "thread_name"]
    assert tracks == ["launches", "worker 0", "worker 1", "worker 2"]
    waits, tasks, signals = (slices(trace, kind) for kind in ("wait", "compute", "signal"))
    assert len({(task["args"]["task"], task["args"]["tile"]) for task in tasks}) == len(tasks)
    for wait, task, signal in zip(waits, tasks, signals, strict=True):
        assert nanoseconds(task) == (nanoseconds(wait)[1], nanoseconds(signal)[0])
        assert wait["args"].items() == signal["args"].items() <= task["args"].items()
        assert task["args"].keys() >= {"stage", "invocation", "step", "direction"}
    flops = Counter()
    for task in tasks:
        flops[task["args"].get("owner")] += task["args"]["flops"]
    ids = layer.inputs()["ids"]
    assert +flops == {f"expert {e}": 6 * 256 * 192 * int((ids == e).sum()) for e in range(5)}


def test_a_window_holds_its_active_steps(tmp_path):
    run, windows = forward(), []

    def ready(capture):
        capture.export_chrome_trace(tmp_path / "trace.json.gz")
        trace = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))
        windows.append([launch["args"]["step"] for launch in slices(trace, "launch")])

    with profiler.profile(schedule(1, 1, 2, repeat=2, skip_first=1), ready) as capture:
        for _ in range(12):
            run()
            capture.step()
    assert windows == [[3, 4], [7, 8]]


@pytest.mark.parametrize(("limit", "kept"), [({"slots": 5}, 15), ({"max_records": 30}, 26)])
def test_dropped_records_are_counted(limit, kept):
    run = forward()
    with pytest.warns(RuntimeWarning, match=f"dropped {39 - kept} .* {next(iter(limit))}"):  # noqa: SIM117
        with profiler.profile(**limit) as capture:
            for _ in range(3):
                run()
    assert capture.dropped_records == 39 - kept
    assert f"{39 - kept} records dropped" in capture.summary()


def test_launches_of_other_threads_are_captured():
    with profiler.profile() as capture:
        assert capture.summary().startswith("0 launches")
        thread = threading.Thread(target=forward())
        thread.start()
        thread.join()
    assert capture.summary().startswith("1 launch on 1 rank")


def test_a_failed_launch_is_in_the_trace():
    run = forward()
    run.args[1]["ids"][0, 0] = 99
    with profiler.profile() as capture, pytest.raises(ValueError, match="has id 99"):
        run()
    assert "and 1 failed" in capture.summary()


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_an_unwritable_path_is_a_warning(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / name).symlink_to("/dev/full")
    with profiler.profile() as capture:
        forward()()
    with pytest.warns(RuntimeWarning, match="cannot write .*file"):
        assert not capture.export_chrome_trace(tmp_path / "file" / name)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert not capture.export_chrome_trace(tmp_path / name)


def test_names_stay_text(tmp_path, command):
    with profiler.profile() as capture:
        forward(name=ODD_NAME)()
    capture.export_chrome_trace(tmp_path / "trace.json")
    trace = load(tmp_path / "trace.json")
    assert slices(trace, "launch")[0]["args"]["label"] == ODD_NAME
    slices(trace, "compute")[0]["args"]["stage"] = ODD_NAME
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    shown = ODD_NAME.replace("\x1b", "\\x1b")
    assert command("trace", "summary", tmp_path / "trace.json").count(shown) == 3
    command("trace", "plot", tmp_path / "trace.json", "-o", tmp_path / "plot.svg")
    assert shown in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


def test_ranks_are_joined_by_arrows(tmp_path, command):
    ranks.run(2, profile_rank, tmp_path, LAYER, LAYER.inputs())
    command("trace", "merge", *tmp_path.glob("rank*"), "-o", tmp_path / "all.json")
    trace = load(tmp_path / "all.json")
    assert_viewable(trace)
    ends = {(arrow["id"], arrow["ph"]): arrow for arrow in slices(trace, "transfer")}
    # Each way: headers, records, x and results; backward also dy and scores.
    assert len(ends) == len(slices(trace, "transfer")) == 2 * 2 * (4 + 6)
    for number, _ in ends:
        start, finish = ends[number, "s"], ends[number, "f"]
        assert start["name"] == finish["name"]
        assert start["pid"] != finish["pid"]
        assert start["ts"] <= finish["ts"]
    summary = command("trace", "summary", tmp_path / "all.json")
    assert summary == command("trace", "summary", *tmp_path.glob("rank*"))
    assert "Critical path of moe backward" in summary


def test_torchs_trace_shares_the_axis(tmp_path, command):
    run = forward()
    with torch.profiler.profile() as theirs, profiler.profile() as ours:
        for name in ("before", "around", "after"):
            with torch.profiler.record_function(name):
                threading.Event().wait(0.02)
                if name == "around":
                    run()
                    threading.Event().wait(0.02)
    theirs.export_chrome_trace(str(tmp_path / "torch.json.gz"))
    ours.export_chrome_trace(tmp_path / "ours.json")
    command("trace", "merge", *tmp_path.iterdir(), "-o", tmp_path / "all.json")
    trace = load(tmp_path / "all.json")
    [around] = (nanoseconds(event) for event in trace["traceEvents"] if event["name"] == "around")
    [launch] = map(nanoseconds, slices(trace, "launch"))
    assert around[0] < launch[0] < launch[1] < around[1]


YIELDING = """
from diagnostics.runs import forward, profiler
from support.threads import using_threads
run = forward()
with using_threads(1):
    run()
    with profiler.profile() as capture:
        run()
    print(capture.summary()[:18])
    for _ in range(10000):
        run()
"""


def test_the_variable_yields_to_a_session_and_is_bounded(tmp_path):
    said = commands.run(sys.executable, "-c", YIELDING, MEGAWEAVE_PROFILE=tmp_path)
    kept = 131072 // 14
    assert "1 launch on 1 rank" in said
    assert f"kept the first {kept} launches and dropped {13 * (10001 - kept)} records" in said
    assert (tmp_path / "trace.json").read_bytes().count(b'"cat":"launch"') == kept
    (tmp_path / "trace.json").unlink()
