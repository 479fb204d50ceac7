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


def test_a_fault_that_an_unrolled_loop_repeats_is_one_finding(check, tmp_path):
    def steps(path, rate):
        body = " ".join(f"t{n} = Tanh(s{n}) m{n} = Mul(t{n}, rate) s{n + 1} = Add(s{n}, m{n})" for n in range(3))
        return saved_onnx(path, f"g (float[N,4] s0) => (float[N,4] s3) {{ {body} }}", rate=F(rate))

    [finding] = problems(check(steps(tmp_path / "a.onnx", 0.2), onnx=steps(tmp_path / "b.onnx", 0.1), on=["ort"]))

    assert finding.nodes == ("m0", "m1", "m2")


def test_a_changed_grid_is_not_called_a_stale_training(check, tmp_path):
    def boxes(path, anchors):
        text = "g (float[N,3,2] x) => (float[N,3,2] y) { y = Mul(x, anchors) }"
        return saved_onnx(path, text, anchors=F(anchors))

    ours = boxes(tmp_path / "a.onnx", [[10.5, 13.5], [16.5, 30.5], [30.5, 26.5]])
    theirs = boxes(tmp_path / "b.onnx", [[33.5, 2.5], [9.25, 7.5], [1.5, 41.5]])

    [finding] = problems(check(ours, onnx=theirs, on=["ort"]))

    assert finding.code == "wrong-node"


def test_an_output_that_varies_only_after_the_first_call_is_not_constant(check, tmp_path):
    text = """g (float[1,4] x, float[1,4] last) => (float[1,4] y, float[1,4] next) {
        next = Identity(x) h = Mul(x, last) y = Tanh(h) }"""

    report = check(saved_onnx(tmp_path / "a.onnx", text), state={"next": "last"}, value={"last": 0})

    assert report.verdict == "pass" and not problems(report)


def test_a_mended_op_is_named_as_the_source_has_it(check, tmp_path):
    source = saved_function(tmp_path / "model", lambda ids: {"y": ids % 7}, ids=([None], "int64"))
    text = "g (int64[N] ids) => (int64[N] y) { q = Div(ids, seven) p = Mul(q, seven) y = Sub(ids, p) }"

    [finding] = problems(check(source, onnx=saved_onnx(tmp_path / "b.onnx", text, seven=np.int64(7)), on=["ort"]))

    assert "the source's FloorMod" in finding.message and finding.layer is None
