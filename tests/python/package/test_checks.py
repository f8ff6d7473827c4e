"""The checks that guard the project must themselves notice what they are there for."""

import shutil
import sys

import pytest
from commands import run


@pytest.mark.parametrize(
    ("file", "include", "objection"),
    [
        ("src/runtime/a.c", '"graph/inner.h"', None),
        ("src/ops/moe/a.c", '"megaweave/graph.h"', None),
        ("src/graph/a.c", '"runtime/inner.h"', "runtime lies above graph"),
        ("src/graph/a.c", '"../runtime/inner.h"', "runtime lies above graph"),
        ("src/runtime/a.c", "<megaweave/moe.h>", "ops lies above runtime"),
        ("src/graph/a.c", '"shmem/inner.h"', "graph must not know shmem"),
        ("src/ops/moe/a.c", '"graph/inner.h"', "only the public interface"),
        ("examples/a.c", '"graph/inner.h"', "not public"),
        ("src/new/a.c", "<stdio.h>", "give it a layer"),
    ],
)
def test_includes_point_down(checkout, tmp_path, file, include, objection):
    inner = [f"src/{layer}/inner.h" for layer in ("graph", "runtime", "shmem")]
    for name in (*inner, "include/megaweave/graph.h", "include/megaweave/moe.h", file):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#include {include}\n" if name == file else "")
    script = checkout / "scripts/check_layers.py"
    output = run(sys.executable, script, file, cwd=tmp_path, status=bool(objection))
    assert objection in output if objection else not output


@pytest.mark.parametrize(
    ("reason", "ci", "status"),
    [("needs a package", "true", 1), ("needs a package", None, 0), ("machine: none", "true", 0)],
)
class TestSkips:
    def test_in_pytest(self, checkout, tmp_path, reason, ci, status):
        shutil.copy(checkout / "tests/python/conftest.py", tmp_path)
        skip = f"pytest.skip({reason!r}, allow_module_level=True)"
        (tmp_path / "test_module.py").write_text(f"import pytest\n{skip}")
        (tmp_path / "test_case.py").write_text(f"import pytest\ndef test_it(): {skip}")
        command = (sys.executable, "-m", "pytest", "--continue-on-collection-errors")
        output = run(*command, cwd=tmp_path, status=status, CI=ci)
        assert ("1 failed, 1 error" if status else "2 skipped") in output

    def test_in_ctest(self, checkout, tmp_path, reason, ci, status):
        cmocka = (
            f"[ RUN      ] a\n[       OK ] a\n[ RUN      ] b\n{reason}\n[  SKIPPED ] b\n"
            "[  SKIPPED ] 1 test(s), listed below:\n[  SKIPPED ] b\n"
        )
        (tmp_path / "CTestTestfile.cmake").write_text(
            f'add_test(cases echo "{cmocka}")\nadd_test(whole echo "{reason}")\n'
            "set_tests_properties(whole PROPERTIES SKIP_REGULAR_EXPRESSION .)\n"
        )
        run("ctest", "--output-junit", "report.xml", cwd=tmp_path)
        script = checkout / "scripts/check_skips.py"
        output = run(sys.executable, script, "report.xml", cwd=tmp_path, status=status, CI=ci)
        assert output.startswith(f"SKIPPED cases: b: {reason}\nSKIPPED whole: {reason}")
