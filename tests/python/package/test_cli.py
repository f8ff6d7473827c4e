"""The `megaweave` command."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import run

import megaweave
from megaweave import _loader

MEGAWEAVE = (sys.executable, "-m", "megaweave")
UNSET = {"MEGAWEAVE_ISA": None, "MEGAWEAVE_TRANSPORT": None, "MEGAWEAVE_SHMEM_LIBRARY": None}


def info(*launcher, status=0, **environment):
    """What `info` says, by topic."""
    output = run(*launcher, *MEGAWEAVE, "info", status=status, **{**UNSET, **environment})
    return dict(re.findall(r"(?m)^(\S.*?)  +(.*(?:\n .*)*)", output))


def test_info_says_what_was_chosen_and_why():
    topics = info()
    assert str(_loader.native().variant.library.path) in topics["library"]
    assert re.fullmatch(r"(generic|avx2|avx512|neon)\w*: the best .*", topics["instruction set"])
    assert topics["workers"].startswith(f"{_loader.library().mw_default_workers()}: ")
    assert re.match(r"auto: .*\n +local is available.*\n +ucx is ", topics["transports"])


def test_info_says_that_the_cuda_back_end_is_off_and_untried():
    topic = info(MEGAWEAVE_EXPERIMENTAL_CUDA=None)["cuda"]
    assert re.fullmatch(
        r"not in use: .*(EXPERIMENTAL_CUDA=1|nvcc).*\n.*has not run on a GPU", topic
    )


def test_info_follows_the_environment_and_the_affinity_mask():
    topics = info("taskset", "-c", min(os.sched_getaffinity(0)), MEGAWEAVE_ISA="generic")
    assert topics["instruction set"] == "generic: set by MEGAWEAVE_ISA"
    assert topics["workers"].startswith("1: one for each core in the affinity mask")


@pytest.mark.parametrize(
    ("variable", "value", "topic"),
    [
        ("MEGAWEAVE_ISA", "abacus", "instruction set"),
        ("MEGAWEAVE_TRANSPORT", "pigeon", "transports"),
        ("MEGAWEAVE_SHMEM_LIBRARY", "/absent/libshmem.so", "transports"),
    ],
)
def test_info_names_a_bad_setting_and_shows_the_rest(variable, value, topic):
    topics = info(status=1, **{variable: value})
    assert value in topics[topic]
    assert [name for name, text in topics.items() if "error: " in text] == [topic]
    assert len(topics) == 6


def test_info_explains_a_damaged_installation(tmp_path):
    shutil.copytree(Path(megaweave.__file__).parent, tmp_path / "megaweave")
    library = tmp_path / "megaweave/_native/libmegaweave.so"
    os.truncate(library, 5000)
    output = run(*MEGAWEAVE, "info", status=1, PYTHONPATH=tmp_path)
    assert output.startswith(f"megaweave info: [file_damaged] {library}")
    assert "Reinstall" in output


def test_the_version_is_that_of_the_header():
    header = Path(__file__).parents[3] / "include/megaweave/version.h"
    [version] = re.findall(r'MW_VERSION "(.*)"', header.read_text())
    assert run(*MEGAWEAVE, "--version") == f"megaweave {version}"


def test_info_does_not_import_torch():
    script = "import sys, megaweave.cli as c; c.main(['info']); print('torch' in sys.modules)"
    assert run(sys.executable, "-c", script).endswith("False")


@pytest.mark.parametrize("arguments", [[], ["inf"], ["info", "more"], ["info", "--all"]])
def test_wrong_usage(arguments):
    assert run(*MEGAWEAVE, *arguments, status=2).startswith("usage: megaweave")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_draws_no_complaint(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = subprocess.run(
            [*MEGAWEAVE, "plan", "gate"],
            env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
            stdout=pipe,
            stderr=subprocess.PIPE,
            check=False,
        )
    assert (result.returncode, result.stderr) == (1, b"")
