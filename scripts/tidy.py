"""Usage: tidy.py BUILD FILE...

Runs clang-tidy on all cores, once for each way in which BUILD compiles each file.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def tidy(build: str, file: str) -> bool:
    # GCC's tuning flags mean nothing to Clang.
    quiet = ("unknown-warning-option", "ignored-optimization-argument")
    command = ["clang-tidy-14", "--quiet", "-p", build, *(f"--extra-arg=-Wno-{w}" for w in quiet)]
    result = subprocess.run(
        [*command, file], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    print(re.sub(r"(?m)^\d+ warnings? generated\.\n", "", result.stdout), end="", flush=True)
    return result.returncode == 0


def main(build: str, *files: str) -> int:
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    compiled = {Path(command["file"]).resolve() for command in commands}
    chosen = [file for file in files if Path(file).resolve() in compiled]
    for file in sorted({*files} - {*chosen}):
        print(f"{file} is not checked: {build} does not compile it")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(lambda file: tidy(build, file), chosen))) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
