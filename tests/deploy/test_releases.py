"""Pinned releases and scans, on real wheels from the package index."""

import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from keras import layers

import xrt
from tests.builders import saved_keras, saved_onnx
from xrt.core.errors import Stopped
from xrt.core.extension import Releases
from xrt.core.targets import parse_target
from xrt.readers.locks import versions_in
from xrt.render import view
from xrt.workers import environments

ONE_MINUS = "g (float[2,8,32] x) => (float[2,8,32] y) { y = Sub(one, x) }"
PADDED = """g (float[1,2,6,6] x) => (float[1,2,3,3] y) {
    p = Pad(x, pads) y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(p) }"""


@pytest.fixture(scope="module")
def index():
    try:
        environments.available(parse_target("tract").runtime.releases)
    except Stopped as stop:
        pytest.skip(stop.message)


@pytest.fixture
def one_minus(tmp_path):
    return saved_onnx(tmp_path / "m.onnx", ONE_MINUS, one=np.float32(1))


def test_a_scan_finds_the_span_and_its_repro_tells_the_releases_apart(index, check, one_minus):
    report = check(one_minus, on="tract>=0.21.7,<=0.21.11")

    (finding,) = report.findings
    assert [run.agrees for run in report.runs] == [True, False, False, False, True]
    assert (finding.culprit, finding.ops, finding.targets[0]) == ("tract", ("Sub",), "tract==0.21.8")
    assert "wrong in 0.21.8 to 0.21.10" in finding.message and "use tract 0.21.11" in finding.next
    assert "tract 0.21.8 to 0.21.10" in view.screen(report)
    pythons = {**environments.kept(parse_target("tract").runtime.releases), "own": sys.executable}
    script = Path(report.models[0].folder, finding.repro)
    assert [subprocess.run([pythons[v], script]).returncode for v in ("0.21.9", "0.21.11", "own")] == [1, 0, 0]


def test_the_releases_between_two_pins_are_not_said_to_be_wrong(index, check, one_minus):
    report = check(one_minus, on=["tract==0.21.8", "tract==0.21.10"])

    assert "wrong in 0.21.8 and 0.21.10" in report.findings[0].message and " to 0.21" not in view.screen(report)


def test_an_optimiser_of_one_release_is_named_on_generated_inputs(index, check, tmp_path):
    model = saved_onnx(tmp_path / "m.onnx", PADDED, pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]))

    wrong, right = (check(model, on=f"ort=={version}") for version in ("1.23.2", "1.15.1"))

    assert (wrong.findings[0].culprit, right.verdict) == ("onnxruntime", "pass")
    assert "Pad_Fusion" in wrong.findings[0].next
    assert "onnxruntime 1.23.2" in Path(wrong.models[0].folder, "repro", "bug-report.md").read_text()


def test_the_oldest_releases_take_an_export_and_give_every_type(index, check, tmp_path):
    import keras

    def outputs(x):
        scores = layers.Dense(3)(x)
        return [scores, keras.ops.cast(keras.ops.argmax(scores, -1), "int64"), scores > 0]

    report = check(saved_keras(tmp_path / "m.keras", outputs, (4,)), on=["tract==0.19.15", "ort==1.15.1"])

    assert (report.verdict, [run.agrees for run in report.runs]) == ("pass", [True, True])


@pytest.mark.parametrize(
    ("target", "said"), [("tract==0.22.0", "nearest are 0.21.19 and 0.22.1"), ("ort==1.9", "from 1.15; the nearest is")]
)
def test_a_release_with_no_wheel_is_absent_and_never_replaced(index, check, one_minus, target, said):
    report = check(one_minus, on=target)

    assert (report.verdict, [(run.target, run.status) for run in report.runs]) == ("inconclusive", [(target, "absent")])
    assert said in report.runs[0].detail


def test_a_lock_file_pins_a_check_and_its_replay(index, check, cli, one_minus, tmp_path):
    (tmp_path / "Cargo.lock").write_text('version = 4\n[[package]]\nname = "tract-onnx"\nversion = "0.21.9"\n')

    report = check(one_minus, versions_from=tmp_path / "Cargo.lock", diagnosis_time=0)
    again = json.loads(cli("replay", report.models[0].folder, "--json", "-", "--diagnosis-time", 0).stdout)

    assert {run.target: run.agrees for run in report.runs} == {"ort": True, "tract==0.21.9": False}
    assert {run["target"]: run["agrees"] for run in again["runs"]} == {"ort": True, "tract==0.21.9": False}


@pytest.fixture
def local_index(tmp_path, monkeypatch):
    """pip's own settings name a folder of two wheels, and no index."""
    (wheels := tmp_path / "wheels").mkdir()
    for name, version in (("toy", "1.0"), ("toy", "1.1"), ("numpy", "2.0"), ("onnx", "1.0"), ("ml_dtypes", "1.0")):
        with zipfile.ZipFile(wheels / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(f"{name}.py", f"VERSION = {version!r}")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    for name, value in {"PIP_FIND_LINKS": wheels, "PIP_NO_INDEX": 1, "XRT_CACHE_DIR": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))


def test_two_installs_at_once_give_one_whole_environment_from_the_users_index(local_index):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(environments.install, [Releases("toy")] * 2, ["1.0"] * 2)

    assert first == second and environments.available(Releases("toy")) == ["1.0", "1.1"]
    assert subprocess.check_output([first, "-c", "import toy; print(toy.VERSION)"], text=True) == "1.0\n"
    assert environments.listing() == ["toy==1.0"]


def test_doctor_clears_environments_and_nothing_else(local_index, cli):
    home = Path(environments.install(Releases("toy"), "1.1")).parents[2]
    (home / "mine==1").mkdir()

    assert cli("doctor", "--clear").stdout == "Deleted 1 environment.\n"
    assert environments.listing() == [] and (home / "mine==1").exists()


def test_with_no_index_a_release_is_absent_and_a_plain_check_asks_for_none(local_index, check, one_minus):
    assert check(one_minus).verdict == "pass" and not environments.root().exists()
    assert check(one_minus, on="tract==0.21.13").runs[0].status == "absent"


@pytest.mark.parametrize(
    ("text", "pins"),
    [
        ("numpy\r\nONNXRuntime_GPU == 1.17.3 \\\r\n  --hash=sha256:0 # pinned\r\n", {"ort": ["==1.17.3"]}),
        ("\ufeffonnxruntime>=1.17\nonnxruntime<1.19\n-e .\ntract\n", {"ort": [">=1.17,<1.19"]}),
        ('tract==0.20.7; python_version < "3"\ntract==0.21.13; python_version >= "3"', {"tract": ["==0.21.13"]}),
        ("-r other.txt", {"tract": ["==0.22.1"]}),
        ('[[packages]]\nname = "onnxruntime"\nversion = "1.20.1"\n', {"ort": ["==1.20.1"]}),
        ('{"default": {"tract": {"version": "==0.23.3"}}}', {"tract": ["==0.23.3"]}),
    ],
)
def test_lock_files_as_people_have_them(tmp_path, text, pins):
    (tmp_path / "other.txt").write_text("tract==0.22.1\n-r lock")
    (tmp_path / "lock").write_text(text, encoding="utf-8", newline="")

    assert versions_in(tmp_path / "lock") == pins


@pytest.mark.parametrize(
    ("text", "said"), [("numpy==2", "none of"), ("tract=0.21", "no released version"), ("{", "damaged")]
)
def test_a_lock_file_that_pins_nothing_is_misuse(tmp_path, text, said):
    (tmp_path / "lock").write_text(text)

    with pytest.raises(xrt.UsageError, match=said):
        versions_in(tmp_path / "lock")


@pytest.mark.parametrize(("text", "said"), [("tract=0.21", "is no version"), ("tf==2.16", "--python")])
def test_a_misspelt_version_says_how_to_write_it(text, said):
    with pytest.raises(xrt.UsageError, match=said):
        parse_target(text)
