"""Large tensors are judged in blocks, with the same results, and memory is planned before it is used."""

import dataclasses

import numpy as np
import pytest

import xrt
from tests.builders import saved_onnx
from xrt.cases.spread import spreads
from xrt.core import spill
from xrt.judge import noise
from xrt.judge.compare import cosine, deviation
from xrt.judge.invariants import Invariant, violation
from xrt.workers import memory, wire

RNG = np.random.default_rng(0)
WANTED = RNG.standard_normal((5, 300, 101), np.float32)


def spoilt(*changes):
    array = WANTED.copy()
    for index, value in changes:
        array[index] = value
    return array


@pytest.mark.parametrize(
    "actual",
    [WANTED, spoilt(((4, 299, 100), 9)), spoilt(((0, 0, 0), 5), ((3, 7, 7), 50)), spoilt(((2, 1, 1), np.nan))],
    ids=["equal", "last", "two rows", "NaN"],
)
def test_blocks_give_what_the_whole_gives(actual, monkeypatch):
    def judged():
        found = deviation(actual, WANTED, noise.by_steps(WANTED, 16))
        broken = violation(Invariant("y", "range", "Tanh", "n", low=-8, high=8), actual, WANTED)
        return dataclasses.astuple(found), broken, cosine([(actual, WANTED)]) or 0, *spreads([actual], True)

    whole = judged()
    monkeypatch.setattr(spill, "MAPPED_FROM_BYTES", 1000)
    parts = judged()

    assert repr(parts[:2]) == repr(whole[:2])
    assert parts[2:] == pytest.approx(whole[2:], rel=1e-9)


def test_a_mapped_reply_outlives_the_next_message(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "MAPPED_FROM_BYTES", 1000)
    received = []
    for array in (WANTED, -WANTED):
        with wire.create(tmp_path / "reply") as file:
            message = wire.encode({"y": array}, file)
        with (tmp_path / "reply").open("rb") as file:
            received.append(wire.decode(message, file)["y"])
        spill.release()

    assert np.array_equal(received[0], WANTED) and np.array_equal(received[1], -WANTED)


@pytest.mark.parametrize(("op", "verdict"), [("Tanh", "pass"), ("Sigmoid", "fail")])
def test_a_whole_check_works_on_mapped_tensors(check, tmp_path, monkeypatch, op, verdict):
    monkeypatch.setattr(spill, "MAPPED_FROM_BYTES", 2000)
    text = "g (float[N,600] x) => (float[N,600] y) {{ e = Exp(x)  h = Sin(e)  y = {}(h) }}".format
    source, file = saved_onnx(tmp_path / "a.onnx", text("Tanh")), saved_onnx(tmp_path / "b.onnx", text(op))

    report = check(source, onnx=file, range={"x": (-2, 2)})

    assert report.verdict == verdict and all(op in finding.ops for finding in report.findings[:1] if verdict == "fail")


WIDE = "g (float[N,1000,1] x) => (float[N,1000] y) <int64[3] s = {1, 1000, %d}, int64[1] a = {2}> {"
WIDE += " e = Expand(x, s)  y = ReduceMax <keepdims = 0> (e, a) }"


def test_what_cannot_fit_is_refused_with_the_estimate(check, tmp_path, monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, "2")

    with pytest.raises(xrt.UsageError, match=r"One row .* at least 7\.\d GiB .* limit here is 2\.0 GiB"):
        check(saved_onnx(tmp_path / "m.onnx", WIDE % 10**6, 18))


def test_batches_shrink_to_the_memory_that_there_is(check, tmp_path, monkeypatch):
    model = saved_onnx(tmp_path / "m.onnx", WIDE % 2000, 18)
    roomy = check(model, on="ort")
    monkeypatch.setenv(memory.VARIABLE, "0.3")
    tight = check(model, on="ort")

    assert roomy.verdict == tight.verdict == "pass"
    assert roomy.models[0].coverage.tried.sizes["x"][0][1] > 1 == tight.models[0].coverage.tried.sizes["x"][0][1]
    assert any("one row" in finding.message for finding in tight.findings)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/jobs/a", "jobs/memory.max"), ("4:cpu,memory:/jobs/a\n0::/", "memory/jobs/a/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, file):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")

    assert memory.limit() == 1000000
