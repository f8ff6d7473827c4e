"""The manual's C compiles, and the operator that it adds works."""

import os
import subprocess
import sys

import pytest

from .pages import ROOT, blocks, read

# What the fragments take as given.
SURROUNDINGS = """
#include <stdio.h>
#include <megaweave/megaweave.h>
extern mw_shmem *group;
extern mw_workspace *workspace;
extern mw_moe *moe;
extern mw_moe_options options;
extern mw_moe_inputs inputs;
extern mw_moe_gradients gradients;
extern %s *saved;
extern int64_t tokens, T, H, I, E, K, *ids;
extern int training;
extern float *x, *y, *dy, *router, *gate_up, *down, *logits, *weights, *p, *q, *m, *r, *phi, *alpha,
    *bias, *gamma, *new_p, *new_q, *new_m, *block_input, *d_r, *d_block_input, *d_y, *d_x, *d_phi;
void fragment(void) {
"""


def compile_c(source, *options):
    command = ["cc", "-std=c11", "-Wall", "-Werror", "-I", ROOT / "include", "-xc", "-", *options]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", ["experts", "gate", "mhc", "diagnostics"])
def test_fragments_compile(page):
    for code in blocks(f"docs/{page}.md", "c"):
        before = SURROUNDINGS % ("float" if page == "mhc" else "mw_saved")
        compile_c(f"{before}{code}}}", "-fsyntax-only", "-fno-builtin")


def test_the_tutorial_quotes_its_example():
    example = "".join(read("examples/tensor_parallel.c").split())
    for code in blocks("docs/graphs.md", "c"):
        for statement in code.split(";\n"):
            assert "".join(statement.split()) in example


# The library has the guide's node in it, and so stands in for the package's own.
USE_SOFTCAP = """
import sys, torch
from megaweave import _loader
from megaweave.graph._nodes import *
_loader._native = _loader.native()._replace(library=ctypes.CDLL(sys.argv[1]))
%s
Graph.softcap = softcap
g, x = Graph(), torch.randn(70, 33)
y = g.compile(g.softcap(g.norm(g.input("x", 33)), 0.5))(x)
torch.testing.assert_close(y, 0.5 * (torch.rms_norm(x, [33], eps=1e-6) / 0.5).tanh())
"""


def test_the_guide_adds_an_operator(build_dir, tmp_path):
    page = "docs/extending.md"
    declaration, source, *_ = blocks(page, "c")
    library = tmp_path / "softcap.so"
    archive = ("-Wl,--whole-archive", build_dir / "libmegaweave.a", "-Wl,--no-whole-archive")
    options = ("-D_GNU_SOURCE", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-I", ROOT / "src", "-xnone")
    code = f'#include "megaweave/nodes.h"\n{declaration}{source}'
    compile_c(code, *options, *archive, "-lm", "-o", library)
    [method] = blocks(page, "python")
    command = [sys.executable, "-c", USE_SOFTCAP % method, library]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT / "python")})
