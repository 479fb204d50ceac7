import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import ROOT
from xrt import UsageError
from xrt.storage.digests import digest
from xrt.storage.folder import RunFolder, write_npz


def write_run(path, text, entries=("model.onnx", "report.json"), keep=()):
    with RunFolder(path, keep) as folder:
        for entry in entries:
            (folder.staging / entry).write_text(text)
        folder.commit()


def contents(path):
    return {p.name: p.read_text() for p in path.iterdir() if p.name not in (".xrt-lock", "manifest.json")}


def test_a_run_replaces_all_of_the_last_and_nothing_of_the_users(tmp_path):
    write_run(tmp_path, "old", ["model.onnx", "fresh.onnx"])
    (tmp_path / "notes.txt").write_text("mine")

    write_run(tmp_path, "new")

    assert contents(tmp_path) == {"model.onnx": "new", "report.json": "new", "notes.txt": "mine"}


@pytest.mark.parametrize("name", ["model.onnx", "manifest.json", "logs"])
def test_a_foreign_folder_is_never_cleared(tmp_path, name):
    (tmp_path / name).write_text('{"entries": ["model.onnx"]}')

    with pytest.raises(UsageError, match="was not made by xrt"):
        write_run(tmp_path, "new")
    assert [p.name for p in tmp_path.iterdir()] == [name]


def test_a_damaged_manifest_cannot_reach_outside_the_folder(tmp_path):
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "run").mkdir()
    entries = ["../precious", "..", "", ".", str(tmp_path / "precious"), "a\0b"]
    (tmp_path / "run" / "up").symlink_to(tmp_path)
    files = dict.fromkeys([*entries, "up/precious"], digest(tmp_path / "precious"))

    for listing in ({"entries": entries}, {"files": files}):
        (tmp_path / "run" / "manifest.json").write_text(json.dumps({"xrt_format": 1, **listing}))
        write_run(tmp_path / "run", "new", ["fresh.onnx" if "files" in listing else "other"])

    assert (tmp_path / "precious").read_text() == "mine"


def test_an_input_inside_the_folder_outlives_the_run(tmp_path):
    write_run(tmp_path, "old", ["model.onnx", "fresh.onnx"])

    write_run(tmp_path, "new", keep=[tmp_path / "fresh.onnx"])

    assert contents(tmp_path)["fresh.onnx"] == "old"


def test_a_folder_inside_the_model_is_refused(tmp_path):
    with pytest.raises(UsageError, match="must not change"):
        RunFolder(tmp_path / "run", [tmp_path])


def test_an_interrupted_run_leaves_the_previous_one_and_no_empty_folder(tmp_path):
    write_run(tmp_path / "used", "old")

    for path in (tmp_path / "used", tmp_path / "new" / "deep"):
        with pytest.raises(KeyboardInterrupt), RunFolder(path) as folder:
            (folder.staging / "model.onnx").write_text("new")
            raise KeyboardInterrupt

    assert contents(tmp_path / "used") == {"model.onnx": "old", "report.json": "old"}
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("failing", range(6))
def test_a_disk_that_fills_during_the_swap_leaves_the_previous_run(tmp_path, monkeypatch, failing):
    write_run(tmp_path, "old")
    rename, count = Path.rename, iter(range(99))

    def full(path, target):
        if next(count) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", full)
    with pytest.raises(OSError, match="No space"):
        write_run(tmp_path, "new", ["model.onnx", "io.npz"])

    assert contents(tmp_path) == {"model.onnx": "old", "report.json": "old"}


KILLED_IN_THE_SWAP = """
import itertools, os, pathlib, sys
from xrt.storage.folder import RunFolder
rename, count = pathlib.Path.rename, itertools.count()
pathlib.Path.rename = lambda *paths: os.kill(os.getpid(), 9) if next(count) == 4 else rename(*paths)
folder = RunFolder(pathlib.Path(sys.argv[1]))
for name in ("model.onnx", "io.npz"):
    (folder.staging / name).write_text("new")
folder.commit()
"""


def test_a_swap_that_was_killed_is_undone_by_the_next_run(tmp_path):
    write_run(tmp_path, "old")
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_THE_SWAP, tmp_path], env={**os.environ, "PYTHONPATH": ROOT}
    )
    assert killed.returncode == -signal.SIGKILL

    RunFolder(tmp_path).close()

    assert contents(tmp_path) == {"model.onnx": "old", "report.json": "old"}


def test_a_file_put_there_after_a_killed_swap_stays(tmp_path):
    write_run(tmp_path, "old")
    subprocess.run([sys.executable, "-c", KILLED_IN_THE_SWAP, tmp_path], env={**os.environ, "PYTHONPATH": ROOT})
    for name in ("model.onnx", "io.npz"):
        (tmp_path / name).write_text("mine")

    with pytest.raises(UsageError):
        RunFolder(tmp_path)

    assert contents(tmp_path) == {"model.onnx": "mine", "io.npz": "mine", "report.json": "old"}


def test_a_file_edited_during_a_run_stays(tmp_path):
    write_run(tmp_path, "old")

    with pytest.raises(UsageError, match="changed since"), RunFolder(tmp_path) as folder:
        (folder.staging / "model.onnx").write_text("new")
        (tmp_path / "model.onnx").write_text("mine")
        folder.commit()

    assert contents(tmp_path) == {"model.onnx": "mine", "report.json": "old"}


def test_two_runs_in_one_folder_do_not_mix(tmp_path):
    with RunFolder(tmp_path) as slow:
        (slow.staging / "model.onnx").write_text("slow")
        write_run(tmp_path, "quick", ["model.onnx", "fresh.onnx"])
        (slow.staging / "report.json").write_text("slow")
        slow.commit()

    assert contents(tmp_path) == {"model.onnx": "slow", "report.json": "slow"}


def test_io_npz_takes_any_name_and_needs_no_pickle(tmp_path):
    write_npz(tmp_path / "io.npz", {"file": np.array([b"a", b"bc"], object), "scope/y:0": np.float32([1.5])})

    with np.load(tmp_path / "io.npz", allow_pickle=False) as arrays:
        assert {name: arrays[name].tolist() for name in arrays} == {"file": [b"a", b"bc"], "scope/y:0": [1.5]}
