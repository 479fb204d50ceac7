"""Accounting within a check: witnesses become errors, the rest warnings, and the report counts the nodes."""

import numpy as np
import pytest

from tests.builders import export_of, saved_function, saved_onnx
from tests.diagnose.test_exports import run_repro
from xrt.render import terminal

F = np.float32


def capped(path, top, before="Identity"):
    text = f"g (float[N,4] x) => (float[N,4] y) {{ t = {before}(x) h = MatMul(t, w) f = Min(h, top) y = Neg(f) }}"
    return saved_onnx(path, text, w=np.random.default_rng(0).standard_normal((4, 4), F), top=F(top))


def problems(report):
    return [finding for finding in report.findings if finding.severity != "note"]


@pytest.fixture(scope="module")
def cut_at(tmp_path_factory):
    import tensorflow as tf

    folder, table = tmp_path_factory.mktemp("text"), np.random.default_rng(0).standard_normal((100, 8), F)

    def save(length):
        def bag(ids):
            with tf.name_scope("trim"):
                ids = ids[:, :length]
            return {"y": tf.reduce_mean(tf.gather(table, ids), 1)}

        return saved_function(folder / str(length), bag, ids=([None, None], "int64"))

    return {length: save(length) for length in (128, 512)}


def test_text_cut_short_fails_at_the_very_node_and_its_twin_passes(check, cut_at):
    own, stale = check(cut_at[512], on=["ort"]), check(cut_at[128], on=["ort"])

    report, twin = (check(cut_at[512], onnx=export_of(each), on=["ort"]) for each in (stale, own))

    [finding] = problems(report)
    assert (finding.severity, finding.culprit, finding.nodes) == ("error", "export", ("trim/strided_slice",))
    assert finding.message.endswith("It shows only when `ids` is longer than 128.")
    assert finding.why.startswith("Slice's ends[1] is 512 in the source, 128 in the file")
    assert report.models[0].accounted.unexplained == finding.nodes
    assert (run_repro(report), run_repro(report, export_of(own))) == (1, 0)
    for healthy in (own, twin):
        accounted = healthy.models[0].accounted
        assert not problems(healthy) and accounted.identical + accounted.tested == accounted.nodes == 3
    assert "3 nodes: 3 identical, 0 tested alone, 0 unexplained" in terminal.render(twin).plain


def test_a_difference_with_no_witness_is_a_warning(check, tmp_path):
    ours, theirs = capped(tmp_path / "a.onnx", 900, "Tanh"), capped(tmp_path / "b.onnx", 700, "Tanh")

    report = check(ours, onnx=theirs, on=["ort"])

    [finding] = problems(report)
    assert (report.verdict, finding.kind, finding.nodes) == ("pass", "unexplained", ("f",))
    assert finding.why == "the source caps at 900, the file at 700"
    assert check(ours, onnx=theirs, on=["ort"], strict=True).verdict == "fail"


def test_only_the_users_inputs_run_but_the_difference_is_still_told(check, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).standard_normal((8, 4), F))
    ours, theirs = capped(tmp_path / "a.onnx", 900), capped(tmp_path / "b.onnx", 700)

    report = check(ours, onnx=theirs, on=["ort"], inputs=tmp_path / "x.npz", only_inputs=True)

    assert [(f.severity, f.kind) for f in problems(report)] == [("warning", "unexplained")]
    assert not any("witness" in name for name in report.models[0].cases)


def test_a_state_that_is_carried_but_updated_wrongly(check, tmp_path):
    def counter(path, top):
        text = """g (float[1,4] x, float[1,1] n) => (float[1,4] y, float[1,1] next) {
            next = Add(n, one) f = Min(next, top) y = Mul(x, f) }"""
        return saved_onnx(path, text, one=F(1), top=F(top))

    ours, theirs = counter(tmp_path / "a.onnx", 80), counter(tmp_path / "b.onnx", 40)

    report = check(ours, onnx=theirs, on=["ort"], state={"next": "n"}, value={"n": 0})

    [finding] = problems(report)
    assert (finding.kind, finding.nodes, finding.evidence["condition"]) == ("mismatch", ("f",), "by call 41")


def test_a_file_alone_has_nothing_to_be_held_against(check, tmp_path):
    assert check(capped(tmp_path / "a.onnx", 900), on=["ort"]).models[0].accounted is None
