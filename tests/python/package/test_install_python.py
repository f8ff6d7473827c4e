"""The package, installed outside the checkout from a wheel and from a git URL."""

import os
import platform
import shutil
import site
import sys
import venv
import zipfile

import pytest
from commands import require, run

from megaweave import _loader

RUN_THE_LAYER = """
import sys
import torch
import megaweave
from megaweave import _loader

torch.manual_seed(0)
x, gate_up, down = torch.randn(5, 16), torch.randn(4, 24, 16), torch.randn(4, 16, 12)
ids, weights = torch.randint(4, (5, 2)), torch.rand(5, 2)
experts = megaweave.MegaMoeExperts(hidden_size=16, intermediate_size=12, num_experts=4, top_k=2)
y = experts(x, ids, weights, expert_weights=(gate_up, down))

gate, up = torch.einsum("th,tkih->tki", x.double(), gate_up[ids].double()).chunk(2, -1)
hidden = torch.nn.functional.silu(gate) * up * weights[..., None]
exact = torch.einsum("tki,tkhi->th", hidden, down[ids].double())
assert (y - exact).norm() <= 1e-5 * exact.norm()
assert megaweave.__file__.startswith(sys.prefix), megaweave.__file__
assert _loader.library()._name.startswith(sys.prefix), _loader.library()
"""


@pytest.fixture(scope="module")
def source(checkout, tmp_path_factory):
    """A repository of the working tree as it is now, without what git ignores."""
    require("git")
    pytest.importorskip("scikit_build_core")
    if not (checkout / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=checkout).split("\0"):
        if (checkout / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkout / name, copy / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *command, cwd=copy, GIT_CONFIG_GLOBAL=os.devnull)
    return copy


@pytest.fixture
def building(tmp_path):
    """Variables for a build. They let ccache see that every build here is the same one."""
    return {
        "PYTHONPATH": None,
        "TMPDIR": tmp_path,
        "SKBUILD_BUILD_DIR": "build",
        "CMAKE_C_COMPILER_LAUNCHER": shutil.which("ccache"),
        "CCACHE_BASEDIR": tmp_path,
    }


def install_and_run(requirement, folder, building):
    """Installs into a new environment that borrows this one's torch, pip and build tools."""
    pytest.importorskip("pip")
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, requirement, **building)

    run(python, "-c", RUN_THE_LAYER, cwd=folder, PYTHONPATH=None)
    info = run(folder / "venv/bin/megaweave", "info", cwd=folder, PYTHONPATH=None)
    assert f"{packages}/megaweave/_native/libmegaweave.so" in info


def test_a_wheel_built_from_the_source_distribution(source, tmp_path, building):
    pytest.importorskip("build.__main__")
    run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, cwd=source, **building)
    [wheel] = tmp_path.glob("*.whl")
    version = _loader.native().manifest.version
    assert wheel.name == f"megaweave-{version}-py3-none-linux_{platform.machine()}.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith(".py")}
    assert {name for name in names if ".dist-info/" not in name} == {
        "megaweave/_native/libmegaweave.so",
        "megaweave/_native/manifest.json",
        "megaweave/py.typed",
    }
    install_and_run(wheel, tmp_path, building)


def test_a_git_url(source, tmp_path, building):
    install_and_run(f"git+{source.as_uri()}", tmp_path, building)
