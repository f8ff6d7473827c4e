"""Usage: convert.py LLAMA_SOURCES ARGUMENTS...

Runs llama.cpp's converter once for each further argument, which is a command line of its own.
"""

import runpy
import shlex
import sys

sources, *jobs = sys.argv[1:]
sys.path[:0] = [sources, f"{sources}/gguf-py"]

from conversion.base import TextModel  # noqa: E402

# It knows tokenizers by a checksum, and the tests' own split text as GPT-2's does.
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for job in jobs:
    sys.argv = ["convert_hf_to_gguf.py", *shlex.split(job)]
    runpy.run_path(f"{sources}/convert_hf_to_gguf.py", run_name="__main__")
