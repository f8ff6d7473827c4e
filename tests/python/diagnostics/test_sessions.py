"""What the profiler and the dumper have in common."""

import dataclasses
import itertools
import warnings

import pytest
import torch

import megaweave
from diagnostics.runs import LAYER, forward
from megaweave.diagnostics import active_session, dumper, profiler, schedule
from support import layers
from support.threads import using_threads


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"activation": "relu2"}])
def test_all_modes_give_the_same_bits(tmp_path, dtype, options):
    layer = dataclasses.replace(LAYER, dtype=dtype, biased=True, **options)
    tools = [dumper.dump(dumper.DumpConfig(tmp_path, level)) for level in ("kernel", "task")]
    for module in (layer.module(), layer.module(recompute=True)):
        wanted = layers.results(module, layer.inputs())
        for tool in (profiler.profile(), *tools):
            with tool:
                layers.assert_same(layers.results(module, layer.inputs()), wanted)


def test_all_modes_give_the_same_bits_on_several_workers(tmp_path):
    run = forward(dataclasses.replace(LAYER, hidden=256, intermediate=192, tokens=64))
    wanted = run()
    for tool in (profiler.profile(), dumper.dump(dumper.DumpConfig(tmp_path, "task"))):
        with using_threads(3), tool:
            assert torch.equal(run(), wanted)


def test_a_second_session_is_refused_and_releases_nothing(tmp_path):
    second = dumper.dump(dumper.DumpConfig(tmp_path))
    with profiler.profile() as first:
        with pytest.raises(megaweave.Error, match="start a dumper .* a profiler session is active"):
            second.start()
        with pytest.raises(megaweave.Error, match="not active"):
            second.step()
        second.stop()
        assert active_session() is active_session("profiler") is first
        assert active_session("dumper") is None
    assert active_session() is None


def test_an_exception_releases_the_session():
    def fail(_):
        raise KeyError

    with pytest.raises(ZeroDivisionError), profiler.profile():
        _ = 1 / 0
    with pytest.raises(KeyError), profiler.profile(on_trace_ready=fail):
        pass
    assert active_session() is None


def test_the_schedule_is_torchs():
    names = ("wait", "warmup", "active", "repeat", "skip_first")
    for numbers in itertools.product((0, 2), (0, 1), (1, 3), (0, 2), (0, 3)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            theirs = torch.profiler.schedule(**dict(zip(names, numbers, strict=True)))
        ours = schedule(*numbers)
        assert [ours(step).name for step in range(20)] == [theirs(step).name for step in range(20)]


@pytest.mark.parametrize("steps", [2, 3, 4, 8])
def test_windows_end_when_torchs_do(steps):
    plan = torch.profiler.schedule(wait=1, warmup=1, active=2, skip_first=1)
    ends = {}
    for tool in (profiler.profile, torch.profiler.profile):
        found = ends[tool] = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with tool(schedule=plan, on_trace_ready=lambda c, f=found: f.append(c.step_num)) as c:
                for _ in range(steps):
                    c.step()
    assert ends[profiler.profile] == ends[torch.profiler.profile]


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: schedule(active=0), ValueError, "active=0"),
        (lambda: schedule(wait=1.5), TypeError, "integer"),
        (lambda: profiler.profile(schedule=3), TypeError, "schedule must be callable"),
        (lambda: profiler.profile(lambda step: "yes").start(), TypeError, "ProfilerAction"),
        (lambda: profiler.profile(slots=0), ValueError, "slots is 0"),
        (lambda: profiler.profile().summary(), megaweave.Error, "never started"),
        (lambda: dumper.DumpConfig(""), ValueError, "not a path"),
        (lambda: dumper.DumpConfig("d", "tile"), ValueError, "'kernel' or 'task'"),
        (lambda: dumper.DumpConfig("d", stages=[]), ValueError, "stages"),
        (lambda: dumper.DumpConfig("d", ranks=1.5), TypeError, "ranks"),
        (lambda: dumper.dump("d"), TypeError, "DumpConfig"),
        (lambda: active_session("tracer"), ValueError, "tracer"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make()
    assert active_session() is None
