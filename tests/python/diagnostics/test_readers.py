"""Files of version 1, which must stay readable, and damaged ones."""

import gzip
import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megaweave import _memory
from megaweave.cli import main
from megaweave.diagnostics import dumper
from package import commands

SAMPLES = Path(__file__).parent / "samples" / "v1"
WRONG = [None, True, -1, 0, 2**40, 10**400, 0.5, -1e308, "", "a\nb", "\ud800", [], {}]
TRACES = [SAMPLES / f"rank{rank}.json.gz" for rank in (0, 1)]


def sample(rank):
    return json.loads(gzip.decompress(TRACES[rank].read_bytes()))


def written(path, document):
    path.write_text(json.dumps(document))
    return path


def made_up_trace():
    """Rank 0 computes for 2 ms and sends for 1; rank 1 waits for that, and computes for 6."""
    events = []

    def add(rank, track, kind, begin, end, /, **args):
        place = {"pid": rank + 1, "tid": track, "ts": 1000 * begin, "dur": 1000 * (end - begin)}
        args |= {"invocation": 0, "step": 0, "tile": 0}
        events.append({"ph": "X", "name": "job", "cat": kind, **place, "args": args})

    def task(rank, track, begin, end, number, after, stage, kind="matrix", **args):
        args = {"task": number, "after": after, "stage": stage, "class": kind, "flops": 0} | args
        add(rank, track, "compute", begin, end, **args)

    for rank, end in enumerate((4, 10)):
        facts = {"label": "", "outcome": "done", "workers": 2, "identity": "1"}
        add(rank, 1, "launch", 0, end, rank=rank, **facts)
    channel = {"tensor": "t", "signal": 0, "count": 1}
    task(0, 2, 0, 2, 0, -1, "make", flops=4e7, owner="expert 0")
    task(0, 2, 2, 3, 1, 0, "send", "communication")
    add(0, 2, "put", 2, 3, task=1, peer=1, bytes=64, **channel)
    task(1, 3, 0, 1, 0, -1, "make", flops=2e7, owner="expert 1")
    add(1, 1, "landing", 3.5, 3.5, task=2, peer=0, waited=3500, after=-1, **channel)
    task(1, 2, 4, 10, 3, 2, "use", flops=6e7, owner="expert 1")
    ranks = [{"rank": r, "pid": r + 1, "device": "cpu", "dropped": 0} for r in (0, 1)]
    head = {"megaweave": {"version": 1, "ranks": ranks}, "baseTimeNanoseconds": 0}
    return head | {"traceEvents": events}


def test_the_summarys_arithmetic(tmp_path, command):
    said = command("trace", "summary", written(tmp_path / "t.json", made_up_trace()))
    lines = [" ".join(line.split()) for line in said.splitlines()]
    path = ["0 make, expert 0 0.000 0.000 2.000", "0 send 0.000 0.000 1.000"]
    assert lines[-6:-3] == [*path, "1 use, expert 1 0.500 0.500 6.000"]
    assert set(lines) >= {
        "job make 2 3.000 30.0% 20.0",
        "0 0 2 3.000 0.000 25.0%",
        "0 1 0 0.000 0.000 100.0%",
        "0 64 1.000 0.000 25.0%",
        "1 0 0.000 2.500 25.0%",
        "Slowest expert: expert 1 on rank 1, 7.000 ms, 1.6 times the mean, for 66.7% of the flops",
        "Slowest rank: 1, 3.500 ms of tasks a worker, 1.4 times the mean",
    }


def test_version_1_is_read_without_torch_or_the_library(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from megaweave import _loader, cli; _loader.library = _loader.native = None\n"
        "for words in sys.argv[1:]: print('status', cli.main(words.split()))"
    )
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    traces = "rank0.json.gz rank1.json.gz"
    jobs = f"trace summary {traces}", f"trace plot {traces} -o t.svg", "dump show nan"
    said = commands.run(sys.executable, "-c", script, *jobs, "dump diff good nan", cwd=tmp_path)
    assert [line[7:] for line in said.splitlines() if line.startswith("status")] == list("0001")
    assert "2 launches on 2 ranks" in said
    assert 'stage "down", output "results" on rank 1, expert 1, its row 0, column 2' in said
    assert 'stage "down", output "results", expert 1, its row 0, column 2' in said
    picture = ElementTree.parse(tmp_path / "t.svg").getroot()
    assert {"rank 1, worker 0", "gate_up", "send x"} <= set(picture.itertext())
    assert sum(each.get("class") == "arrow" for each in picture) == 6
    assert dumper.read(SAMPLES / "good")[0].values().tolist()[1] == [4, 5, 6, 7]


@pytest.mark.parametrize("skew", [-5 * 10**9, 5 * 10**9])
def test_a_host_with_another_clock_is_aligned(tmp_path, command, skew):
    late = sample(1)
    late["baseTimeNanoseconds"] += skew
    theirs = {"ph": "X", "name": "op", "pid": 1, "tid": 1, "ts": late["traceEvents"][3]["ts"]}
    torchs = {**late, "traceEvents": [theirs], "distributedInfo": {"rank": 1}}
    del torchs["megaweave"]
    paths = written(tmp_path / "late.json", late), written(tmp_path / "torch.json", torchs)
    command("trace", "merge", TRACES[0], *paths, "-o", tmp_path / "all.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "all.json.gz").read_bytes()))["traceEvents"]
    first, second = (event for event in events if event.get("cat") == "launch")
    assert abs(first["ts"] - second["ts"]) < max(first["dur"], second["dur"])
    assert events[-1]["ts"] == second["ts"]
    assert events[-1]["pid"] not in (1, 2)


def test_a_terminal_that_knows_only_ascii(tmp_path):
    trace = sample(0)
    trace["traceEvents"][3]["args"]["label"] = "\N{SNOWMAN}"
    words = "-m", "megaweave", "trace", "summary", written(tmp_path / "t.json", trace)
    assert "\\u2603" in commands.run(sys.executable, *words, PYTHONIOENCODING="ascii")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_that_an_editor_has_saved(tmp_path, command, encoding):
    text = json.dumps(sample(0), indent=1, sort_keys=True)
    (tmp_path / "t.json").write_text(text, encoding, newline="\r\n")
    assert command("trace", "summary", tmp_path / "t.json") == command(
        "trace", "summary", TRACES[0]
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: b"", "damaged, or not JSON"),
        (lambda text: text[:-200], "damaged, or not JSON"),
        (lambda text: gzip.compress(text)[:-20], "damaged, or not JSON"),
        (lambda text: b"{}", "not a trace"),
        (lambda text: b'{"traceEvents": []}', "no trace of Megaweave's"),
        (lambda text: text.replace(b'"version":1', b'"version":2'), "format version 2"),
        (lambda text: text.replace(b'"dur":', b'"dur":-'), "lasts -"),
        (lambda text: text.replace(b'"dur":', b'"dur":1e30,"was":'), "1e+30 microseconds"),
        (lambda text: text.replace(b'"workers":', b'"workers":true,"was":'), "no int"),
        (lambda text: text.replace(b'"cat":"launch"', b'"cat":"lunch"'), "lacks launch"),
    ],
)
def test_a_damaged_trace_is_refused(tmp_path, command, spoil, words):
    (tmp_path / "bad.json").write_bytes(spoil(gzip.decompress(TRACES[0].read_bytes())))
    said = command("trace", "summary", tmp_path / "bad.json", status=1)
    assert words in said
    assert "bad.json" in said


@pytest.mark.parametrize("action", ["merge", "plot"])
def test_an_output_replaces_an_earlier_one_but_no_trace(tmp_path, command, action):
    first = shutil.copy(TRACES[0], tmp_path / "first.json.gz")
    assert "is a trace too" in command("trace", action, "-o", first, TRACES[1], status=1)
    assert first.read_bytes() == TRACES[0].read_bytes()
    for trace in TRACES[:2]:
        command("trace", action, "-o", tmp_path / "out", trace)


def test_requests_that_make_no_sense_are_refused(tmp_path, command):
    copy = shutil.copy(TRACES[0], tmp_path)
    assert "not parts of one run" in command("trace", "summary", TRACES[0], copy, status=1)
    assert "one of the traces" in command("trace", "merge", copy, "-o", copy, status=1)
    assert "no step 9" in command("trace", "plot", copy, "--step=9", "-o", tmp_path / "t", status=1)
    assert "holds no dump" in command("dump", "show", tmp_path, status=1)
    assert "not the manifest" in command("dump", "show", copy, status=1)


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("manifest.json", lambda data: data[:-9], "damaged, or not JSON"),
        ("manifest.json", lambda data: data.replace(b'n":1,', b'n":7,'), "format version 7"),
        ("manifest.json", lambda data: data.replace(b'"launch0', b'"../launch0'), "outside"),
        ("launch0.safetensors", lambda data: data[:-1], "bytes, not"),
        ("launch0.safetensors", lambda data: b"\xff" + data[1:], "damaged"),
        ("launch0.safetensors", lambda data: data[:-1] + b"\x55", "checksum"),
    ],
)
def test_a_damaged_dump_is_refused(tmp_path, command, name, spoil, words):
    path = shutil.copytree(SAMPLES / "good", tmp_path / "bad") / "rank0-window0" / name
    path.write_bytes(spoil(path.read_bytes()))
    said = command("dump", "diff", SAMPLES / "good", tmp_path / "bad", status=1)
    assert words in said
    assert name in said


def fields(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, (dict, list)):
            yield from fields(item)


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.randoms(use_true_random=False), st.sampled_from(WRONG))
def test_no_wrong_field_crashes_a_reader(tmp_path, capsys, random, wrong):
    folder = shutil.copytree(SAMPLES / "good" / "rank0-window0", tmp_path, dirs_exist_ok=True)
    manifest = folder / "manifest.json"
    for path, document in ((folder / "t", sample(0)), (manifest, json.loads(manifest.read_text()))):
        record, key = random.choice(list(fields(document)))
        record[key] = wrong
        written(path, document)
    for words in (
        ("trace", "summary", folder / "t", TRACES[1]),
        ("trace", "plot", folder / "t", TRACES[1], "-o", folder / "t.svg"),
        ("dump", "show", folder),
        ("dump", "diff", folder, SAMPLES / "nan"),
    ):
        assert main(list(map(str, words))) in (0, 1, 3)
        assert capsys.readouterr().err.count("\n") <= 1


def test_a_trace_beyond_the_memory_cap_is_refused(tmp_path):
    (tmp_path / "big.gz").write_bytes(gzip.compress(b" " * (4 << 20)) * 400)
    script = (
        "import resource, sys; from megaweave import cli; sys.stderr = sys.stdout\n"
        "resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20))\n"
        "print(cli.main(['trace', 'summary', 'big.gz']))"
    )
    refusal, status = commands.run(sys.executable, "-c", script, cwd=tmp_path).splitlines()
    assert "big.gz is too large" in refusal
    assert status == "1"


@pytest.mark.parametrize(
    ("line", "limit"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_cgroups_limit_counts_as_a_cap(tmp_path, monkeypatch, command, line, limit):
    files = {"/proc/self/cgroup": line, f"/sys/fs/cgroup/{limit}": str(20 << 20)}
    monkeypatch.setattr(_memory, "_text", lambda path: files.get(str(path), ""))
    (tmp_path / "lists.json").write_text("[" + "[]," * 300000 + "[]]")
    assert "too large for the 20 MiB" in command(
        "trace", "summary", tmp_path / "lists.json", status=1
    )
