import os
from pathlib import Path

import numpy as np
import pytest

from tests.builders import saved_onnx

GRAPH = "g (float[N,4] x) => (float[N,4] y) { y = Mul(x, k) }"


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setenv("XRT_CACHE_DIR", str(tmp_path / "cache"))
    return [saved_onnx(tmp_path / f"{name}.onnx", GRAPH, k=np.float32(1.5)) for name in ("source", "other")]


def test_an_unchanged_check_comes_from_the_cache_with_its_whole_folder(check, pair):
    first, second = (check(pair[0], onnx=pair[1], no_cache=False) for _ in range(2))

    assert (first.models[0].cached, second.models[0].cached) == (False, True)
    assert second.runs == first.runs
    assert (Path(second.models[0].folder) / "model.onnx").read_bytes() == pair[1].read_bytes()


def test_a_changed_file_of_the_same_size_and_time_is_checked_again(check, pair):
    assert check(pair[0], onnx=pair[1], no_cache=False).verdict == "pass"
    before = pair[1].stat()
    saved_onnx(pair[1], GRAPH, k=np.float32(2.5))
    os.utime(pair[1], ns=(before.st_atime_ns, before.st_mtime_ns))

    assert check(pair[0], onnx=pair[1], no_cache=False).verdict == "fail"


def test_changed_external_data_is_checked_again(check, pair, tmp_path):
    import onnx

    model = onnx.load(saved_onnx(pair[0], GRAPH, k=np.full(4, 1.5, np.float32)))
    onnx.save(model, pair[1], save_as_external_data=True, location="k.data", size_threshold=0)
    assert check(pair[0], onnx=pair[1], no_cache=False).verdict == "pass"
    np.full(4, 2.5, np.float32).tofile(tmp_path / "k.data")

    assert check(pair[0], onnx=pair[1], no_cache=False).verdict == "fail"


def test_options_inputs_and_flags_are_part_of_the_key(check, pair, tmp_path, monkeypatch):
    def cached(**options):
        return check(pair[0], no_cache=False, inputs=tmp_path / "x.npy", **options).models[0].cached

    np.save(tmp_path / "x.npy", np.float32([[1, 2, 3, 4]]))
    assert [cached(), cached(), cached(seed=1)] == [False, True, False]
    np.save(tmp_path / "x.npy", np.float32([[1, 2, 3, 5]]))
    assert not cached()
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert not cached()


@pytest.mark.parametrize("victim", ["entry.json", "run/report.json", "run/model.onnx"])
def test_a_damaged_entry_is_rebuilt(check, pair, tmp_path, victim):
    check(pair[0], no_cache=False)
    next((tmp_path / "cache").glob(f"*/{victim}")).write_text("{}")

    again, third = (check(pair[0], no_cache=False) for _ in range(2))

    assert (again.verdict, again.models[0].cached, third.models[0].cached) == ("pass", False, True)
