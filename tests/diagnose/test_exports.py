"""Faults of the file: who, where, why, and a repro that passes once the fault is mended."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import xrt
from scripts import faults, zoo
from tests.builders import export_of, saved_keras, saved_onnx
from tests.conftest import EXAMPLES
from xrt.diagnose.scripts import NO_RESULT

# The repro must not lean on xrt, so importing it is made to fail.
WITHOUT_XRT = (
    "import runpy, sys; sys.modules['xrt'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def run_repro(report, *arguments, index=0):
    script = Path(report.models[0].folder) / report.findings[index].repro
    done = subprocess.run([sys.executable, "-I", "-c", WITHOUT_XRT, script, *arguments, "--child"], capture_output=True)
    return 3 if done.returncode in NO_RESULT else int(done.returncode != 0)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, workers):
    folder, made = tmp_path_factory.mktemp("zoo"), {}

    def get(name):
        if name not in made:
            source = zoo.save(name, folder / f"{name}.keras")
            report = xrt.check(source, workers=workers, out=folder / name, no_cache=True)
            assert report.verdict == "pass"
            made[name] = source, export_of(report)
        return made[name]

    return get


def plant(export, path, *wanted):
    """Each fault is a kind, and which of the nodes that it applies to."""
    model, nodes = onnx.load(export), []
    for kind, position in wanted:
        nodes.append([node for node in faults.data_nodes(model) if faults.plant(model, kind, node)][position])
        model = faults.plant(model, kind, nodes[-1])
    onnx.save(model, path)
    return nodes


@pytest.mark.parametrize(
    ("name", "kind", "position", "cause"),
    [
        ("resnet", "pads", 1, "pads"),
        ("resnet", "other_activation", 1, "the source computes Relu, the file LeakyRelu"),
        ("resnet", "weight_rounded", 2, "differs in"),
        ("resnet", "weight_transposed", 1, "is transposed in the file"),
        ("transformer", "epsilon", 1, "1e-5"),
        ("transformer", "axis", 0, "Softmax's axis is"),
        ("transformer", "mask", -1, "operands"),
        ("gru", "lost_activation", 0, "the source has Relu here"),
    ],
)
def test_a_planted_fault_is_located_and_explained(check, exported, tmp_path, name, kind, position, cause):
    source, export = exported(name)
    [node] = plant(export, tmp_path / "broken.onnx", (kind, position))

    report = check(source, onnx=tmp_path / "broken.onnx")

    finding = report.findings[0]
    assert {f.culprit for f in report.findings if f.severity == "error"} == {"export"}
    assert faults.distance(onnx.load(tmp_path / "broken.onnx"), node, set(finding.nodes)) == 0
    assert cause in finding.why and finding.layer and finding.evidence["cure"]["whole"]
    assert len(onnx.load(Path(report.models[0].folder) / "repro" / "model.onnx").graph.node) <= 5
    assert (run_repro(report), run_repro(report, export)) == (1, 0)


def test_two_faults_are_both_reported(check, exported, tmp_path):
    source, export = exported("resnet")
    nodes = plant(export, tmp_path / "broken.onnx", ("other_activation", 0), ("pads", -1))

    report = check(source, onnx=tmp_path / "broken.onnx")

    assert [finding.nodes for finding in report.findings if finding.severity == "error"] == [(node,) for node in nodes]
    assert run_repro(report, index=1) == 1


def test_one_onnx_file_against_another_with_no_names_in_common(check, exported, tmp_path):
    _, export = exported("resnet")
    [node] = plant(export, tmp_path / "broken.onnx", ("other_op", 0))
    onnx.save(onnx.compose.add_prefix(onnx.load(tmp_path / "broken.onnx"), "p_"), tmp_path / "broken.onnx")

    report = check(export, onnx=tmp_path / "broken.onnx")

    assert (report.findings[0].culprit, report.findings[0].nodes) == ("export", (f"p_{node}",))
    assert "Paired x = p_x" in report.findings[-1].message


def test_a_fault_inside_a_branch(check, tmp_path):
    def branching(path, op):
        text = f"""g (float[2,4] x) => (float[2,4] y) {{
            total = ReduceSum <keepdims = 0> (x)
            up = Greater(total, zero)
            y = If (up) <then_branch = a () => (float[2,4] p) {{ e = Mul(x, k)
                                                                 t = {op}(e)
                                                                 p = Add(t, k) }},
                         else_branch = b () => (float[2,4] q) {{ q = Neg(x) }}> }}"""
        return saved_onnx(path, text, zero=np.float32(0), k=np.float32([0.5, 1.5, -1, 2]))

    report = check(branching(tmp_path / "a.onnx", "Tanh"), onnx=branching(tmp_path / "b.onnx", "Softsign"))

    assert report.findings[0].nodes == ("t",)
    assert report.findings[0].why == (
        "the source computes Tanh, the file Softsign; putting the source's nodes here restores agreement"
    )


def test_a_fault_inside_a_loop(check, tmp_path):
    from keras import layers

    source = saved_keras(tmp_path / "m.keras", lambda x: layers.Dense(2)(layers.LSTM(4, activation="relu")(x)), (5, 3))
    export = export_of(check(source, on=["ort"]))
    [node] = plant(export, tmp_path / "broken.onnx", ("other_activation", 0))

    report = check(source, onnx=tmp_path / "broken.onnx")

    assert node not in {top.name for top in onnx.load(export).graph.node}
    assert [(f.nodes, f.layer) for f in report.findings if f.severity == "error"] == [((node,), "lstm")]


def test_another_training_is_called_stale(check, tmp_path):
    from keras import layers

    def mlp(x):
        return layers.Dense(1, "sigmoid")(layers.Dense(16, "relu")(x))

    old, new = (saved_keras(tmp_path / f"{seed}.keras", mlp, (8,), seed=seed) for seed in (1, 2))

    report = check(new, onnx=export_of(check(old, on=["ort"])))

    assert [(f.kind, f.culprit) for f in report.findings] == [("weights", "export")]
    assert "stale" in report.findings[0].message and (Path(report.models[0].folder) / "fresh.onnx").exists()


def test_dropped_state_fails_with_stock_and_passes_with_xrts_export(check, tmp_path):
    import tensorflow as tf
    import tf_keras

    x = tf_keras.Input(batch_shape=(1, 3, 4), name="x")
    tf.saved_model.save(tf_keras.Model(x, tf_keras.layers.GRU(5, stateful=True, unroll=True)(x)), str(tmp_path / "m"))

    stock = check(tmp_path / "m", stock=True)

    assert (stock.findings[0].kind, stock.findings[0].culprit, stock.findings[0].ops) == (
        "state",
        "export",
        ("AssignVariableOp",),
    )
    assert (run_repro(stock), run_repro(stock, Path(stock.models[0].folder) / "fresh.onnx")) == (1, 0)
    assert check(tmp_path / "m").verdict == "pass"


def test_an_attribute_that_one_runtime_ignores_does_not_make_the_other_guilty(check, exported, tmp_path):
    source, export = exported("lstm")
    model = onnx.load(export)
    lstm = next(node for node in model.graph.node if node.op_type == "LSTM")
    faults.Site(model, lstm.name, None).set_attribute("activations", ["Sigmoid", "Relu", "Relu"])
    onnx.save(model, tmp_path / "broken.onnx")

    report = check(source, onnx=tmp_path / "broken.onnx")

    assert (report.findings[0].culprit, report.findings[0].nodes, report.findings[0].targets) == (
        "export",
        (lstm.name,),
        ("ort",),
    )


def test_a_diagnosis_that_breaks_or_runs_out_of_time_keeps_the_verdict(check, monkeypatch):
    options = {"onnx": EXAMPLES / "sigmoid_mlp_broken.onnx", "on": ["ort"]}
    hurried = check(EXAMPLES / "sigmoid_mlp", diagnosis_time=0, **options)
    monkeypatch.setattr("xrt.diagnose.differences.located", None)

    with pytest.raises(TypeError):  # under test, a bug in xrt is never swallowed
        check(EXAMPLES / "sigmoid_mlp", **options)
    monkeypatch.delenv("XRT_RAISE_BUGS")
    broken = check(EXAMPLES / "sigmoid_mlp", **options)

    for report, said in ((hurried, "--diagnosis-time"), (broken, "diagnosis.log")):
        assert (report.verdict, report.findings[0].kind, report.findings[0].culprit) == ("fail", "mismatch", "unknown")
        assert said in " ".join(report.unchecked)


def test_a_rounded_weight_that_barely_shows_is_one_fault(check, exported, tmp_path):
    source, export = exported("vision_transformer")
    model = onnx.load(export)
    node = next(name for name in faults.data_nodes(model) if name.endswith("key/MatMul"))
    site = faults.Site(model, node, np.random.default_rng(0))
    slot, weight = site.weight()
    site.set_constant(slot, weight.astype(np.float16).astype(np.float32))
    onnx.save(model, tmp_path / "broken.onnx")

    report = check(source, onnx=tmp_path / "broken.onnx")

    assert [(f.kind, f.nodes) for f in report.findings if f.severity == "error"] == [("weights", (node,))]
