"""Running other programs from tests."""

import os
import shutil
import subprocess

import pytest


def run(*command, status=0, cwd=None, input=None, **environment):
    """The program's output, once it has exited with `status`. A variable set to None is unset."""
    merged = {**os.environ, **environment}
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        input=input,
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        check=False,
    )
    assert result.returncode == status, result.stdout
    return result.stdout.strip()


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
