"""Loops of TensorFlow 1, named axes, long recordings, raw rows for a cut, and the advice where nothing converts."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

import xrt
from tests.builders import export_of, saved_function, saved_keras
from tests.deploy.test_handover import stateful
from tests.export.conftest import normal
from xrt.render import view

v1 = tf.compat.v1


def recurrence(x):
    steps, weight = tf.shape(x)[0], normal(3, 3) / 4
    frames, start = (
        tf.TensorArray(tf.float32, steps).unstack(x),
        (0, tf.zeros_like(x[0]), tf.TensorArray(tf.float32, steps, clear_after_read=False)),
    )

    def step(t, h, every):
        h = tf.tanh(frames.read(t) + h @ weight)
        return t + 1, h, every.write(t, h)

    _, last, every = v1.while_loop(lambda t, *_: t < steps, step, start)
    return every.stack() + last + every.read(0)


@pytest.mark.parametrize("function", [recurrence, lambda x: tf.map_fn(tf.tanh, x)])
def test_a_counted_loop_of_tensorflow_1_runs_in_both_runtimes(function, check, tmp_path):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            tf.identity(function(v1.placeholder("float32", [None, None, 3], "x")), "y")
    finally:
        v1.enable_control_flow_v2()
    (tmp_path / "m.pb").write_bytes(v1.graph_util.extract_sub_graph(graph.as_graph_def(), ["y"]).SerializeToString())

    report = check(tmp_path / "m.pb")

    assert (report.verdict, len(report.runs)) == ("pass", 3) and "recurrent" in report.mendings


@pytest.mark.parametrize("first", [None, np.ones(3, np.float32)])
def test_tf_scan_runs_on_any_length(first, check, tmp_path):
    model = saved_function(tmp_path / "m", lambda x: {"y": tf.scan(lambda a, t: tf.tanh(a + t), x, first)}, x=[None, 3])

    assert check(model, inputs=[{"x": normal(1, 3)}, {"x": normal(9, 3)}]).verdict == "pass"


def test_axes_are_one_only_where_the_source_needs_them_to_be(workers, tmp_path):
    def towers(ids, mask, items):
        users = tf.reduce_sum(tf.gather(normal(9, 4), ids) * tf.expand_dims(mask, 2), 1)
        return {"scores": tf.matmul(users, items, transpose_b=True), "masked": mask * 2}

    model = saved_function(tmp_path / "m", towers, ids=([None, None], "int32"), mask=[None, None], items=[None, 4])

    graph = onnx.load(export_of(xrt.export(model, out=tmp_path / "run", workers=workers))).graph

    names = {
        v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim]
        for v in (*graph.input, *graph.output)
    }
    assert names["ids"] == names["mask"] == names["masked"] == ["batch", "time"]
    assert (names["items"], names["scores"]) == (["items_batch", 4], ["batch", "items_batch"])


def test_a_long_recording_goes_through_the_state_and_io_npz_has_it(check, tmp_path):
    model = stateful(tmp_path / "m")

    report = check(model, inputs=[{"frames": normal(1, 53, 3)}], only_inputs=True)

    assert (report.verdict, report.models[0].coverage.tried.calls) == ("pass", 10)
    assert "last 3 frames" in report.findings[0].message and "state_0_in is not zero" in view.screen(report)
    import onnxruntime

    io, session = np.load(f"{report.models[0].folder}/io.npz"), onnxruntime.InferenceSession(export_of(report))
    (after,) = session.run(["state_0_out"], {name: io[name] for name in ("frames", "state_0_in")})
    assert np.allclose(after, io["state_0_out"], atol=1e-5)


def test_tokens_go_through_a_growing_cache_in_chunks(check, tmp_path):
    def step(ids, past):
        present = tf.concat([past, tf.gather(normal(20, 4), ids)], 1)
        return {"y": tf.reduce_mean(present, 1), "present": present}

    model = saved_function(tmp_path / "m", step, ids=([None, None], "int32"), past=[None, None, 4])
    options = {"inputs": [{"ids": np.arange(14, dtype=np.int32)[None]}], "only_inputs": True, "chunk": 2}

    report = check(model, state={"present": "past"}, **options)

    assert (report.verdict, report.models[0].coverage.tried.calls, report.runs[-1].notice) == ("pass", 7, None)
    with pytest.raises(xrt.UsageError, match="this model has none"):
        check(model, **options)


def test_the_advised_cut_is_at_the_layers_end_and_takes_raw_rows(check, tmp_path):
    x = keras.Input((1,), dtype="string", name="text")
    ids = layers.TextVectorization(vocabulary=["good", "bad"], output_sequence_length=4, name="words")(x)
    keras.Model(x, layers.Dense(1)(layers.Flatten()(layers.Embedding(4, 8, name="table")(ids)))).save(
        tmp_path / "m.keras"
    )
    (tmp_path / "rows.csv").write_text("text\ngood good\nnot bad\n")

    whole, cut = (check(tmp_path / "m.keras", inputs=tmp_path / "rows.csv", from_=at) for at in ((), "words"))

    assert "pass --from words," in whole.findings[0].next and cut.verdict == "pass"
    assert next(iter(np.load(f"{cut.models[0].folder}/io.npz").values())).tolist() == [[2, 2, 0, 0], [1, 3, 0, 0]]


def test_a_cut_without_most_of_the_weights_is_not_advised_and_says_so(check, tmp_path):
    def network(x):
        h = tf.matmul(tf.math.digamma(tf.exp(tf.matmul(x, normal(4, 20)))), normal(20, 4))
        return {"y": tf.matmul(tf.math.digamma(tf.exp(h, name="late")), normal(4, 2))}

    model = saved_function(tmp_path / "m", network, x=[None, 4])

    assert "--from" not in check(model).findings[0].next
    assert "cut-drops-weights" in [f.code for f in check(model, from_="late", on="tf:graph").findings]


def test_float64_is_named_with_the_way_out(check, tmp_path):
    model = saved_keras(tmp_path / "m.keras", layers.Conv1D(2, 3, dtype="float64"), (8, 2), "float64")

    first = check(model, on="ort").findings[0]

    assert (
        (first.culprit, first.ops[0]) == ("onnxruntime", "Conv") and "float64" in first.why and "float32" in first.next
    )


def test_cudnn_is_named_with_the_way_out(check, tmp_path):
    def recurrent(x):
        zero = tf.zeros((1, 2, 4))
        return {
            "y": tf.raw_ops.CudnnRNNV3(
                input=x, input_h=zero, input_c=zero, params=normal(144), sequence_lengths=[5, 5]
            )[0]
        }

    report = check(saved_function(tmp_path / "m", recurrent, x=[5, 2, 3]))

    assert report.verdict == "fail" and all("use_cudnn=False" in finding.next for finding in report.findings)


def test_a_refusal_names_the_limit_only_after_other_exports_were_tried(check, tmp_path):
    model = saved_function(tmp_path / "m", lambda x: {"y": tf.unique(x)[0]}, x=([None], "int32"))

    first = check(model).findings[0]

    assert "limit of tract" in first.why and "Unique, at opset 18, 17 and 12" in first.why and "--on ort" in first.next
