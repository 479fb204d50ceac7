"""Quantised files: is it this model, does each runtime compute it, and what does it cost."""

import json
import platform
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import xrt
from scripts import faults, quantised
from scripts.quantisers import FAULTS, MODES, static
from tests.builders import export_of, saved_function, saved_onnx
from xrt.commands.handover.run import hand_over
from xrt.render import html, view


@pytest.fixture(scope="module")
def cnn(workers, tmp_path_factory):
    return quantised.prepared("cnn", tmp_path_factory.mktemp("cnn"), workers)


@pytest.fixture
def made(cnn, tmp_path):
    def make(quantiser=MODES["qdq-reduced"], file=cnn[1], rows=cnn[2]):
        quantiser(file, tmp_path / "q.onnx", rows)
        return tmp_path / "q.onnx"

    return make


@pytest.fixture
def held(cnn, check):
    def run(path, **options):
        return check(cnn[0], onnx=path, **{"inputs": [cnn[2]], "only_inputs": True, "on": "ort", **options})

    return run


def codes(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


@pytest.mark.parametrize(
    "mode", ["qdq-uint8", "qdq-reduced", "qdq-int16", "operator", "dynamic-uint8", "blocks", "float16"]
)
def test_each_form_is_this_model_and_its_cost_is_the_plain_one(mode, cnn, made, held):
    path = made(MODES[mode])

    report = held(path, max_drop=0.1)

    found = report.models[0].quantisation
    assert (report.verdict, codes(report), report.models[0].accounted.unexplained) == ("pass", [], ())
    assert found.weights[0] == found.weights[1] > 0 and sum(layer.share for layer in found.layers) == pytest.approx(1)
    assert found.losses[0].drop == quantised.plain_loss(cnn[1], path, cnn[2])
    assert found.precision in view.screen(report).replace("\n            ", " ") and "Loss by layer" in html.render(
        report
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_at_its_node(fault, made, held):
    planted = FAULTS[fault](path := made())

    report = held(path)

    assert (report.verdict, report.findings[0].culprit) == ("fail", "export")
    assert set(report.findings[0].nodes) & set(planted) and all(run.agrees for run in report.runs)


@pytest.mark.parametrize("mode", ["qdq-reduced", "dynamic-uint8", "float16"])
def test_a_wrong_op_is_found_under_the_quantisation(mode, cnn, made, held, tmp_path):
    model = onnx.load(cnn[1])
    relu = next(node.name for node in model.graph.node if node.op_type == "Relu")
    onnx.save(faults.plant(model, "lost_activation", relu), tmp_path / "wrong.onnx")

    report = held(made(MODES[mode], tmp_path / "wrong.onnx"), max_drop=1)

    assert (report.verdict, report.findings[0].culprit) == ("fail", "export") and {"Relu", "Relu6"} & {
        *report.findings[0].ops
    }


def test_a_calibration_on_another_scale_names_the_input_and_both_ranges(cnn, made, held):
    report = held(made(rows={"x": cnn[2]["x"] / 50}))

    first = report.findings[0]
    assert (first.code, first.ops) == ("too-costly", ("QuantizeLinear",))
    assert first.evidence["reached"] == pytest.approx([cnn[2]["x"].min(), cnn[2]["x"].max()])
    assert first.evidence["calibrated"][1] == pytest.approx(cnn[2]["x"].max() / 50, rel=0.02)
    assert "with ranges taken from your rows" in first.next


def test_the_nodes_to_exclude_meet_the_limit_when_it_is_quantised_again(made, held):
    options = {"activation_type": "QUInt8", "weight_type": "QInt4"}
    report = held(made(static(**options)))
    excluded = report.findings[0].evidence["nodes_to_exclude"]

    again = held(made(static(**options, nodes_to_exclude=excluded)))

    assert codes(report) == ["too-costly"] and len(excluded) < 5
    # onnxruntime may quantise an excluded node again as it loads the file, which the second check then names.
    promised = re.search(r"\d+ of 256 decisions change", report.findings[0].next)[0]
    said = again.models[0].headline if again.verdict == "pass" else again.findings[0].effect.partition("without it")[2]
    assert promised in said and set(codes(again)) <= {"lossy-by-design"}


def test_a_runtime_that_gets_one_op_wrong_is_blamed_and_its_way_round_works(made, held):
    report = held(made(), on=["ort", "tract"])
    first = report.findings[0]

    assert (first.code, first.culprit, first.ops[0], report.runs[0].agrees) == (
        "wrong-levels",
        "tract",
        "Softmax",
        True,
    )
    assert subprocess.run([sys.executable, f"{report.models[0].folder}/{first.repro}"]).returncode == 1
    options = {"per_channel": True, "reduce_range": True, "nodes_to_exclude": first.evidence["nodes_to_exclude"]}
    assert held(made(static(**options)), on=["ort", "tract"]).verdict == "pass"


def test_without_the_users_data_or_a_source_the_cost_is_not_known(cnn, made, check):
    path = made()

    generated, alone = check(cnn[0], onnx=path, on="ort"), check(path, on="ort")

    assert (generated.verdict, codes(generated), alone.verdict, codes(alone)) == ("pass", ["cost-unknown"], "pass", [])
    assert generated.models[0].quantisation.limit is None and "int8" in alone.models[0].headline


@pytest.mark.parametrize("form", ["npy", "one-hot", "lines", "table", "json"])
def test_labels_give_both_accuracies_from_any_file(form, cnn, made, held, tmp_path):
    import keras

    labels = np.array(keras.models.load_model(cnn[0])(cnn[2]["x"])).argmax(-1)
    labels[:64] = (labels[:64] + 1) % 5
    path = tmp_path / {"lines": "l.txt", "table": "l.csv", "json": "l.json"}.get(form, "l.npy")
    texts = {"lines": "\n".join(map(str, labels)), "json": json.dumps(labels.tolist())}
    texts["table"] = "id;Label\r\n" + "".join(f"r{row};{label}\r\n" for row, label in enumerate(labels))
    path.write_text(texts[form]) if form in texts else np.save(path, labels if form == "npy" else np.eye(5)[labels])

    found = held(made(), labels=path, max_drop=0.05).models[0].quantisation

    loss = found.losses[0]
    assert (found.source_accuracy, loss.measure, loss.drop) == (0.75, "accuracy", 0.75 - loss.accuracy)
    assert loss.interval[0] < loss.drop < loss.interval[1] < 0.05


def test_labels_that_do_not_fit_the_rows_are_misuse(made, held, tmp_path):
    np.save(tmp_path / "l.npy", np.zeros(7))

    with pytest.raises(xrt.UsageError, match=r"7 values .* 256 rows"):
        held(made(), labels=tmp_path / "l.npy")


def test_a_quantised_run_replays_and_is_handed_over(made, held, cli, workers, tmp_path):
    report = held(made(), only_inputs=False)

    again, strict = (cli("replay", report.models[0].folder, "--json", "-", "--max-drop", drop) for drop in (0.05, 0))
    hand_over(report.models[0].folder, tmp_path / "out", workers)
    FAULTS["weight-zero-point"](tmp_path / "out" / "model.onnx")

    loss = report.models[0].quantisation.losses[0]
    assert (again.returncode, strict.returncode) == (0, int(loss.drop > 0))
    assert json.loads(again.stdout)["models"][0]["quantisation"]["losses"][0]["changed"] == loss.changed
    assert subprocess.run([sys.executable, tmp_path / "out" / "verify.py"]).returncode == 1


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("valgrind"), reason="valgrind hides VNNI on x86")
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_predicted_saturation_is_what_a_processor_without_vnni_gives(form, cnn, made, workers, tmp_path):
    from xrt.core.cases import Case
    from xrt.core.options import Options
    from xrt.formats.onnx.exporting import open_file
    from xrt.formats.onnx.quantised.simulator import Setting
    from xrt.formats.paired import Paired
    from xrt.judge.quantised.simulation import Simulation
    from xrt.workers.runner import Clock
    from xrt.workers.session import Session, Status

    path, case = made(static(quant_format=form, activation_type="QUInt8", per_channel=True)), Case("rows", (cnn[2],))
    np.savez(tmp_path / "x.npz", **cnn[2])
    code = "import numpy as n, onnxruntime as o; s = o.InferenceSession('q.onnx', providers=['CPUExecutionProvider'])\n"
    code += "n.save('y.npy', s.run(None, dict(n.load('x.npz')))[0])"
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", code], cwd=tmp_path, check=True)
    file = open_file(
        Session(Options(), workers, tmp_path, tmp_path, tmp_path, Status(lambda _: None), Clock(120)), path
    )
    simulation = Simulation.of(Paired.of(file, file, {}))

    exact, predicted = (simulation.run([case], Setting(saturating=on))[case]["output_0"] for on in (False, True))

    errors = [np.abs(np.load(tmp_path / "y.npy") - each).mean() for each in (exact, predicted)]
    assert errors[0] > 1e-3 and errors[1] < errors[0] / 5  # rounding ties alone leave about 8e-4


def test_saturation_is_a_warning_on_any_processor_and_reduce_range_ends_it(made, held):
    options = {"per_channel": True, "activation_type": "QUInt8", "quant_format": "QOperator"}

    full, reduced = (held(made(static(**options, reduce_range=on)), max_drop=0.2) for on in (False, True))

    assert codes(full) in (["lossy-by-design"], ["saturates-elsewhere"]) and "reduce_range" in full.findings[0].next
    assert (full.verdict, reduced.verdict, codes(reduced)) == ("pass", "pass", [])


def test_a_quantisation_aware_source_keeps_integer_weights_and_its_ties_are_no_fault(check, tmp_path):
    import tensorflow as tf

    quantise, rng = tf.quantization.fake_quant_with_min_max_vars, np.random.default_rng(0)
    kernels = rng.normal(0, 0.3, (3, 3, 3, 4, 4)).astype(np.float32)
    kernels[:, 0, 0, 0, 0] = 4

    def network(x):
        h = quantise(tf.cast(x, tf.float32) / 127.5 - 1, -1.0, 1.0)  # every pixel is at a tie
        for kernel in kernels:
            h = quantise(
                tf.nn.relu6(tf.nn.conv2d(h, quantise(kernel, kernel.min(), 4.0, narrow_range=True), 1, "SAME")), 0, 6
            )
        return {"y": h}

    model = saved_function(tmp_path / "m", network, x=([1, 12, 12, 4], "uint8"))
    own, stock = check(model), check(model, stock=True, on="ort")

    assert (own.verdict, codes(own)) == ("pass", []) and "next-level" in [finding.code for finding in own.findings]
    assert (
        sum(
            t.data_type == onnx.TensorProto.UINT8 and len(t.dims) == 4
            for t in onnx.load(export_of(own)).graph.initializer
        )
        == 3
    )
    assert any(f.kind == "precision" and "WeightBiasQuantization" in f.next for f in stock.findings)


def test_integer_products_count_as_layers_that_were_used(made, check):
    done, total = check(made(MODES["dynamic-uint8"]), on="ort").models[0].coverage.counts["weighted layers"]

    assert done == total > 0


def test_a_channel_too_faint_for_float16_is_no_fault(check, tmp_path):
    """The converter raises each weight to float16's smallest number, as it does in MiniLM's layer norms."""
    gain = np.float32([1, -2, 0.5, 1e-8] * 2)
    source = saved_onnx(tmp_path / "m.onnx", "g (float[N,8] x) => (float[N,8] y) { y = Mul(x, gain) }", gain=gain)
    MODES["float16"](source, tmp_path / "half.onnx", {})
    rows = {"x": np.random.default_rng(0).normal(0, 20, (32, 8)).astype(np.float32)}

    assert check(source, onnx=tmp_path / "half.onnx", inputs=rows, only_inputs=True, on="ort").verdict == "pass"
