"""What all Python tests share.

A skip's reason begins with "machine:" if no installation could make the test run, as without the
right to make network namespaces. In CI, every other skip is a failure.
"""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).resolve().parents[2]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Ranks and other subprocesses import what the tests import.
    paths = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # A job in a shell's background begins by ignoring Ctrl-C, and so would all that it starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def checkout():
    return ROOT


@pytest.fixture(scope="session")
def build_dir():
    """The CMake build that `make native` made, with mwrun in bin/."""
    return Path(os.environ.get("MW_BUILD_DIR", ROOT / "build" / "main"))


def fail_if_avoidably_skipped(report):
    if os.environ.get("CI") != "true" or not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if not reason.startswith("machine:"):
        report.outcome = "failed"
        report.longrepr = f"Skipped for something that CI should have installed: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_avoidably_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_avoidably_skipped((yield))
