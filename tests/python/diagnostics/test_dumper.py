"""Dumping launches, and hunting in the dumps."""

import csv
import dataclasses
import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from diagnostics.runs import LAYER, ODD_NAME, dump_rank, forward
from megaweave import MegaMhc, MegaMoe
from megaweave.diagnostics import dumper, profiler, schedule
from megaweave.diagnostics.dumper import DumpConfig
from support import layers, ranks
from support.threads import using_threads


def intermediates(layer, tensors):
    """In float64, with a row for each slot, by expert and then by token."""
    t = layers.widened(tensors)
    experts, tokens, slots = (t["ids"] == torch.arange(layer.experts)[:, None, None]).nonzero().T
    x, dy, weights = t["x"][tokens].requires_grad_(), t["dy"][tokens], t["weights"][tokens, slots]
    pre = torch.stack([t["gate_up"][e] @ row for e, row in zip(experts, x, strict=True)])
    hidden = layer._activate(pre)
    results = torch.stack([t["down"][e] @ row for e, row in zip(experts, hidden, strict=True)])
    [plain] = torch.autograd.grad(results, hidden, dy, retain_graph=True)
    d_pre, d_x = torch.autograd.grad(results, (pre, x), dy * weights[:, None])
    whole = layer.reference(tensors)
    both = {"x": x, "pre-activation": pre}
    forward = {**both, "hidden": hidden, "results": results, "y": whole["y"]}
    backward = {
        **both,
        "dy": dy,
        "hidden gradient": plain,
        "weighted hidden": hidden * weights[:, None],
        "pre-activation gradient": d_pre,
        "scores": (results * dy).sum(1, keepdim=True),
        "results": d_x,
        "x gradient": whole["x"],
        "routing_weights gradient": whole["weights"],
        "gate_up gradient": whole["gate_up"].flatten(1),
        "down gradient": whole["down"].flatten(1),
    }
    return {"forward": forward, "backward": backward}


@pytest.mark.parametrize("level", ["kernel", "task"])
@pytest.mark.parametrize(
    ("options", "recompute"),
    [({}, False), ({"interleaved": True}, True), ({"activation": "relu2", "hidden": 64}, False)],
)
def test_dumped_tiles_match_float64(tmp_path, level, options, recompute):
    sizes = {"hidden": 200, "intermediate": 136, "tokens": 50, "experts": 3}
    layer = dataclasses.replace(LAYER, **sizes | options)
    with using_threads(3), dumper.dump(DumpConfig(tmp_path, level)):
        layers.results(layer.module(recompute=recompute), layer.inputs())
    wanted = intermediates(layer, layer.inputs())
    covered = {
        (direction, name): torch.zeros(values.shape, dtype=torch.bool)
        for direction, named in wanted.items()
        for name, values in named.items()
        if level == "task" or name not in ("x", "dy")
    }
    for piece in dumper.read(tmp_path):
        if (piece.direction, piece.name) in covered and not piece.auxiliary:
            box = tuple(slice(at, at + n) for at, n in zip(piece.origin, piece.shape, strict=True))
            want = wanted[piece.direction][piece.name][box].detach()
            got = torch.from_numpy(piece.values())
            assert got.shape == want.shape, piece
            assert (got - want).norm() <= 1e-5 * want.norm(), piece
            covered[piece.direction, piece.name][box] = True
    assert [key for key, mask in covered.items() if not mask.all()] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_files_hold_the_values_and_their_statistics(tmp_path, dtype):
    run = forward(dataclasses.replace(LAYER, dtype=dtype), name=ODD_NAME)
    x = run.args[1]["x"]
    x[3, 4], x[5, 0], x[0, 0] = torch.inf, torch.nan, 1e-6
    with dumper.dump(DumpConfig(tmp_path, tensors=["x", "pre-activation"])) as capture:
        run()
    [manifest] = capture.last_manifest_paths
    names = ["launch0.safetensors", "manifest.json", "summary.csv"]
    assert sorted(tmp_path.rglob("*")) == [manifest.parent, *map(manifest.with_name, names)]
    stored = load_file(manifest.with_name(names[0]))["0/input/x"]
    torch.testing.assert_close(stored, x, rtol=0, atol=0, equal_nan=True)
    first, *others = dumper.read(manifest)
    finite = x[x.isfinite()].double()
    assert (first.min, first.max, first.nan, first.inf) == (finite.min(), finite.max(), 1, 1)
    assert first.mean == pytest.approx(finite.mean().item(), rel=1e-12)
    assert first.label == ODD_NAME
    assert first.values()[0, 0] == x[0, 0].item()
    # Without a backward pass these are never kept, and masked slots have no rows.
    assert sum(piece.shape[0] for piece in others) == (run.args[1]["ids"] >= 0).sum()
    with manifest.with_name("summary.csv").open(newline="", encoding="utf-8") as file:
        row = next(csv.DictReader(file))
    assert (row["label"], row["rows"], row["non_finite"]) == ("'" + ODD_NAME, "17", "2")
    assert float(row["mean"]) == pytest.approx(first.mean)
    assert "\x1b" not in capture.summary()
    assert 'input "x" on rank 0, row 5, column 0' in capture.summary()


@pytest.mark.parametrize(
    ("filters", "attribute", "wanted"),
    [
        ({"kernels": "second"}, "label", {"second"}),
        ({"kernels": "moe", "ranks": 0}, "label", {"first", "second"}),
        ({"directions": "backward"}, "direction", {"backward"}),
        ({"stages": ["down", "back d*"]}, "stage", {"down", "back down"}),
        ({"tensors": "hidden*"}, "name", {"hidden", "hidden gradient"}),
        ({"io": "input"}, "io", {"input"}),
        ({"tasks": [3, "4.0"]}, "task", {3, 4}),
        ({"owners": [1, "expert 3"]}, "owner", {"expert 1", "expert 3"}),
    ],
)
def test_filters(tmp_path, recwarn, filters, attribute, wanted):
    with dumper.dump(DumpConfig(tmp_path, "task", **filters)):
        for name in ("first", "second"):
            layers.results(LAYER.module(name=name), LAYER.inputs())
    assert {getattr(piece, attribute) for piece in dumper.read(tmp_path)} == wanted
    assert not recwarn


@pytest.mark.parametrize(
    ("filters", "words"),
    [
        ({"kernels": "mhc"}, 'kernel filter "mhc" .* has: moe, layer'),
        ({"directions": "back"}, "has: forward"),
        ({"ranks": 4}, "has: 0"),
        ({"stages": ["down", "gate-up"]}, '"gate-up" .* route, plan, gate_up, down, combine'),
        ({"tensors": "z"}, "hidden.*results"),
        ({"io": "in"}, "has: input, output"),
        ({"tasks": 99}, "has: 0 to 12"),
        ({"owners": 17}, "has: expert 0 to 4"),
        ({"stages": "down", "tensors": "y"}, "all of the dump's filters at once"),
    ],
)
def test_a_filter_that_matches_nothing_lists_what_exists(tmp_path, filters, words):
    config = DumpConfig(tmp_path, **filters)
    with pytest.warns(RuntimeWarning, match=words) as warned, dumper.dump(config):
        forward(name="layer")()
    assert len(warned) == 1


def test_windows_never_replace_earlier_ones(tmp_path):
    run, paths = forward(), []
    for _ in range(2):
        plan = schedule(warmup=1, active=1)
        with dumper.dump(
            DumpConfig(tmp_path), plan, lambda c: paths.extend(c.last_manifest_paths)
        ) as c:
            for _ in range(4):
                run()
                assert len(list(tmp_path.glob("rank*"))) == len(paths)
                c.step()
    assert paths == [tmp_path / f"rank0-window{n}" / "manifest.json" for n in range(4)]
    assert [piece.step for piece in dumper.read(tmp_path) if piece.name == "y"] == [1, 3, 1, 3]


def test_a_launch_over_budget_is_skipped(tmp_path, command):
    small, large = forward(), forward(dataclasses.replace(LAYER, tokens=2000))
    wanted, config = large(), DumpConfig(tmp_path, memory_budget=100_000)
    with pytest.warns(RuntimeWarning, match="budget of 100000"), dumper.dump(config) as capture:
        assert torch.equal(large(), wanted)
        small()
    launches = json.loads(capture.last_manifest_paths[0].read_text())["launches"]
    assert [(l["outcome"], bool(l["tensors"])) for l in launches] == [
        ("skipped", False),
        ("done", True),
    ]
    assert "No NaN, but 1 of the launches were skipped" in command("dump", "show", tmp_path)


def test_an_unwritable_folder_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    run, config = forward(), DumpConfig(tmp_path / "file" / "dump")
    with pytest.warns(RuntimeWarning, match="cannot write to"), dumper.dump(config) as capture:
        got = run()
    assert torch.equal(got, run())
    assert capture.last_manifest_paths == ()


def test_a_failed_launch_keeps_its_inputs(tmp_path):
    run = forward()
    run.args[1]["ids"][0, 0] = 99
    with pytest.raises(ValueError, match="has id 99"), dumper.dump(DumpConfig(tmp_path)):
        run()
    assert [piece.max for piece in dumper.read(tmp_path) if piece.name == "ids"] == [99]


def dump_on(size, folder, tensors, layer=LAYER, **options):
    config = DumpConfig(folder, **options)
    if size == 1:
        dump_rank(0, 1, config, layer, tensors)
    else:
        ranks.run(size, dump_rank, config, layer, tensors)
    return folder


@pytest.mark.parametrize("level", ["kernel", "task"])
def test_runs_on_different_ranks_agree_until_a_fault(tmp_path, command, level):
    tensors = LAYER.inputs()
    one, two = (dump_on(n, tmp_path / str(n), tensors, level=level) for n in (1, 2))
    assert "The dumps agree" in command("dump", "diff", one, two)
    assert "No NaN." in command("dump", "show", two)
    tensors["down"][3, 7, 2] = torch.nan
    bad = dump_on(2, tmp_path / "bad", tensors, level=level)
    said = command("dump", "diff", one, bad, status=1)
    assert 'input "down", expert 3, its row 0, column 72' in said
    assert 'stage "down", output "results", expert 3, its row 0, column 7:' in said
    assert "nan in B (rank 1)" in said
    stage = 'stage "down", output "results" on rank 1, expert 3, its row 0, column 7'
    assert stage in command("dump", "show", bad).splitlines()[-1]


def test_a_rank_without_tokens_and_missing_ranks(tmp_path, command):
    layer = dataclasses.replace(LAYER, tokens=1)
    one, two = (dump_on(n, tmp_path / str(n), layer.inputs(), layer) for n in (1, 2))
    assert "The dumps agree" in command("dump", "diff", one, two)
    half = dump_on(2, tmp_path / "half", layer.inputs(), layer, ranks=1)
    assert "launches in one dump only: 2" in command("dump", "diff", two, half, status=3)
    assert "only from ranks [1] of 2" in command("dump", "diff", one, half, status=1)


def test_tolerances_and_tensors_over_the_cap(tmp_path, command):
    tensors = LAYER.inputs()
    first = dump_on(1, tmp_path / "first", tensors)
    tensors["gate_up"][2, 0, 0] *= 1.001
    capped = dump_on(1, tmp_path / "capped", tensors, max_tensor_bytes=4000)
    large = [piece for piece in dumper.read(capped) if piece.values() is None]
    assert {piece.name.split()[0] for piece in large} == {"gate_up", "down"}
    assert large[0].max == tensors["gate_up"][0].max()
    said = command("dump", "diff", first, capped, status=1)
    assert 'input "gate_up", expert 2: the checksums differ' in said
    assert 'stage "gate_up", output "hidden", expert 2, its row 0, column 0' in said
    assert "over the size cap" in command("dump", "diff", first, capped, "--atol", 0.01, status=3)


@pytest.mark.parametrize("level", ["kernel", "task"])
def test_an_operator_without_an_adapter(tmp_path, command, level):
    torch.manual_seed(0)
    first, second, x = MegaMhc(hidden_size=16), MegaMhc(hidden_size=16), torch.randn(9, 16)

    def passes(x):
        *state, block_input = first(x)
        sum(each.square().sum() for each in second(block_input, *state)).backward()

    for count in (1, 3):
        # It leaves NaNs wherever the next launch writes nothing.
        with profiler.profile() as capture:
            passes(torch.full((500, 16), torch.nan))
        with using_threads(count), dumper.dump(DumpConfig(tmp_path / str(count), level)):
            passes(x)
    assert "Critical path of mhc backward" in capture.summary()
    assert "No NaN." in command("dump", "show", tmp_path / "1")
    assert "The dumps agree" in command("dump", "diff", tmp_path / "1", tmp_path / "3")


def dump_block(rank, size, config, state):
    block = MegaMoe(24, 10, 6, 2, ep_group=dist.group.WORLD if size > 1 else None, name="block")
    own = slice(rank * 6 // size, (rank + 1) * 6 // size)
    with torch.no_grad():
        for name, parameter in block.named_parameters():
            parameter.copy_(
                state[name] if state[name].shape == parameter.shape else state[name][own]
            )
    with dumper.dump(config):
        block(state["x"].chunk(size)[rank].requires_grad_()).square().sum().backward()


@pytest.mark.parametrize("level", ["kernel", "task"])
def test_a_block_with_a_replicated_gate_on_different_ranks(tmp_path, command, level):
    torch.manual_seed(0)
    state = {name: p.detach() for name, p in MegaMoe(24, 10, 6, 2).named_parameters()}
    state["x"] = torch.randn(10, 24)
    dump_block(0, 1, DumpConfig(tmp_path / "1", level), state)
    ranks.run(2, dump_block, DumpConfig(tmp_path / "2", level), state)
    words = "dump", "diff", tmp_path / "1", tmp_path / "2"
    assert "tensors shaped by the number of ranks" in command(*words, status=3)
    assert "The dumps agree" in command(*words, "--atol=1e-4")
    assert "No NaN." in command("dump", "show", tmp_path / "2")
