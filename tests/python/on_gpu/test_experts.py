"""MegaMoeExperts on CUDA tensors."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import megaweave
import megaweave.experts
from docs.pages import blocks, execute
from hf.models import small_model, tokens
from megaweave.cli import main
from megaweave.diagnostics import dumper, profiler
from megaweave.hf import shard_experts
from on_gpu.device import device_name, here, on_cpu, there, wait
from support.layers import PARAMETERS, Layer, assert_same, call, leaves, results, share

pytestmark = pytest.mark.oldest

SMALL = Layer(experts=3, tokens=9, biased=True, dtype=torch.bfloat16)
LAYERS = [
    SMALL,
    replace(SMALL, dtype=torch.float16, activation="gpt_oss", layout="in_out", interleaved=True),
    replace(SMALL, dtype=torch.float32, biased=False, ids_dtype=torch.int32),
    replace(SMALL, tokens=0),
]


def values(rank, size, layer):
    layer.check(here(results(layer.module(), there(layer.inputs()))))


@pytest.mark.parametrize("layer", LAYERS)
def test_results_and_gradients_keep_the_promise(run, layer):
    run(1, values, layer)


def manual(rank, size):
    (code,) = blocks("docs/cuda.md", "python")
    names = {}
    execute("docs/cuda.md", code.replace('"cuda"', repr(device_name())), names)
    assert names["y"].shape == (4, 64)
    assert names["y"].isfinite().all()


def test_the_manuals_code_runs(run):
    run(1, manual)


def habits(rank, size):
    module, tensors = SMALL.module(), there(SMALL.inputs())
    wanted = here(results(module, tensors))
    strided = tensors | {"x": tensors["x"].T.contiguous().T}
    assert_same(here(results(module, strided)), wanted)
    for function in (
        SMALL.module(recompute=True),
        partial(checkpoint, partial(call, module), use_reentrant=False),
        torch.compile(partial(call, module), backend="aot_eager", fullgraph=True),
    ):
        assert_same(here(results(function, tensors)), wanted)

    buffers = {name: torch.ones_like(tensors[name]) for name in PARAMETERS}
    y = call(module, tensors, grad_buffers=list(buffers.values()), accumulate=False)
    y.backward(tensors["dy"])
    assert_same(here(buffers), {name: wanted[name] for name in PARAMETERS})


def test_copies_checkpoints_compilation_and_buffers_give_the_same_bits(run):
    run(1, habits)


def streams(rank, size):
    """The call's input is written late on its stream, so a launch on another would read zeros."""
    module, tensors = SMALL.module(), there(SMALL.inputs())
    wanted = here({"y": call(module, tensors)})
    x = torch.zeros_like(tensors["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = call(module, tensors | {"x": x.copy_(tensors["x"])})
    assert_same(here({"y": y}), wanted)


@pytest.mark.parametrize("run", ["gpu"], indirect=True)
def test_a_call_runs_on_the_current_stream(run):
    run(1, streams)


def mistakes(rank, size):
    module, tensors = SMALL.module(), there(SMALL.inputs())
    wanted = here({"y": call(module, tensors)})
    with pytest.raises(ValueError, match="down is on device cpu, and x is on cuda:0"):
        call(module, tensors | {"down": on_cpu(tensors["down"])})
    with pytest.raises(ValueError, match="the buffer for gate_up is on device cpu"):
        call(module, tensors, grad_buffers=(on_cpu(tensors["gate_up"]), None))

    bad = tensors | {"ids": tensors["ids"].index_fill(0, tensors["ids"].new_tensor([4]), 3)}
    with pytest.raises(ValueError, match=r"\b3\b") as on_host:
        call(module, {name: on_cpu(tensor) for name, tensor in bad.items()})
    for notice in (module.check, partial(call, module, tensors)):
        with pytest.raises(ValueError) as on_device:
            call(module, bad)
            wait()
            notice()
        assert str(on_device.value) == str(on_host.value)
        assert_same(here({"y": call(module, tensors)}), wanted)


def test_a_mistake_gets_the_cpus_message_and_the_module_goes_on(run):
    run(1, mistakes)


def keeps_sums(rank, size):
    module, tensors = SMALL.module(), there(SMALL.inputs())
    buffers = [torch.ones_like(tensors[name]) for name in PARAMETERS]
    y = call(module, tensors | {"ids": tensors["ids"] + 3}, grad_buffers=buffers)
    for step in (lambda: None, lambda: y.backward(tensors["dy"])):
        step()
        with pytest.raises(ValueError, match="has id"):
            module.check()
    assert y.isnan().all() and all((each == 1).all() for each in buffers)


def test_a_bad_id_gives_nan_and_leaves_accumulated_gradients(run):
    run(1, keeps_sums)


def counts(rank, size):
    megaweave.experts.reset()
    module, tensors = SMALL.module(), there(SMALL.inputs())
    results(module, tensors)
    before = module.workspace_stats()
    results(module, tensors)
    assert module.workspace_stats() == before | {"launches": before["launches"] + 2}


def test_a_pass_is_one_launch_also_after_a_reset(run):
    run(1, counts)


def resets(rank, size):
    module, tensors = SMALL.module(), there(SMALL.inputs())
    wanted, done = here({"y": call(module, tensors)}), 0
    with ThreadPoolExecutor(1) as pool:
        while done < 5:
            pending = pool.submit(call, module, tensors)
            time.sleep(0.002 * done)
            megaweave.experts.reset()
            try:
                assert_same(here({"y": pending.result()}), wanted)
            except megaweave.Error as error:
                assert re.search("closed|reset|destroyed", str(error))
            done += 1
    assert_same(here({"y": call(module, tensors)}), wanted)


def test_a_reset_lets_a_call_under_way_end_or_refuses_it(run):
    run(1, resets)


def limits(rank, size, folder):
    module, tensors = SMALL.module(), there(SMALL.inputs())
    megaweave.experts.set_gpu_workers(1)
    try:
        with profiler.profile() as capture:
            call(module, tensors)
    finally:
        megaweave.experts.set_gpu_workers(None)
    capture.export_chrome_trace(folder / "trace.json")


def test_python_sets_the_workers(run, tmp_path):
    run(1, limits, tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event.get("cat") == "compute"}) == 1


def lacks(rank, size):
    module, tensors = SMALL.module(), there(SMALL.inputs())
    first = tensors["gate_up"]
    factors = first.new_zeros(len(first), 2, first.shape[2]), first.new_zeros(*first.shape[:2], 2)
    with pytest.raises(megaweave.Error, match="no adapters"):
        call(module, tensors, adapters=(factors, None))
    layer = megaweave.MegaMoeExperts(32, 32, 1, 1)
    weights = [megaweave.PackedTensor.quantize(torch.ones(1, n, 32), "q8_0") for n in (64, 32)]
    given = {"x": torch.ones(1, 32), "ids": torch.zeros(1, 1).long(), "w": torch.ones(1, 1)}
    with pytest.raises(ValueError, match="quantised weights"):
        layer(*there(given).values(), weights)


def test_what_the_gpu_lacks_is_refused_by_name(run):
    run(1, lacks)


def sharded_model(rank, size):
    """Its group takes no CPU tensors, as one of NCCL alone would not."""
    model = shard_experts(small_model("mixtral").to(device_name()), dist.group.WORLD)
    ids = tokens(1, 3).to(device_name())
    with mock.patch.object(dist.ProcessGroup, "allreduce", side_effect=AssertionError):
        assert model.generate(ids, max_new_tokens=1 + rank).shape[1] == 4 + rank
        loss = model(ids, labels=ids).loss
        assert (
            megaweave.MegaMoeExperts(1, 1, 1, 1, ep_group=dist.group.WORLD).workspace_stats()[
                "saved_bytes"
            ]
            < 4096
        )
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 0


def test_a_sharded_model_needs_no_cpu_collectives_and_saves_no_worst_case(run):
    run(2, sharded_model)


def diagnoses(rank, size, folder):
    module, tensors = SMALL.module(), there(SMALL.inputs())
    wanted = here({"y": call(module, tensors)})
    with profiler.profile() as capture:
        y = call(module, tensors)
    assert capture.export_chrome_trace(folder / "trace.json")
    assert_same(here({"y": y}), wanted)
    tensors["down"][1, 2, 3] = float("nan")
    # The dumper's host side runs beside the kernel.
    with mock.patch.dict(os.environ, CUDA_LAUNCH_BLOCKING="0"):
        megaweave.experts.reset()
        with dumper.dump(dumper.DumpConfig(folder / "dump")):
            call(module, tensors)


def test_the_profiler_and_the_dumper_see_into_the_kernel(run, tmp_path, capsys):
    run(1, diagnoses, tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    stages = {event["args"]["stage"] for event in events if event.get("cat") == "compute"}
    assert stages >= {"route", "gate_up", "down", "combine"}
    assert main(["dump", "show", str(tmp_path / "dump")]) == 0
    assert 'stage "down", output "results" on rank 0, expert 1' in capsys.readouterr().out


def two_ranks(rank, size):
    module, tensors = SMALL.module(ep_group=dist.group.WORLD), there(SMALL.inputs())
    mine = partial(share, tokens=slice(*[0, 2, None][rank:][:2]), experts=module.local_experts)
    wanted = mine(here(results(SMALL.module(), tensors)))
    tensors = mine(tensors)

    def check_bits():
        got = results(module, tensors)
        module.check()
        assert_same(here(got), wanted)

    check_bits()
    for wrong, text in [
        ({"down": on_cpu(tensors["down"])}, "down is on device cpu"),
        ({"ids": tensors["ids"] + 3}, "id"),
        ({name: on_cpu(tensor) for name, tensor in tensors.items()}, "rank"),
    ]:
        with pytest.raises((ValueError, megaweave.Error), match=text):
            call(module, leaves(tensors, ()) | (wrong if rank else {}))
            module.check()
        check_bits()


def test_two_ranks_give_the_bits_of_one_and_survive_mistakes(run):
    run(2, two_ranks)
