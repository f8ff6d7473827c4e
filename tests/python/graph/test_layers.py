"""Many layers in one launch, on several ranks."""

import json
import os

import pytest
import torch
import torch.distributed as dist

import megaweave
from megaweave import shmem
from megaweave.diagnostics import dumper, profiler
from megaweave.graph import Graph
from support import ranks

H, I, E, K = 32, 24, 5, 2


def make_blocks(count, group=None):
    torch.manual_seed(0)
    return [
        (megaweave.MegaMoe(H, I, E, K, group, shared_intermediate_size=16), torch.rand(H) + 0.5)
        for _ in range(count)
    ]


def fuse(blocks, group=None, **options):
    g = Graph("blocks", group)
    x = g.input("x", H)
    for index, (block, norm_weight) in enumerate(blocks):
        with g.scope(f"layer {index}"):
            n = g.norm(x, norm_weight)
            _, weights, ids = g.router(n, block.gate.weight, K)
            inner = g.linear(
                n, block.shared_gate_proj, up=block.shared_up_proj, activation="swiglu"
            )
            shared = g.linear(inner, block.shared_down_proj)
            x = g.add(x, g.experts(n, ids, weights, block.gate_up, block.down, addend=shared))
    return g.compile(x, **options)


def separately(blocks, x):
    for block, norm_weight in blocks:
        g = Graph()
        x = x + block(g.compile(g.norm(g.input("x", H), norm_weight))(x))
    return x


@torch.no_grad()
def four_blocks(rank, size, transport):
    os.environ["MEGAWEAVE_TRANSPORT"] = transport
    group = dist.new_group()
    program, waves = (fuse(make_blocks(4, group), group, wave_tokens=each) for each in (None, 16))
    alone = make_blocks(4)
    for tokens in ([7, 0, 33], [1, 90, 2], [0, 0, 0], [7, 0, 33]):
        x = torch.randn(tokens[rank], H, generator=torch.Generator().manual_seed(rank))
        assert torch.equal(program(x), separately(alone, x))
        assert torch.equal(waves(x), program(x))
    before = program.workspace_stats()["launches"]
    program(x)
    assert program.workspace_stats()["launches"] == before + 1

    if size > 1:
        with pytest.raises((ValueError, megaweave.Error), match="x has shape"):
            program(x[:, : H - rank])
        with pytest.raises(megaweave.Error, match="other nodes"):
            fuse(make_blocks(4 - (rank > 0), group), group)(x)
        assert torch.equal(program(x), separately(alone, x))


@pytest.mark.parametrize(
    ("size", "transport"), [(1, "local"), *((n, t) for n in (2, 3) for t in ("local", "ucx"))]
)
def test_four_blocks_have_the_bits_of_separate_launches(size, transport):
    if not shmem.transports()[transport].startswith("available"):
        pytest.skip(f"needs {transport}")
    with ranks.Ranks(size) as fresh:
        fresh.run(four_blocks, transport)


@torch.no_grad()
def sums(rank, size):
    g = Graph("sum", dist.group.WORLD)
    return g.compile(g.all_reduce(g.input("x", 3)))(torch.full((2, 3), 1.0 + rank)).tolist()


def test_all_reduce():
    assert ranks.run(3, sums) == [[[6.0] * 3] * 2] * 3


@torch.no_grad()
def test_the_tools_name_each_stage_by_its_scope(tmp_path):
    program, x = fuse(make_blocks(2)), torch.randn(9, H)
    with profiler.profile() as profile:
        expected = program(x)
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.dumps(json.loads((tmp_path / "trace.json").read_text()))
    for name in ("layer 0/norm", "layer 1/router/choose", "layer 1/experts/gate_up"):
        assert name in events
        assert all(part in profile.summary() for part in name.split("/", 1))

    with dumper.dump(dumper.DumpConfig(tmp_path / "dump", stages=["layer 1/*"])):
        assert torch.equal(program(x), expected)
    pieces = [each for each in dumper.read(tmp_path / "dump") if each.io == "output"]
    assert {each.stage.partition("/")[0] for each in pieces} == {"layer 1"}
    [last] = [each for each in pieces if each.stage == "layer 1/add"]
    assert torch.equal(torch.as_tensor(last.values()), expected)
