"""Each node against float64, or against the module that it stands for."""

import ctypes
import itertools
import multiprocessing
import pickle
import threading

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import megaweave
from megaweave import _loader
from megaweave.graph import Graph


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def close(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() <= tolerance * expected.norm()


def swiglu(gate, up):
    return functional.silu(gate) * up


@pytest.mark.parametrize("tokens", [0, 1, 37, 600])
@pytest.mark.parametrize("form", ["plain", "halves", "interleaved", "apart", "relu2"])
@pytest.mark.parametrize("in_out", [False, True])
def test_linear_with_its_epilogues(tokens, form, in_out):
    weight, bias = torch.randn(2200, 70).bfloat16(), torch.randn(2200)
    weight = weight.T.contiguous().T if in_out else weight
    x, logits = torch.randn(tokens, 70), torch.randn(tokens, 1)
    v = x.double() @ weight.double().T + bias
    arguments, options, v = {
        "plain": ((weight, bias), {}, v),
        "halves": ((weight, bias), {"activation": "swiglu"}, swiglu(v[:, :1100], v[:, 1100:])),
        "interleaved": (
            (weight, bias),
            {"activation": "swiglu", "interleaved": True},
            swiglu(v[:, ::2], v[:, 1::2]),
        ),
        "apart": (
            (weight[:1100], bias[:1100]),
            {"activation": "swiglu", "up": weight[1100:].float(), "up_bias": bias[1100:]},
            swiglu(v[:, :1100], v[:, 1100:]),
        ),
        "relu2": ((weight, bias), {"activation": "relu2"}, v.relu().square()),
    }[form]
    addend = torch.randn(v.shape).half()

    g = Graph()
    rows = g.input("x", 70)
    scales, more = g.input("logits", 1, dtype=torch.float32), g.input("addend", v.shape[1])
    plain = g.linear(rows, *arguments, **options)
    full = g.linear(rows, *arguments, scale=0.5, row_logits=scales, addend=more, **options)
    narrow = g.linear(rows, *arguments, dtype=torch.bfloat16, **options)
    results = g.compile(plain, full, narrow)(x, addend=addend, logits=logits)
    close(results[0], v)
    close(results[1], 0.5 * logits.double().sigmoid() * v + addend)
    assert torch.equal(results[2], results[0].bfloat16())


@pytest.mark.parametrize("counts", [None, [3, 0, 300, 1], [0, 0, 0, 0]])
@pytest.mark.parametrize("in_out", [False, True])
def test_linear_backward_dense_and_grouped(counts, in_out):
    edges = [0, *itertools.accumulate(counts or [304])]
    shape = (len(edges) - 1, 50, 30)
    weight, total, sums = torch.randn(shape), torch.ones(shape), torch.full(shape[:2], torch.nan)
    total = total.mT.contiguous().mT if in_out else total
    x, dy = torch.randn(edges[-1], 30), torch.randn(edges[-1], 50)
    matrices = [each if counts else each[0] for each in (weight, total, sums)]

    g = Graph()
    bounds = counts and g.input("bounds", 1, dtype=torch.int64, rows=len(edges))
    rows, gradient = g.input("x", 30, bounds=bounds), g.input("dy", 50, bounds=bounds)
    g.linear_gradient(rows, gradient, matrices[1], accumulate=True)
    g.linear_gradient(rows, gradient, bias=matrices[2])
    program = g.compile(
        g.linear(rows, matrices[0]), g.linear(gradient, matrices[0], transposed=True)
    )
    y, dx = program(*([torch.tensor(edges)] if counts else []), x, dy)
    for expert, part in enumerate(map(slice, edges, edges[1:])):
        close(y[part], x[part].double() @ weight[expert].double().T)
        close(dx[part], dy[part].double() @ weight[expert].double())
        close(total[expert], 1 + dy[part].double().T @ x[part].double())
        close(sums[expert], dy[part].double().sum(0))


@pytest.mark.parametrize("edges", [[0, 3, 9], [-2, 3, 8], [0, 6, 4], [0, 3, 5], [2, 4, 8]])
def test_bounds_that_do_not_cover_the_rows_are_refused(edges):
    g = Graph()
    rows = g.input("x", 4, bounds=g.input("bounds", 1, dtype=torch.int64, rows=3))
    program = g.compile(g.linear(rows, torch.randn(2, 5, 4)))
    with pytest.raises(ValueError, match="must rise from 0 to its 8 rows"):
        program(torch.tensor(edges), torch.randn(8, 4))


def test_norms_and_elementwise_work_keep_the_leading_axes():
    x, weight, bias = torch.randn(3, 500, 40).bfloat16(), torch.randn(40), torch.randn(40)
    g = Graph()
    rows = g.input("x", 40)
    rms, layer = g.norm(rows, weight), g.norm(rows, weight, bias, centred=True, eps=1e-3)
    found = g.compile(g.add(rms, rows), g.multiply(layer, rms))(x)
    x = x.double()
    rms = functional.rms_norm(x, (40,), weight.double(), 1e-6)
    close(found[0], rms + x)
    close(found[1], functional.layer_norm(x, (40,), weight.double(), bias.double(), 1e-3) * rms)


def test_the_router_has_the_gates_bits():
    options = {"scoring_func": "sigmoid", "num_groups": 4, "top_groups": 2}
    gate = megaweave.MegaGate(24, 16, 3, vision_enabled=True, logit_bias=True, **options)
    for each in (gate.bias, gate.bias_vl, gate.logit_bias):
        each.normal_()
    x, mask = torch.randn(50, 24), torch.rand(50) < 0.5
    g = Graph()
    routing = g.router(
        g.copy(g.input("x", 24)),
        gate.weight,
        3,
        logit_bias=gate.logit_bias,
        bias=gate.bias,
        bias_vl=gate.bias_vl,
        image_mask=g.input("mask", 1, dtype=torch.bool),
        **options,
    )
    assert_close(g.compile(*routing)(x, mask), gate(x, mask), rtol=0, atol=0)


@pytest.mark.parametrize("in_out", [False, True])
def test_a_transposed_product_never_rounds_its_gradients(in_out):
    weight, dy = torch.randn(50, 70).bfloat16(), torch.randn(9, 50)
    weight = weight.T.contiguous().T if in_out else weight
    g = Graph()
    program = g.compile(g.linear(g.input("dy", 50), weight, transposed=True, precision="bf16"))
    close(program(dy), dy.double() @ weight.double())


def test_an_operand_with_bounds_needs_as_many_rows_as_the_others():
    g = Graph()
    x, edges = g.input("x", 8, dtype=torch.float32), g.input("bounds", 1, dtype=torch.int64, rows=2)
    program = g.compile(g.rope(x, g.input("angles", 8, dtype=torch.float32, bounds=edges), 8))
    with pytest.raises(ValueError, match="has 1 rows"):
        program(torch.randn(50, 8), torch.tensor([0, 1]), torch.randn(1, 8))


def test_experts_with_weights_apart_have_the_modules_bits():
    gate_up, down = torch.randn(5, 24, 16), torch.randn(5, 16, 12)
    biases = torch.randn(5, 24), torch.randn(5, 16)
    x, weights, ids = torch.randn(40, 16), torch.rand(40, 2), torch.randint(-1, 5, (40, 2))
    g = Graph()
    y = g.experts(
        g.input("x", 16),
        g.input("ids", 2),
        g.input("weights", 2),
        gate_up[:, :12],
        down,
        up=gate_up[:, 12:],
        gate_up_bias=biases[0][:, :12],
        up_bias=biases[0][:, 12:],
        down_bias=biases[1],
        activation="gpt_oss",
        swiglu_limit=3,
    )
    program = g.compile(y)
    module = megaweave.MegaMoeExperts(16, 12, 5, 2, activation="gpt_oss", swiglu_limit=3)
    assert torch.equal(program(x, ids, weights), module(x, ids, weights, (gate_up, down), biases))
    with pytest.raises(ValueError, match='"ids" is float32, and must be int32 or int64'):
        program(x, weights, weights)
    with pytest.raises(ValueError, match='"ids" has 39 rows, and "x" has 40'):
        program(x, ids[1:], weights)


@pytest.mark.parametrize("shifted", [False, True])
def test_mhc_boundaries_around_a_linear_node_have_the_modules_bits(shifted):
    modules = [megaweave.MegaMhc(32, shifted=shifted) for _ in range(2)]
    modules.append(megaweave.MegaMhcHead(32, shifted=shifted))
    x, weight = torch.randn(700, 32), torch.randn(32, 32)
    alone = Graph()
    linear = alone.compile(alone.linear(alone.input("x", 32), weight))

    g = Graph()
    value, state = g.input("x", 32), None
    for module in modules:
        parameters = module.phi, module.alpha, module.bias, module.norm_weight
        state, value = g.mhc(value, state, *parameters, shifted=shifted, last=module is modules[-1])
        value = g.linear(value, weight)
    expected, state = x, ()
    for module in modules[:2]:
        *state, expected = module(expected, *state)
        expected = linear(expected)
    assert torch.equal(g.compile(value)(x), linear(modules[2](expected, *state)))


class TaskType(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("hooks", ctypes.c_void_p * 5),
    ]


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def copy_rows(task):
    operand = _loader.library()["mw_task_operand"]
    operand.restype = megaweave._abi.View
    source, target = (operand(ctypes.c_void_p(task), access) for access in range(2))
    ctypes.memmove(target.data, source.data, source.rows * source.columns * 4)
    return 0


def test_a_registered_task_runs_between_nodes():
    task = TaskType(
        ctypes.sizeof(TaskType), b"copy rows", (ctypes.cast(copy_rows, ctypes.c_void_p),)
    )
    _loader.check(_loader.library().mw_task_register(ctypes.byref(task)))
    g = Graph()
    x = g.input("x", 3, parts=4)
    twin = g.tensor("twin", 3, like=x)
    g.stage("mine", "copy rows", reads=[x], writes=[twin])
    program = g.compile(g.add(twin, x))
    given = torch.randn(10, 3)
    assert torch.equal(program(given), 2 * given)
    assert "mine: vector task copy rows, 4 groups" in program.plan()
    assert "s0 -> s1" in program.graphviz()


def test_weights_are_followed_when_they_change_or_move():
    layer, x = torch.nn.Linear(8, 4), torch.randn(3, 8)
    g = Graph()
    program = g.compile(g.linear(g.input("x", 8), layer.weight, layer.bias))
    for change in (layer.weight.neg_, layer.bfloat16, megaweave.experts.reset):
        change()
        close(program(x), functional.linear(x.double(), layer.weight.double(), layer.bias.double()))
    layer.weight.data = layer.weight.data[:2].clone()
    with pytest.raises(ValueError, match=r"linear.weight had shape \[4, 8\]"):
        program(x)


def test_mistakes_are_named():
    g = Graph()
    x = g.input("x", 8)
    program = g.compile(g.norm(x, torch.nn.Parameter(torch.ones(8))))
    with torch.enable_grad(), pytest.raises(ValueError, match="no autograd"):
        program(torch.randn(2, 8))
    with pytest.raises(ValueError, match=r"x has shape \[2, 4\]"):
        program(torch.randn(2, 4))
    with pytest.raises(ValueError, match='"x" is int64, and must be a float'):
        program(torch.ones(2, 8, dtype=torch.int64))
    with pytest.raises(TypeError, match="inputs are"):
        program(y=torch.randn(2, 8))
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(program)
    with pytest.raises(megaweave.Error, match="already compiled"):
        g.norm(x)

    g = Graph()
    with pytest.raises(ValueError, match="another graph"):
        g.norm(x)
    x = g.input("x", 8)
    with pytest.raises(TypeError, match="float64"):
        g.linear(x, torch.randn(3, 8).double())
    with pytest.raises(ValueError, match="contiguous"):
        g.linear(x, torch.randn(3, 16)[:, ::2])
    message = 'in "a/b": stage "up": "x" has 8 columns, and needs 7'
    with pytest.raises(ValueError, match=message), g.scope("a"), g.scope("b"):
        g.linear(x, torch.randn(3, 7), name="up")


def test_a_weight_that_changes_at_its_address_is_bound_again():
    g, weight, x = Graph(), torch.randn(8, 8), torch.randn(3, 8)
    program = g.compile(g.linear(g.input("x", 8), weight))
    program(x)
    weight.t_()
    close(program(x), x.double() @ weight.double().T)
    weight.data = weight.data[:4]
    with pytest.raises(ValueError, match="had shape"):
        program(x)


def test_tied_weights_add_to_one_gradient():
    g, total, x = Graph(), torch.zeros(4, 4), torch.randn(3, 4)
    rows = g.input("x", 4)
    for _ in range(2):
        g.linear_gradient(rows, rows, total, accumulate=True)
    g.compile()(x)
    close(total, 2 * x.double().T @ x.double())


def test_what_could_never_run_does_not_compile():
    g = Graph()
    x, y = g.input("x", 4), g.input("y", 4)
    total = g.add(x, y)
    with pytest.raises(ValueError, match="no stage writes the output t"):
        g.compile(g.tensor("t", 4, like=x))
    with pytest.raises(ValueError, match="y must be `like`"):
        g.compile(wave_tokens=16)
    g.compile(total)
    with pytest.raises(ValueError, match="compiled already"):
        g.compile(total)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_call_what_another_thread_was_calling():
    g = Graph()
    program = g.compile(g.copy(g.input("x", 4)))
    holder = threading.Thread(target=program._lock.acquire)
    holder.start()
    holder.join()
    child = multiprocessing.get_context("fork").Process(target=program, args=[torch.ones(1, 4)])
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


@torch.no_grad()
def test_attention_over_a_cache_that_grows():
    g = Graph()
    x = g.input("x", 32, dtype=torch.float32)
    slots = g.input("slots", 3, dtype=torch.int64, like=x)
    program = g.compile(g.attention(x, x, x, slots, heads=2, key_heads=2, scale=0.25))
    values, own = torch.randn(40, 32), torch.arange(40)
    table = torch.stack([own, 0 * own, own + 1], 1)
    (small,), (large,) = program.new_caches(30), program.new_caches(40)
    first = program(values[:30], table[:30], caches=[small])
    with pytest.raises(ValueError, match="the cache has 32"):
        program(values[30:], table[30:], caches=[small])
    with pytest.raises(TypeError, match="needs the 1 `caches`"):
        program(values, table)
    large[:, :32] = small
    actual = torch.cat([first, program(values[30:], table[30:], caches=[large])])
    heads = values.view(40, 2, 16).transpose(0, 1)
    wanted = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    torch.testing.assert_close(actual, wanted.transpose(0, 1).flatten(1))
