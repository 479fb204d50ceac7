import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import xrt
from tests.builders import saved_function, saved_onnx
from tests.conftest import ROOT
from xrt import Culprit, Kind, Status, UsageError, Verdict
from xrt.commands.replay.run import replay_run
from xrt.storage import archive

RNG = np.random.default_rng(0)
W1, W2 = (RNG.normal(0, 0.5, shape).astype(np.float32) for shape in ((12, 32), (32, 3)))
MLP = """mlp (float[N, 12] x) => (float[N, 3] y) {
    a = MatMul(x, w1)  h = Relu(a)  z = MatMul(h, w2)  y = %s(z)
}"""
# The same function with its sums in another order, as another machine's kernels might add them.
REORDERED = """mlp (float[N, 12] x) => (float[N, 3] y) {
    a = MatMul(x, w1)  h = Relu(a)  z = MatMul(h, w2)  s = Sigmoid(z)  t = Add(s, one)  y = Sub(t, one)
}"""


def mlp(path, last="Sigmoid", w1=W1):
    return saved_onnx(path, MLP % last, w1=w1, w2=W2)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    import tensorflow as tf

    path = tmp_path_factory.mktemp("source") / "mlp"
    return saved_function(path, lambda x: {"y": tf.sigmoid(tf.nn.relu(x @ W1) @ W2)}, x=[None, 12])


@pytest.fixture(scope="module")
def recorded(source, workers):
    report = xrt.check(source, workers=workers, out=source.parent / "run", no_cache=True)
    assert report.verdict is Verdict.PASS
    return source.parent / "run"


@pytest.fixture
def run(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "moved")


@pytest.fixture
def replay(workers, tmp_path):
    return lambda folder, **options: replay_run(folder, workers, **{"out": tmp_path / "replayed", **options})


def rewrite(run, change):
    document = archive.load(run)
    change(document)
    archive.save(run, document)


def test_a_moved_run_passes_with_the_same_cases_and_is_left_intact(run, replay, tmp_path):
    before, then = snapshot(run), json.loads((run / "report.json").read_text())

    report = replay(run)

    assert report.verdict is Verdict.PASS
    assert [(each.target, each.status) for each in report.runs] == [("ort", Status.OK), ("tract", Status.OK)]
    assert list(report.models[0].cases) == then["models"][0]["cases"]
    assert [i.text for i in report.models[0].invariants] == [i["text"] for i in then["models"][0]["invariants"]]
    assert list(report.models[0].properties) == then["models"][0]["properties"]
    assert snapshot(run) == before
    assert json.loads((tmp_path / "replayed" / "report.json").read_text())["verdict"] == "pass"


def test_a_lost_sigmoid_fails_and_breaks_the_recorded_invariant(run, replay, tmp_path):
    report = replay(run, onnx=mlp(tmp_path / "broken.onnx", "Identity"))

    assert report.verdict is Verdict.FAIL
    assert {Kind.MISMATCH, Kind.INVARIANT} <= {finding.kind for finding in report.findings}
    assert not {Culprit.TRACT, Culprit.ONNXRUNTIME} & {finding.culprit for finding in report.findings}


def test_weights_rounded_to_half_precision_fail(run, replay, tmp_path):
    report = replay(run, onnx=mlp(tmp_path / "rounded.onnx", w1=W1.astype(np.float16).astype(np.float32)))

    assert report.verdict is Verdict.FAIL
    assert Kind.WEIGHTS in {finding.kind for finding in report.findings}


def test_other_rounding_passes_though_the_check_measured_no_noise(run, replay, tmp_path):
    rewrite(run, lambda document: document.update(allowances=[]))
    other = saved_onnx(tmp_path / "other.onnx", REORDERED, w1=W1, w2=W2, one=np.float32(1))

    assert replay(run, onnx=other).verdict is Verdict.PASS
    assert replay(run, onnx=other, rtol=16 * 2.0**-23).verdict is Verdict.FAIL


def test_the_error_of_the_stepped_file_is_not_taken_for_noise(run, replay):
    def drift(document):
        document["allowances"] = []
        for outputs in document["reference"]:
            outputs["y"] = outputs["y"] * np.float32(0.9)

    rewrite(run, drift)  # as if every kernel on this machine were wrong
    report = replay(run)

    assert report.verdict is Verdict.FAIL
    assert Culprit.EXPORT not in {finding.culprit for finding in report.findings}


def test_a_failed_check_fails_again_and_a_mended_file_passes(source, check, replay, tmp_path):
    failed = check(source, onnx=mlp(tmp_path / "broken.onnx", "Identity"), on=["ort"])
    run = failed.models[0].folder

    again = replay(run)
    assert (again.verdict, again.findings[0].message) == (Verdict.FAIL, failed.findings[0].message)
    assert "Sigmoid" in again.findings[0].ops
    mended = replay(run, onnx=mlp(tmp_path / "mended.onnx"))
    assert (mended.verdict, [each.target for each in mended.runs]) == (Verdict.PASS, ["ort"])


def test_a_file_cannot_excuse_itself_by_being_ill_conditioned(source, check, replay, tmp_path):
    failed = check(source, onnx=mlp(tmp_path / "broken.onnx", "Identity"), on=["ort"], diagnosis_time=0)
    lossy = saved_onnx(tmp_path / "lossy.onnx", REORDERED, w1=W1, w2=W2, one=np.float32(3000.5))

    assert replay(failed.models[0].folder, onnx=lossy, diagnosis_time=0).verdict is not Verdict.PASS


def test_a_replaced_export_is_checked_and_reported(run, replay):
    mlp(run / "model.onnx", "Tanh")

    report = replay(run, diagnosis_time=0)

    assert report.verdict is Verdict.FAIL
    assert any("not the file that was recorded" in finding.message for finding in report.findings)


def test_an_onnx_file_that_does_not_parse_fails(run, replay, tmp_path):
    (tmp_path / "cut.onnx").write_bytes((run / "model.onnx").read_bytes()[:500])

    report = replay(run, onnx=tmp_path / "cut.onnx")

    assert (report.verdict, report.findings[0].kind) == (Verdict.FAIL, Kind.INVALID_GRAPH)


def test_state_is_carried_between_calls(check, replay, tmp_path):
    text = "acc (float[1, 4] x, float[1, 4] s) => (float[1, 4] y) { y = %s(x, s) }"
    run = check(saved_onnx(tmp_path / "acc.onnx", text % "Add"), state={"y": "s"}).models[0].folder

    assert replay(run).verdict is Verdict.PASS
    assert replay(run, onnx=saved_onnx(tmp_path / "sub.onnx", text % "Sub"), diagnosis_time=0).verdict is Verdict.FAIL


def test_external_data_travels_and_is_checksummed(check, replay, tmp_path):
    model = onnx.load(mlp(tmp_path / "apart.onnx"))
    onnx.save(model, tmp_path / "apart.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    run = shutil.move(check(tmp_path / "apart.onnx").models[0].folder, tmp_path / "elsewhere")
    assert replay(run).verdict is Verdict.PASS

    (run / "weights.bin").write_bytes(numpy_helper.from_array(-W1).raw_data + W2.tobytes())
    assert replay(run, diagnosis_time=0).verdict is Verdict.FAIL
    (run / "weights.bin").unlink()
    with pytest.raises(UsageError, match=r"weights\.bin, which is missing"):
        replay(run)


def test_a_check_that_proved_nothing_proves_nothing_again(check, replay, tmp_path):
    constant = saved_onnx(tmp_path / "zero.onnx", "zero (float[N, 4] x) => (float[N, 4] y) { y = Sub(x, x) }")

    assert replay(check(constant).models[0].folder).verdict is Verdict.INCONCLUSIVE


def test_a_finding_that_the_check_accepted_stays_accepted(check, replay, tmp_path):
    constant = saved_onnx(tmp_path / "zero.onnx", "zero (float[N, 4] x) => (float[N, 4] y) { y = Sub(x, x) }")
    run = check(constant, accepted=[{"kind": "no-signal", "culprit": "model", "reason": "a stub"}]).models[0].folder

    report = replay(run)

    assert (report.verdict, [f.accepted for f in report.findings if f.accepted]) == (Verdict.PASS, ["a stub"])


def test_it_says_what_changed_in_the_environment(run, replay):
    rewrite(run, lambda document: document["environment"]["versions"].update(tract="0.1.0"))

    assert any("tract 0.1.0 is now 0." in finding.message for finding in replay(run).findings)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda run: flip(run / "record/tensors.bin"), "tensors.bin does not match its checksum"),
        (lambda run: (run / "record/run.json").unlink(), "run.json is missing"),
        (lambda run: (run / "record/index.json").write_text("{"), "index.json cannot be read"),
        (lambda run: (run / "record/index.json").write_text('{"format": 99}'), "newer xrt, in format 99"),
        (lambda run: (run / "model.onnx").unlink(), "model.onnx is missing"),
        (lambda run: (run / "model.onnx").write_bytes(b"\x0a\xff"), "model.onnx does not parse"),
        (lambda run: shutil.rmtree(run / "record"), "holds no recorded check"),
        (lambda run: rewrite(run, lambda document: document.pop("cases")), "record is incomplete"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_damaged_folder_is_refused_with_its_cause(run, replay, harm, message):
    harm(run)

    with pytest.raises(UsageError, match=message):
        replay(run)


def test_it_refuses_tensorflow_targets_and_writing_into_the_run(run, replay):
    with pytest.raises(UsageError, match="needs TensorFlow"):
        replay(run, on=["tf:graph"])
    with pytest.raises(UsageError, match="must not change"):
        replay(run, out=run)


def test_the_command_runs_where_tensorflow_cannot_be_imported(run, tmp_path):
    for name in ("tensorflow", "keras", "tf2onnx"):
        (tmp_path / "hidden" / name).mkdir(parents=True)
        (tmp_path / "hidden" / name / "__init__.py").write_text("import os; os._exit(99)")
    env = {"PYTHONPATH": f"{tmp_path / 'hidden'}:{ROOT}"}

    command = [sys.executable, "-m", "xrt", "replay", ".", "--json", "-", "--junit", tmp_path / "junit.xml"]
    done = subprocess.run(command, cwd=run, env=env, capture_output=True, text=True)

    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "pass"), done.stderr
    assert (tmp_path / "junit.xml").exists()
    assert (tmp_path / "moved-replay" / "report.json").exists()
