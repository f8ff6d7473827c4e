"""Generated models against stock transformers, in processes other than the one that wrote them."""

import copy
import inspect
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM

import megaweave.hf
from hf import models
from megaweave.cli import main
from megaweave.codegen import generate_model, load_model
from support import ranks
from support.threads import one_thread  # noqa: F401

from . import packages

FAMILIES = {
    "qwen3_moe": {},
    "mixtral": {},
    "granitemoe": {},
    "deepseek_v3": {"first_k_dense_replace": 1, "n_group": 2},
    "gpt_oss": {},
    # No MegaGate computes its routing.
    "phimoe": {},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("generated")
    for family, changes in FAMILIES.items():
        models.small_model(family, "eager", **changes).save_pretrained(root / family)
        assert generate_model(root / family, root / f"{family}_fused")
    return root


def matches_stock(rank, size, root, family):
    checkpoint = root / family
    model = load_model(root / f"{family}_fused", checkpoint, dist.group.WORLD)
    stock = AutoModelForCausalLM.from_pretrained(checkpoint, experts_implementation="eager")
    assert hasattr(inspect.getmodule(type(model)), "fused_gate") == (family != "phimoe")
    assert not type(model).__module__.startswith("transformers")
    assert list(model.state_dict()) == list(stock.state_dict())

    # PhiMoE samples its experts in training.
    for each in (model, stock):
        each.train(family != "phimoe")
    batches = [models.tokens(2, 5 + 3 * each, seed=each) for each in range(size)]
    options = {"output_router_logits": family != "deepseek_v3"}
    expected = [stock(batch, labels=batch, **options) for batch in batches]
    (sum(each.loss for each in expected) / size).backward()
    parallel = megaweave.hf.data_parallel(model) if size > 1 else model
    with models.recorded_launches() as launches:
        actual = parallel(batches[rank], labels=batches[rank], **options)
    actual.loss.backward()
    assert launches.call_count == len(models.experts_of(stock)) > 0
    models.assert_close(actual.logits, expected[rank].logits)
    models.assert_close(actual.loss, expected[rank].loss)
    for name, parameter in model.named_parameters():
        models.assert_close(parameter.grad, stock.get_parameter(name).grad, what=name)
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, stock)]
    models.assert_close(*norms)

    model.save_pretrained(root / f"{family}_saved_by_{size}")
    saved = root / f"{family}_saved_by_{size}/model.safetensors"
    assert saved.read_bytes() == (checkpoint / "model.safetensors").read_bytes()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [1, 2])
def test_logits_and_gradients_match_stock(root, size, family):
    ranks.run(size, matches_stock, root, family)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_copy_generates_and_keeps_the_stock_dtypes(root, family):
    model = load_model(root / f"{family}_fused", root / family)
    stock = AutoModelForCausalLM.from_pretrained(root / family, experts_implementation="eager")
    prompt = models.tokens(1, 4)
    expected = stock.generate(prompt, max_new_tokens=4)
    assert torch.equal(model.generate(prompt, max_new_tokens=4), expected)
    model = copy.deepcopy(model)
    assert torch.equal(model.generate(prompt, max_new_tokens=4), expected)
    ours, theirs = (each.bfloat16()(prompt, output_router_logits=True) for each in (model, stock))
    assert ours.router_logits[0].dtype == theirs.router_logits[0].dtype
    models.assert_close(ours.router_logits[0], theirs.router_logits[0], 2**-7)


@pytest.mark.parametrize("family", ["sarvam_moe", "ergo"])
def test_borrowed_classes_and_a_norm_after_each_expert(tmp_path, family):
    stock = models.small_model(family, "eager")
    stock.save_pretrained(tmp_path)
    generate_model(tmp_path, tmp_path / "out")
    model = load_model(tmp_path / "out", tmp_path)
    assert type(model.config) is type(stock.config)
    models.assert_close(model(models.tokens(1, 4)).logits, stock(models.tokens(1, 4)).logits)


def test_the_diff_turns_the_original_into_the_generated_file(root):
    folder = root / "mixtral_fused"
    text = (folder / "modeling_mixtral.py").read_text()
    assert "return experts_forward(self, " in text
    assert "= MegaGate(" in text
    assert "megaweave.codegen" not in text
    assert not re.search(r"megaweave[\w.]*\._", text)
    assert "Licensed under the Apache License" in text
    lines = models.interface_sources()["transformers.models.mixtral.modeling_mixtral"].split("\n")
    patched, taken = [], 0
    for line in (folder / "modeling_mixtral.diff").read_text().splitlines()[2:]:
        if line.startswith("@@"):
            start = int(line.split()[1][1:].split(",")[0]) - 1
            patched, taken = patched + lines[taken:start], start
            continue
        if line[0] != "+":
            assert lines[taken] == line[1:]
            taken += 1
        if line[0] != "-":
            patched.append(line[1:])
    assert "\n".join(patched + lines[taken:]) == text


def test_the_command_needs_only_the_configuration(root, tmp_path, capsys):
    config, out = tmp_path / "config.json", tmp_path / "out"
    shutil.copy(root / "mixtral/config.json", config)

    def run(*flags):
        status = main(["codegen", str(tmp_path), "--out", str(out), *flags])
        return status, "".join(capsys.readouterr())

    assert run("--check")[0] == 1
    assert not out.exists()
    assert run() == (0, f"wrote {out}/modeling_mixtral.py\n")
    assert (out / "megaweave.json").read_text() == (
        root / "mixtral_fused/megaweave.json"
    ).read_text()
    assert run() == run("--check") == (0, f"{out} is up to date\n")

    config.write_text(json.dumps({**json.loads(config.read_text()), "rms_norm_eps": 0.5}))
    with open(out / "modeling_mixtral.py", "a") as file:
        file.write("MixtralForCausalLM.edited = True\n")
    report = (
        f"{out}/modeling_mixtral.py was edited\n{out} is stale: the configuration has changed\n"
    )
    assert run("--check") == (1, report)
    assert run()[0] == 1
    assert load_model(out, root / "mixtral").edited
    assert run("--force")[0] == run("--check")[0] == 0
    assert not hasattr(load_model(out, root / "mixtral"), "edited")


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {}, "LlamaForCausalLM has no experts"),
        ("jetmoe", {}, "JetMoeForCausalLM has no experts"),
        ("vit", {}, "no causal language model"),
        ("mixtral", {"hidden_act": "relu"}, "does not know the activation of MixtralExperts"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8"}}, "it is quantised"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(tmp_path, family, changes, reason):
    models.small_config(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"\({family}\) is not supported: .*{reason}"):
        generate_model(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match="absent, which is no folder here"):
        generate_model(tmp_path / "absent", tmp_path / "out")


def test_a_checkpoint_that_does_not_fit_is_refused(root):
    with pytest.raises(ValueError, match="is qwen3_moe, but .* is for mixtral"):
        load_model(root / "mixtral_fused", root / "qwen3_moe")


def both(root, family, **options):
    stock = AutoModelForCausalLM.from_pretrained(
        root / family, experts_implementation="eager", **options
    )
    return load_model(root / f"{family}_fused", root / family, **options), stock


@pytest.mark.oldest
@pytest.mark.parametrize("options", [{"hidden_act": "gelu"}, {"norm_topk_prob": True}])
def test_another_configuration_gives_its_own_results(root, options):
    model, stock = both(root, "qwen3_moe", **options)
    models.assert_close(model(models.tokens(1, 4)).logits, stock(models.tokens(1, 4)).logits)


def keep_four_experts(block):
    for module in (block.gate, block.experts):
        module.num_experts = 4
        for name, weight in list(module.named_parameters()):
            setattr(module, name, torch.nn.Parameter(weight[2:].clone()))


CHANGES = {
    "hook": lambda block: block.experts.act_fn.register_forward_hook(lambda _, __, y: y / 2),
    "activation": lambda block: setattr(block.experts, "act_fn", torch.nn.GELU()),
    "fewer experts": keep_four_experts,
    "top_k": lambda block: setattr(block.gate, "top_k", 3),
    "parametrized router": lambda block: parametrize.register_parametrization(
        block.gate, "weight", torch.nn.ReLU()
    ),
    "unused bias": lambda block: block.gate.register_buffer("bias", torch.arange(6.0)),
}


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:.*runs without Megaweave")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_applies(root, change):
    model, stock = both(root, "qwen3_moe")
    logits = []
    for each in (model, stock):
        each(models.tokens(1, 4))
        CHANGES[change](each.model.layers[0].mlp)
        logits.append(each(models.tokens(2, 6)).logits)
        logits[-1].square().sum().backward()
    models.assert_close(*logits)
    for name, parameter in stock.named_parameters():
        models.assert_close(model.get_parameter(name).grad, parameter.grad, what=name)


def test_a_global_hook_sees_the_stock_modules_only(root):
    seen = []
    for model in both(root, "gpt_oss"):
        seen.append(names := [])
        with register_module_forward_hook(lambda module, *_: names.append(type(module).__name__)):
            model(models.tokens(1, 4))
    assert seen[0] == seen[1]


@pytest.mark.oldest
def test_a_generated_block_compiles_whole(root):
    torch.compiler.reset()
    ours, theirs = (each.model.layers[0].mlp for each in both(root, "qwen3_moe"))
    x = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0))
    models.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x), theirs(x))


def test_without_transformers_the_command_says_what_to_install(tmp_path):
    script = "import sys; sys.modules['torch'] = None; import megaweave.cli as c; exit(c.main())"
    command = [sys.executable, "-c", script, "codegen", tmp_path, "--out", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.endswith("install megaweave with its extra [hf]\n")


def test_pytorch_decorators_and_cached_tensors_expand(tmp_path):
    packages.write(
        tmp_path,
        "tensors",
        "import torch\nCACHE = {}\n@torch.no_grad()\n"
        "def main(x): return CACHE.setdefault('twice', 2 * x)\n",
    )
    x = torch.ones(2, requires_grad=True)
    with packages.imported(tmp_path, "tensors") as app:
        app.main(3 * x)
        expansion = megaweave.codegen.expand_function(app.main)
    copy = {}
    exec(packages.text_of(expansion), copy)
    assert copy["main"](x).tolist() == [2, 2]
    assert not copy["main"](x).requires_grad
