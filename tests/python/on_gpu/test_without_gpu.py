"""What can be checked of the GPU's Python side on any machine."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from megaweave import _cuda
from support import ranks
from support.layers import Layer, call

pytestmark = pytest.mark.oldest


def switched_off(rank, size):
    layer = Layer()
    _cuda.device_of = lambda _: 0
    with pytest.raises(ValueError, match=r"cuda:0.*not in use: .*(EXPERIMENTAL_CUDA=1|nvcc)"):
        call(layer.module(), layer.inputs())


def test_cuda_tensors_are_refused_without_the_switch():
    with ranks.Ranks(1, MEGAWEAVE_EXPERIMENTAL_CUDA="0") as fresh:
        fresh.run(switched_off)


def test_a_traced_call_leaves_its_result_on_the_device():
    layer = Layer()
    module, tensors = layer.module(), layer.inputs()
    with FakeTensorMode():
        fakes = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
            for name, tensor in tensors.items()
        }
        y = call(module, fakes)
    assert (y.device, y.shape) == (fakes["x"].device, tensors["x"].shape)


@pytest.mark.skipif(
    not hasattr(torch.nn.functional, "grouped_mm"), reason="this PyTorch has no grouped_mm"
)
def test_the_benchmarks_contenders_agree(checkout, monkeypatch, capsys):
    """The benchmark ends the process if a result is wrong."""
    monkeypatch.syspath_prepend(checkout / "bench")
    import gpu
    import workload

    cpu = torch.device("cpu")
    layers = gpu.make_layers(workload.Shape(64, 32, 4, 2), cpu, least_bytes=0)
    monkeypatch.setattr(gpu, "calls_a_sample", lambda _: 1)
    gpu.time_shape(gpu.new_table(cpu), "tiny", layers, [1, 8], rounds=1)
    assert capsys.readouterr().out.count("| tiny") == 4

    def spoilt(call):
        return (gpu.Grouped(layers[0].shape)(call)[0].index_fill(0, torch.tensor([3]), 0),)

    spoilt.name, call = "a peer", next(gpu.calls(layers, 100, True))
    with pytest.raises(SystemExit, match="output in row 3"):
        gpu.check(spoilt, call, gpu.reference(call), gpu.PEER_TOLERANCE)


@pytest.mark.parametrize(
    ("default", "decodes", "wanted"),
    [
        ("grouped_mm", True, "batched_mm"),
        ("grouped_mm", False, "grouped_mm"),
        ("auto", True, "auto"),
    ],
)
def test_the_benchmarks_transformers_decodes_as_generate_does(
    checkout, monkeypatch, default, decodes, wanted
):
    monkeypatch.syspath_prepend(checkout / "bench")
    import gpu
    import workload

    shape = workload.Shape(64, 32, 4, 2)
    stock = gpu.Stock(shape)
    stock.module.config._experts_implementation = default
    monkeypatch.setattr(gpu, "Stock", lambda _: stock)
    assert gpu.make_stock(shape, decodes).module.config._experts_implementation == wanted
