"""Faults that plain random inputs miss, converted files, and a seeded slice of the scorecard."""

import numpy as np
import onnx
import pytest
from keras import layers
from onnx import numpy_helper

from scripts import faults, planting, zoo
from tests.builders import export_of, saved_keras, saved_onnx
from tests.conftest import EXAMPLES


def first(model, op):
    return next(node.name for node in model.graph.node if node.op_type == op)


def caught_by_outputs(check, source, broken, tmp_path, **options):
    onnx.save(broken, tmp_path / "broken.onnx")
    report = check(source, onnx=tmp_path / "broken.onnx", diagnosis_time=0, **options)
    assert report.verdict == "fail"
    assert not next(run for run in report.runs if run.target == "ort").agrees
    return report


def test_one_zeroed_row_of_20000(check, tmp_path):
    def bag(x):
        return layers.Dense(2)(layers.GlobalAveragePooling1D()(layers.Embedding(20_000, 8)(x)))

    source = saved_keras(tmp_path / "m.keras", bag, (16,), "int32")
    healthy = check(source)
    model = onnx.load(export_of(healthy))
    table = next(tensor for tensor in model.graph.initializer if tensor.dims[:1] == [20_000])
    rows = numpy_helper.to_array(table).copy()
    rows[13_579] = 0
    table.CopyFrom(numpy_helper.from_array(rows, table.name))

    assert (healthy.verdict, healthy.models[0].coverage.counts["table rows"]) == ("pass", (20_000, 20_000))
    assert any("zeroed in 8 of" in f.message for f in caught_by_outputs(check, source, model, tmp_path).findings)


def test_a_lost_cap_that_only_large_inputs_reach(check, tmp_path):
    source = saved_keras(tmp_path / "m.keras", lambda x: layers.Dense(2)(layers.Dense(8, "relu6")(x * 0.002)), (6,))
    healthy = check(source)
    model = onnx.load(export_of(healthy))

    assert (healthy.verdict, healthy.models[0].coverage.untested) == ("pass", ())
    caught_by_outputs(check, source, faults.plant(model, "lost_cap", first(model, "Clip")), tmp_path)
    assert "Relu6 above 6" in check(source, range={"x": (0, 1)}).models[0].coverage.text


def test_a_mean_across_the_batch_breaks_a_property(check, tmp_path):
    source = saved_keras(tmp_path / "m.keras", lambda x: layers.GlobalAveragePooling1D()(layers.Dense(3)(x)), (5, 4))
    model = onnx.load(export_of(check(source)))
    node = next(node.name for node in model.graph.node if node.op_type in ("ReduceMean", "GlobalAveragePool"))

    report = caught_by_outputs(check, source, faults.plant(model, "batch_mean", node), tmp_path)

    assert any("rows of a batch are independent" in finding.message for finding in report.findings)


def test_a_leaky_relu_behind_a_max_over_positions(check, tmp_path):
    def pooled(ids):
        return layers.GlobalMaxPooling1D()(layers.Dense(4, "relu", use_bias=False)(layers.Embedding(200, 8)(ids)))

    source = saved_keras(tmp_path / "m.keras", pooled, (40,), "int32")
    healthy = check(source)
    model = onnx.load(export_of(healthy))

    assert healthy.verdict == "pass"
    caught_by_outputs(check, source, faults.plant(model, "other_activation", first(model, "Relu")), tmp_path)


def test_a_range_that_the_file_does_not_guarantee_is_searched(check, tmp_path):
    signature = "g (float[N,4] x) => (float[N,4] y) "
    weights = {"k": np.float32(1e-7), "low": np.float32(-1), "high": np.float32(1)}
    source = saved_onnx(
        tmp_path / "a.onnx",
        signature + "{ d = Add(x, x)\n a = Abs(d)\n s = Mul(a, k)\n y = Clip(s, low, high) }",
        **weights,
    )
    other = onnx.load(
        saved_onnx(tmp_path / "b.onnx", signature + "{ d = Add(x, x)\n a = Abs(d)\n y = Mul(a, k) }", k=weights["k"])
    )

    report = caught_by_outputs(check, source, other, tmp_path)

    assert report.findings[0].case.startswith("searched") and report.models[0].invariants[0].standing == "violated"
    within = check(source, onnx=tmp_path / "b.onnx", range={"x": (0, 255)})
    assert (within.verdict, within.models[0].invariants[0].standing) == ("pass", "proved")


@pytest.mark.parametrize("op", ["Softplus", "LogSoftmax", "Relu"])
def test_what_only_extreme_inputs_show_is_a_warning_with_its_culprit(check, tmp_path, op):
    model = saved_onnx(tmp_path / "m.onnx", f"g (float[N,4] x) => (float[N,4] y) {{ y = {op}(x) }}")

    thorough = check(model, thorough=True)

    # OpenVINO and OpenCV make 0 of a NaN in Relu as tract does, so the witnesses are split.
    finding, culprit = thorough.findings[0], "unknown" if op == "Relu" else "tract"
    assert (thorough.verdict, finding.severity, finding.culprit, finding.ops) == ("pass", "warning", culprit, (op,))
    assert "except where tract differs" in thorough.models[0].headline
    assert check(model, diagnosis_time=0).verdict == "pass"
    assert check(model, thorough=True, strict=True, diagnosis_time=0).verdict == "fail"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, workers):
    import xrt

    folder = tmp_path_factory.mktemp("classifier")
    source = saved_keras(folder / "m.keras", lambda x: layers.Dense(10)(layers.Dense(64, "relu")(x)), (32,))
    return source, export_of(xrt.export(source, workers=workers, out=folder / "run"))


def test_two_checkpoints_that_agree_on_dead_inputs_are_still_told_apart(check, tmp_path):
    def dead(x):
        return layers.Dense(3, "softmax", use_bias=False)(layers.Dense(8, use_bias=False)(layers.ReLU()(x - 1e9)))

    first_model, second = (saved_keras(tmp_path / f"{seed}.keras", dead, (4,), seed=seed) for seed in (0, 1))

    report = check(first_model, onnx=export_of(check(second, on=["ort"])), diagnosis_time=0)

    assert (report.verdict, report.findings[0].kind) == ("fail", "weights") and "stale" in report.findings[0].message


@pytest.mark.parametrize("name", ["squeeze_excite", "text_cnn", "mixer"])
def test_a_slice_of_the_scorecard(check, tmp_path, name):
    source = zoo.save(name, tmp_path / "m.keras", seed=7)
    healthy = check(source)

    planted = planting.silent_faults(healthy, 5, 7, tmp_path / "broken.onnx")
    verdicts = {fault.kind: check(source, onnx=tmp_path / "broken.onnx", diagnosis_time=0).verdict for fault in planted}

    assert healthy.verdict == "pass"
    assert list(verdicts.values()) == ["fail"] * 5, verdicts


def test_masked_positions_are_varied(check):
    assert (
        "masked positions do not matter"
        in check(EXAMPLES / "masked_transformer.keras", on=["ort"]).models[0].properties
    )


def test_a_normalisation_tells_the_scale_on_which_a_fault_shows(check, tmp_path):
    text = "g (float[N,2] x) => (float[N,2] y) {{ {} \n c = Sub(m, mean)\n z = Div(c, spread)\n y = Tanh(z) }}"
    weights = {"mean": np.float32([41290.5, 0.5]), "spread": np.float32([17000.5, 1.5]), "cap": np.float32(65504)}
    source = saved_onnx(tmp_path / "a.onnx", text.format("m = Identity(x)"), **weights)
    capped = onnx.load(saved_onnx(tmp_path / "b.onnx", text.format("m = Min(x, cap)"), **weights))

    report = caught_by_outputs(check, source, capped, tmp_path)

    assert (
        "the scale that it normalises" in report.findings[0].case
        and "normalised from" in report.models[0].inputs[0].domain
    )
    assert check(source).verdict == "pass"


def test_labels_stored_under_an_outputs_name_are_not_a_mismatch(check, tmp_path):
    model = saved_onnx(tmp_path / "m.onnx", "g (float[N,1] x) => (float[N,1] y) { y = Sigmoid(x) }")
    x = np.float32([[-1], [2]])

    labelled, stale = (check(model, inputs=[{"x": x, "y": np.float32(y)}]) for y in ([[0], [1]], [[0.3], [0.9]]))

    assert labelled.verdict == "pass" and "labels" in labelled.findings[0].message
    assert stale.verdict == "fail"
