"""Publishing and checking a generated folder. None of this needs a model."""

import dataclasses
import json
import multiprocessing.pool
import os
from unittest import mock

import pytest

from megaweave.codegen import _folder
from megaweave.codegen._folder import Draft, problems, publish

DRAFT = Draft(
    "toy",
    "ToyModel",
    "modeling_toy",
    {"configuration": "sha256:1", "torch": "2.0"},
    {"modeling_toy.py": "a = 'é'\nb = 2\n", "modeling_toy.diff": "+a\n"},
)
NEWER = dataclasses.replace(
    DRAFT,
    inputs={"configuration": "sha256:2", "torch": "2.1"},
    files={"modeling_toy.py": "a = 3\n", "modeling_toy.diff": "+b\n"},
)


@pytest.fixture
def folder(tmp_path):
    assert publish(tmp_path / "a b é", DRAFT, force=False)
    return tmp_path / "a b é"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_matching_signature_is_reused(folder):
    before = folder.stat().st_ino, (folder / "modeling_toy.py").stat().st_mtime_ns
    assert not publish(folder, DRAFT, force=False)
    assert (folder.stat().st_ino, (folder / "modeling_toy.py").stat().st_mtime_ns) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_stale_folder_is_explained_and_replaced(folder, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(_folder, "_RENAME_EXCHANGE", -1)
    (folder / "notes.txt").write_text("mine")
    assert problems(folder, NEWER) == [
        f"{folder} is stale: the configuration has changed",
        f"{folder} is stale: torch was 2.0 and is now 2.1",
    ]
    assert publish(folder, NEWER, force=False)
    assert problems(folder, NEWER) == []
    assert (folder / "notes.txt").read_text() == "mine"
    assert os.listdir(folder.parent) == [folder.name]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("modeling_toy.py", "2", "5", "modeling_toy.py was edited"),
        ("modeling_toy.diff", "a", "c", "modeling_toy.diff was edited"),
        ("megaweave.json", "2.0", "2.1", "megaweave.json was edited"),
        ("megaweave.json", "}", "", "megaweave.json is damaged"),
        ("megaweave.json", '"format": 1', '"format": 2', "has format 2; this version reads 1"),
    ],
)
def test_an_edit_is_never_overwritten_unasked(folder, name, old, new, message):
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    before = contents(folder)
    assert message in problems(folder, DRAFT)[0]
    for draft in (DRAFT, NEWER):
        with pytest.raises(ValueError, match=f"{message}.*--force"):
            publish(folder, draft, force=False)
    assert contents(folder) == before
    assert publish(folder, DRAFT, force=True)
    assert problems(folder, DRAFT) == []


def test_a_checkout_on_windows_is_no_edit(folder):
    metadata = folder / "megaweave.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()), sort_keys=True, indent="\t"))
    for path in folder.iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert problems(folder, DRAFT) == []


def test_a_missing_file_is_written_again(folder):
    (folder / "modeling_toy.diff").unlink()
    assert problems(folder, DRAFT) == [f"{folder}/modeling_toy.diff is missing"]
    assert publish(folder, DRAFT, force=False)
    assert problems(folder, DRAFT) == []


def test_other_folders_are_left_alone(tmp_path, monkeypatch):
    (tmp_path / "modeling_toy.py").write_text("mine")
    with pytest.raises(ValueError, match="not a generated folder"):
        publish(tmp_path, DRAFT, force=False)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="run this from outside it"):
        publish(tmp_path, DRAFT, force=True)
    assert contents(tmp_path) == {"modeling_toy.py": b"mine"}


def test_a_failed_write_changes_nothing(folder):
    before = contents(folder)
    full = mock.patch("os.fsync", side_effect=[None, OSError("disk full")])
    with full, pytest.raises(OSError, match="disk full"):
        publish(folder, NEWER, force=False)
    assert contents(folder) == before
    assert os.listdir(folder.parent) == [folder.name]


def test_of_many_writers_one_writes(tmp_path):
    # Each opens the lock for itself, so threads contend as processes do.
    with multiprocessing.pool.ThreadPool(8) as pool:
        for draft in (DRAFT, NEWER):
            wrote = pool.starmap(publish, [(tmp_path / "new/out", draft, False)] * 8, chunksize=1)
            assert sum(wrote) == 1
            assert problems(tmp_path / "new/out", draft) == []
    assert os.listdir(tmp_path / "new") == ["out"]


def test_without_swaps_a_second_writer_loses_nobodys_file(folder, monkeypatch):
    (folder / "notes.txt").write_text("mine")
    monkeypatch.setattr(_folder, "_RENAME_EXCHANGE", -1)
    monkeypatch.setattr(_folder.fcntl, "flock", mock.Mock(side_effect=OSError))
    overtakers = [lambda: publish(folder, NEWER, force=False)]

    def overtaken(move):
        def moved(source, target):
            move(source, target)
            if overtakers:
                overtakers.pop()()

        return moved

    for name in ("rename", "replace"):
        monkeypatch.setattr(type(folder), name, overtaken(getattr(type(folder), name)))
    publish(folder, NEWER, force=False)
    assert not overtakers
    assert problems(folder, NEWER) == []
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("megaweave.json", lambda path: path.write_text("[" * 100000), "is damaged"),
        ("megaweave.json", lambda path: os.truncate(path, 1 << 40), "is too large"),
        ("modeling_toy.py", lambda path: os.truncate(path, 1 << 40), "is too large"),
        ("modeling_toy.py", lambda path: (path.unlink(), os.mkfifo(path)), "is not a regular file"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(folder, name, spoil, words):
    spoil(folder / name)
    [problem] = problems(folder, DRAFT)
    assert f"{name} {words}" in problem
