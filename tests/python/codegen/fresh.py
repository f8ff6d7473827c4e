"""Evaluates expressions, each in an interpreter that has seen none of the others.

As a script, it reads jobs from standard input and forks once for each, which costs far less than
starting Python again.
"""

import importlib
import json
import os
import subprocess
import sys
import traceback


def _outcome(code, expression):
    namespace = {"__name__": "fresh"}
    exec(code, namespace)
    try:
        return repr(eval(expression, namespace))
    except Exception as error:
        return f"raised {type(error).__name__}: {error}"


def evaluate(jobs, path=(), preload=()):
    """For each (code, expression), the expression's repr after the code has run as a module."""
    request = json.dumps({"jobs": jobs, "path": list(map(str, path)), "preload": preload})
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})['serve']()"]
    done = subprocess.run(command, input=request, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def serve():
    request = json.load(sys.stdin)
    sys.path[:0] = request["path"]
    for name in request["preload"]:
        importlib.import_module(name)
    for job in request["jobs"]:
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            outcome = _outcome(*job)
        except BaseException:
            outcome = "failed to import: " + traceback.format_exc()
        print(json.dumps(outcome), flush=True)
        os._exit(0)
