"""A fixed list of real functions. Each expands and then behaves as its original, or is refused."""

import pytest

from . import fresh

# Each function with an expression that uses it as `f`.
STANDARD_LIBRARY = {
    "ast.literal_eval": "f('[1, {2: -3.5}]')",
    "base64.b32encode": "f(b'weave')",
    "base64.b85decode": "f(b'cV%IAWd')",
    "calendar.monthrange": "f(2024, 2)",
    "calendar.timegm": "f((2020, 3, 4, 5, 6, 7))",
    "colorsys.hls_to_rgb": "f(0.2, 0.4, 0.6)",
    "copy.deepcopy": "f([1, {2: (3, [4])}])",
    "difflib.get_close_matches": "f('appel', ['ape', 'apple'])",
    "difflib.unified_diff": "list(f(['a', 'b'], ['a', 'c']))",
    "email.utils.parseaddr": "f('A <a@example.org>')",
    "email.utils.parsedate_to_datetime": "f('Mon, 20 Nov 1995 19:12:08 -0500')",
    "fnmatch.fnmatchcase": "f('a.py', '*.p[xy]')",
    "functools.singledispatch": "f(abs)(-2)",
    "gettext.c2py": "f('n != 1')(2)",
    "glob.escape": "f('a*[b]')",
    "heapq.merge": "list(f([1, 4], [2, 3]))",
    "heapq.nsmallest": "f(2, [5, 1, 4, 2, 3])",
    "html.escape": "f('<a & b>')",
    "html.unescape": "f('&lt;&#233;&amp')",
    "inspect.cleandoc": "f('a\\n    b\\n      c')",
    "ipaddress.ip_network": "f('192.0.2.0/24')",
    "json.dumps": "f({'a': [1, None]})",
    "json.loads": "f('[1, 2.5, null]')",
    "mimetypes.guess_type": "f('a.html')",
    "posixpath.expandvars": "f('a/$NO_SUCH_VARIABLE')",
    "posixpath.relpath": "f('/a/b/c', '/a/d')",
    "pprint.pformat": "f({'a': list(range(40))})",
    "quopri.encodestring": "f(b'a=\\xe9')",
    "re.escape": "f('a.b*')",
    "re.findall": "f('a+', 'baab a')",
    "shlex.quote": "f('a b')",
    "shlex.split": "f('a \"b c\"')",
    "statistics.median": "f([3, 1, 2, 8])",
    "statistics.variance": "f([3.5, 1, 2, 8])",
    "string.capwords": "f('a b')",
    "textwrap.dedent": "f('  a\\n   b')",
    "textwrap.fill": "f('aa bb cc', 5)",
    "urllib.parse.quote": "f('a b/é')",
    "urllib.parse.urljoin": "f('a/b/c', '../d')",
    "uuid.uuid5": "f(__import__('uuid').NAMESPACE_DNS, 'a')",
}

_QWEN = "models.qwen3_moe.modeling_qwen3_moe"
_DEEPSEEK = "models.deepseek_v3.modeling_deepseek_v3"
_ATTENTION = "Namespace(num_key_value_groups=2, training=False, is_causal=True)"
_HEADS = "t(1, 2, 3, 4), t(1, 1, 3, 4), t(1, 1, 3, 4)"
_ROPE = "Qwen3MoeConfig(rope_parameters=dict(rope_type={!r}, rope_theta=1e4, factor=2.0))"
TRANSFORMERS = {
    f"{_QWEN}.rotate_half": "f(t(2, 4))",
    f"{_QWEN}.repeat_kv": "f(t(1, 2, 1, 2), 2)",
    f"{_QWEN}.apply_rotary_pos_emb": "f(t(1, 1, 2, 4), t(1, 1, 2, 4), t(1, 2, 4), t(1, 2, 4))",
    f"{_QWEN}.eager_attention_forward": f"f({_ATTENTION}, {_HEADS}, None, 0.5)",
    f"{_QWEN}.load_balancing_loss_func": "f((t(6, 4), t(6, 4)), 4)",
    f"{_DEEPSEEK}.eager_attention_forward": f"f({_ATTENTION}, {_HEADS}, None, 0.5)",
    "activations.get_activation": "f('silu')(t(3))",
    "audio_utils.mel_filter_bank": "f(9, 2, 0, 4000, 8000)",
    "image_transforms.center_to_corners_format": "f(t(2, 4))",
    "integrations.sdpa_attention.sdpa_attention_forward": f"f({_ATTENTION}, {_HEADS}, None)",
    "loss.loss_utils.ForCausalLMLoss": "f(t(1, 3, 5), torch.tensor([[1, 2, 3]]), 5)",
    "masking_utils.sliding_window_causal_mask_function": "f(2)(0, 0, *torch.tensor([3, 2]))",
    "masking_utils.prepare_padding_mask": "f(torch.ones(1, 2), 4, 0)",
    "modeling_rope_utils._compute_yarn_parameters": f"f({_ROPE.format('yarn')})",
    "modeling_rope_utils._compute_linear_scaling_rope_parameters": f"f({_ROPE.format('linear')})",
    "optimization.get_cosine_schedule_with_warmup": "f(torch.optim.SGD([t(1)]), 2, 9).state_dict()",
    "pytorch_utils.apply_chunking_to_forward": "f(lambda x: 2 * x, 2, 0, t(4))",
    "utils.generic.flatten_dict": "f({'a': {'b': 1}})",
    "utils.generic.to_py_obj": "f({'a': t(2)})",
    "utils.hub.convert_file_size_to_int": "f('2MiB')",
}
_TENSORS = """
import torch
from argparse import Namespace
from transformers import Qwen3MoeConfig
torch.set_num_threads(1)
torch.set_printoptions(precision=9)
def t(*shape): return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))
"""


@pytest.mark.parametrize(
    ("prefix", "listed", "prelude", "least"),
    [("", STANDARD_LIBRARY, "", 0.7), ("transformers.", TRANSFORMERS, _TENSORS, 0.6)],
    ids=["standard library", "transformers"],
)
@pytest.mark.real
def test_real_functions(prefix, listed, prelude, least, tmp_path):
    jobs, modules = [], []
    for path, expression in listed.items():
        module, _, name = (prefix + path).rpartition(".")
        modules.append(module)
        original = f"from {module} import {name} as f\n"
        file = f"__import__('pathlib').Path({str(tmp_path / path)!r})"
        expand = "__import__('megaweave.codegen').codegen.expand_function(f)"
        jobs += [
            (original, f"{file}.write_text('\\n'.join((*(e := {expand}).imports, e.source)))"),
            (original + prelude, expression),
            (f"exec({file}.read_text())\nf = {name}\n{prelude}", expression),
        ]
    # Importing transformers once for each job would take minutes.
    results = fresh.evaluate(jobs, preload=["megaweave.codegen", *(modules if prefix else [])])
    expanded = 0
    for number, path in enumerate(listed):
        written, original, copy = results[3 * number : 3 * number + 3]
        assert not original.startswith(("raised", "failed")), (path, original)
        if written.startswith("raised ValueError: cannot expand"):
            print(written.splitlines()[0])
            continue
        assert written.isdigit(), (path, written)
        assert copy == original, path
        expanded += 1
    print(f"{expanded} of {len(listed)} expand")
    assert expanded >= least * len(listed)
