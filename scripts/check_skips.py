"""Usage: check_skips.py REPORT

Reads ctest's JUnit report, and lists the skipped tests and cmocka cases. In CI, fails unless each
gave a reason that begins with "machine:". tests/python/conftest.py does the same for pytest.
"""

import os
import re
import sys
from collections.abc import Iterator
from xml.etree import ElementTree

# What a cmocka case printed between its start and its skip.
SKIPPED_CASE = re.compile(r"^\[ RUN +\] (.+)\n((?:(?!\[ RUN ).*\n)*?)\[ +SKIPPED \] \1$", re.M)


def skips(report: str) -> Iterator[tuple[str, str]]:
    for test in ElementTree.parse(report).iter("testcase"):
        name, output = test.attrib["name"], test.findtext("system-out", "")
        if test.get("status") in ("notrun", "disabled"):
            yield name, output
        for case, printed in SKIPPED_CASE.findall(output):
            yield f"{name}: {case}", printed


def main(report: str) -> int:
    avoidable = 0
    for name, output in skips(report):
        reason = (output.strip().splitlines() or ["no reason given"])[-1]
        print(f"SKIPPED {name}: {reason}")
        avoidable += not reason.startswith("machine:")
    if avoidable and os.environ.get("CI") == "true":
        print(f"{avoidable} skipped for something that CI should have installed")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
