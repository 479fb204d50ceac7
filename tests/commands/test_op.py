import json

import numpy as np
import pytest

from xrt import Culprit, ExitCode, Kind, Options, Status, UsageError, Verdict
from xrt.commands.op.run import compare_op

RNG = np.random.default_rng(0)
IMAGE = (2, 5, 5, 6)
GRADIENTS = """
    LRNGrad AvgPoolGrad AvgPool3DGrad BiasAddGrad Conv2DBackpropFilter Conv2DBackpropInput Conv3DBackpropInputV2
    CropAndResizeGradBoxes DepthwiseConv2dNativeBackpropFilter Dilation2DBackpropInput EluGrad FractionalAvgPoolGrad
    FusedBatchNormGradV3 LeakyReluGrad MaxPoolGrad MaxPoolGradGrad MirrorPadGrad ReluGrad ResizeBilinearGrad
    RsqrtGrad SigmoidGrad SoftplusGrad StridedSliceGrad TanhGrad
"""


@pytest.fixture
def op(workers, tmp_path):
    def run(name, attrs=None, gradient=False, **options):
        return compare_op(name, Options(**{"out": tmp_path / "run", **options}), workers, attrs, gradient)

    return run


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def lrn(image, radius=5):
    squares = [(image[..., max(0, c - radius) : c + radius + 1] ** 2).sum(-1) for c in range(image.shape[-1])]
    return image / np.sqrt(1 + np.stack(squares, -1))


def preconditions(report):
    return [
        finding.message for finding in report.findings if finding.kind is Kind.PRECONDITION and finding.inconclusive
    ]


@pytest.mark.parametrize("name", GRADIENTS.split())
def test_a_gradient_op_passes_with_no_options(op, name):
    report = op(name)

    assert report.verdict is Verdict.PASS, report.models[0].headline
    assert "matches finite differences" in report.models[0].properties[0]


def test_unrelated_operands_are_named_and_then_replaced(op, tmp_path):
    given = {name: normal(*IMAGE) for name in ("input_grads", "input_image", "output_image")}
    np.savez(tmp_path / "operands.npz", **given)

    report = op("LRNGrad", inputs=[tmp_path / "operands.npz"])

    assert report.exit_code is ExitCode.INCONCLUSIVE
    assert "output_image is not the forward output" in report.findings[0].message
    assert report.runs and all(run.agrees for run in report.runs)
    ran = np.load(tmp_path / "run" / "io.npz")
    np.testing.assert_array_equal(ran["input_grads"], given["input_grads"])
    np.testing.assert_allclose(ran["output_image"], lrn(given["input_image"]), rtol=1e-5)


def test_consistent_operands_pass_only_under_their_own_attributes(op):
    image = normal(*IMAGE)
    given = {"input_grads": normal(*IMAGE), "input_image": image, "output_image": lrn(image, radius=1)}

    assert op("LRNGrad", {"depth_radius": "1"}, inputs=[given]).verdict is Verdict.PASS
    assert preconditions(op("LRNGrad", inputs=[given]))


def test_operands_that_are_left_out_come_from_the_forward_pass(op, tmp_path):
    image = normal(*IMAGE)
    np.save(tmp_path / "image.npy", image)

    assert op("LRNGrad", inputs=[f"input_image={tmp_path / 'image.npy'}"]).verdict is Verdict.PASS
    np.testing.assert_allclose(np.load(tmp_path / "run" / "io.npz")["output_image"], lrn(image), rtol=1e-5)
    with pytest.raises(UsageError, match="means nothing without input_image"):
        op("LRNGrad", inputs=[{"output_image": image}])


def test_an_output_with_no_input_beside_it_is_held_to_the_forward_range(op):
    assert op("SigmoidGrad", inputs=[{"y": RNG.uniform(size=9), "dy": normal(9)}]).verdict is Verdict.PASS
    assert (
        "Sigmoid stays within [0, 1]"
        in preconditions(op("SigmoidGrad", inputs=[{"y": 3 + normal(9), "dy": normal(9)}]))[0]
    )
    assert op("ReluGrad", inputs=[{"gradients": normal(9), "features": normal(9)}]).verdict is Verdict.PASS


def test_a_gradient_whose_operands_are_free_runs_on_them_as_given(op, tmp_path):
    given = {"orig_input_shape": np.array([1, 4, 4, 2]), "grad": normal(1, 2, 2, 2)}

    report = op("AvgPoolGrad", {"ksize": "1,2,2,1", "strides": "[1, 2, 2, 1]", "padding": "VALID"}, inputs=[given])

    assert report.verdict is Verdict.PASS
    spread = given["grad"].repeat(2, 1).repeat(2, 2) / 4
    np.testing.assert_allclose(np.load(tmp_path / "run" / "io.npz")["output"], spread)


def test_exp_passes_where_one_float_step_is_65536(op):
    report = op("Exp", value={"x": ["25.05214", "27.186777"]})

    assert report.verdict is Verdict.PASS
    assert [run.target for run in report.runs] == ["tf:graph", "tf:eager", "tf:xla"]
    assert report.runs[0].outputs[0].high == pytest.approx(np.exp(27.186777), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "attrs", "options"),
    [
        ("Sum", {"keep_dims": "true"}, {}),
        ("AddN", {"N": "3"}, {"shape": {"inputs_0": (4, 3)}}),
        ("Tanh", {"T": "float16"}, {"range": {"x": (-2, 2)}}),
        ("TanhGrad", {"T": "float16"}, {}),
        ("Exp", {}, {"value": {"x": ["0"]}}),
        ("SelfAdjointEigV2", {}, {}),
    ],
)
def test_ops_take_attributes_lists_and_types(op, name, attrs, options):
    assert op(name, attrs, **options).verdict is Verdict.PASS


def test_an_ops_whole_gradient_can_be_compared(op):
    report = op("Softmax", gradient=True)

    assert (report.verdict, report.models[0].outputs[0].name) == (Verdict.PASS, "d_logits")


def test_an_absent_device_is_inconclusive(op):
    report = op("Exp", on=["tf:eager@GPU:7"])

    assert (report.exit_code, report.runs[0].status) == (ExitCode.INCONCLUSIVE, Status.ABSENT)
    assert "GPU:7" in report.models[0].headline


def test_a_kernel_compared_with_itself_proves_nothing(op):
    report = op("Dilation2D")

    assert (report.verdict, report.findings[0].kind) == (Verdict.INCONCLUSIVE, Kind.NO_SIGNAL)


def test_finite_differences_catch_a_gradient_that_is_one_percent_off(monkeypatch):
    from tensorflow.python.framework import ops

    from xrt.sources.tensorflow.ops import differences, operands, passes

    def judged():
        made = passes.passes(passes.call_for("LRN", {}, {}), "LRNGrad", operands.Wishes(), RNG, 2)
        return differences.compare([found for _, found in made], RNG)

    assert judged()["wrong"] == 0
    entry = ops._gradient_registry._registry["LRN"]
    right = entry["type"]
    monkeypatch.setitem(entry, "type", lambda node, grad: right(node, grad * 1.01))
    result = judged()
    assert result["wrong"] > result["judged"] / 2


@pytest.mark.parametrize(
    ("name", "attrs", "options", "message"),
    [
        ("lrn_grad", {}, {}, "Did you mean LRNGrad"),
        ("../x y", {}, {}, "no op named"),
        ("WriteFile", {}, {}, "no pure function"),
        ("RandomUniform", {}, {}, "draws random numbers"),
        ("LRN", {"radius": "2"}, {}, "It has depth_radius"),
        ("LRN", {"depth_radius": "wide"}, {}, "is no int"),
        ("LRN", {"T": "int32"}, {}, "does not take that type"),
        ("Exp", {}, {"on": ["ort"]}, "cannot run a lone TensorFlow op"),
        ("Exp", {}, {"value": {"z": ["1"]}}, "no operand of the op"),
        ("MatMul", {}, {"inputs": [{"a": np.ones((2, 3)), "b": np.ones((2, 3))}]}, "MatMul rejects these operands"),
    ],
)
def test_misuse_names_its_cause(op, tmp_path, name, attrs, options, message):
    with pytest.raises(UsageError, match=message):
        op(name, attrs, **options)
    assert not (tmp_path / "run").exists()


def test_a_plugin_with_a_wrong_kernel_is_blamed(cli, fake_device):
    done = cli("op", "Relu", "--json", "-", env={"TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(fake_device)})

    assert (done.returncode, json.loads(done.stdout)["findings"][0]["culprit"]) == (1, Culprit.PLUGIN)
