"""`dump diff` says that runs agree only if it has compared all of them."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from diagnostics.runs import LAYER, dump_rank
from megaweave import MegaMoeExperts
from megaweave.diagnostics import dumper
from megaweave.diagnostics.dumper import DumpConfig
from support import ranks

SAMPLE = Path(__file__).parent / "samples" / "v1" / "good"
X = torch.eye(4)[[0, 1, 2, 3, 0, 1]] + torch.eye(4)[[3, 2, 1, 0, 1, 2]]
IDS = torch.zeros(6, 1, dtype=torch.long)


@pytest.fixture
def dump(tmp_path):
    """Its two experts are alike."""
    module, weights = MegaMoeExperts(4, 3, 2, 1), (torch.ones(2, 6, 4), torch.ones(2, 4, 3))

    def run(x=X, ids=IDS, calls=1, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        with dumper.dump(DumpConfig(folder, **options)), contextlib.suppress(ValueError):
            for _ in range(calls):
                module(x, ids, torch.ones(6, 1), weights)
        return folder

    return run


@pytest.mark.parametrize("level", ["kernel", "task"])
@pytest.mark.parametrize("other", [X.flip(0), X.flip(1), X[[1, 0, 2, 3, 4, 5]]])
def test_checksums_tell_where_values_are(dump, command, level, other):
    capped = dump(level=level, max_tensor_bytes=1)
    assert "The dumps agree" in command("dump", "diff", capped, dump(level=level))
    said = command("dump", "diff", capped, dump(other, level=level, max_tensor_bytes=1), status=1)
    assert '"x"' in said
    assert "the checksums differ" in said


def test_checksums_do_not_depend_on_the_ranks(tmp_path, command):
    one, two = (DumpConfig(tmp_path / name, max_tensor_bytes=1) for name in "12")
    dump_rank(0, 1, one, LAYER, LAYER.inputs())
    ranks.run(2, dump_rank, two, LAYER, LAYER.inputs())
    assert "The dumps agree" in command("dump", "diff", one.folder, two.folder)


def test_a_zeros_sign_counts_and_ids_get_no_tolerance(dump, command):
    words = "dump", "diff", dump()
    negative = dump(torch.where(X == 0, -0.0, X))
    assert "0.0 in A (rank 0), -0.0 in B" in command(*words, negative, status=1)
    assert "The dumps agree" in command(*words, negative, "--atol=1e-9")
    assert 'input "ids"' in command(*words, dump(ids=IDS + 1), "--atol=2", status=1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"calls": 2}, "launches in B only: 1"),
        ({"tensors": "x"}, "tensors in one dump only"),
    ],
)
def test_what_one_dump_lacks_leaves_it_undecided(dump, command, options, words):
    said = command("dump", "diff", dump(), dump(**options), status=3)
    assert words in said
    assert "agree" not in said


def test_a_failure_is_no_agreement(dump, command):
    failed = dump(ids=IDS + 9, tensors="x")
    assert "failed in B only" in command("dump", "diff", dump(tensors="x"), failed, status=1)
    assert "failed launches: 1" in command("dump", "diff", failed, failed, status=3)


def test_a_checksum_of_version_1_can_only_show_a_difference(tmp_path, command):
    path = shutil.copytree(SAMPLE, tmp_path / "capped") / "rank0-window0" / "manifest.json"
    manifest = json.loads(path.read_text())
    x = manifest["launches"][0]["tensors"][0]
    del x["key"]
    path.write_text(json.dumps(manifest))
    assert "The dumps agree" in command("dump", "diff", SAMPLE, SAMPLE)
    assert "over the size cap: 1" in command("dump", "diff", SAMPLE, path, status=3)
    x["checksum"] = "1"
    path.write_text(json.dumps(manifest))
    assert "the checksums differ" in command("dump", "diff", SAMPLE, path, status=1)
