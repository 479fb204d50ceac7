"""What xrt needs of any runtime. It runs over every one that is registered, so also over yours once it is installed."""

import numpy as np
import pytest

from tests.builders import saved_function, saved_onnx
from xrt.core import registry, targets
from xrt.core.errors import Stopped
from xrt.core.options import Options
from xrt.formats.onnx.exporting import open_file
from xrt.sources import forms
from xrt.sources.subject import TfModel
from xrt.workers.adapters import Loaded
from xrt.workers.runner import Clock
from xrt.workers.session import Session, Status

# tf:predict needs a Keras model, and a form that streams or narrows is tested in tests/deploy.
INSTALLED = [str(t) for t in targets.everything() if str(t) != "tf:predict"] + ["tract:nnef", "openvino:f32"]
WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3) / 10 - 0.5
# The ports are out of alphabetical order, and two have one type and shape.
GRAPH = """g (float[N,4] z, float[N,4] a, int32[N] n) => (float[N,3] y, int32[N] m, bool[N,4] b) {
    d = Sub(z, a) h = MatMul(d, w) y = Relu(h) m = Add(n, n) b = Greater(z, a) }"""


@pytest.fixture(scope="module")
def subjects(workers, tmp_path_factory):
    import tensorflow as tf

    def function(z, a, n):
        return {"y": tf.nn.relu(tf.matmul(z - a, WEIGHT)), "m": n + n, "b": z > a}

    folder = tmp_path_factory.mktemp("conformance")
    session = Session(Options(), workers, folder, folder, folder, Status(lambda _: None), Clock(120))
    saved = saved_function(folder / "m", function, z=[None, 4], a=[None, 4], n=([None], "int32"))
    yield {
        True: open_file(session, saved_onnx(folder / "g.onnx", GRAPH, w=WEIGHT)),
        False: TfModel(session, forms.identify(saved, False)),
    }
    session.runners.close()


@pytest.fixture(params=[*INSTALLED, "toy", "packed"])
def target(request, site):
    return targets.parse_target(request.param)


def feeds(rows):
    z, a = np.random.default_rng(rows).standard_normal((2, rows, 4)).astype(np.float32)
    return {"n": np.arange(rows, dtype=np.int32), "a": a, "z": z}


def test_outputs_come_by_name_with_their_types_at_each_size(subjects, target):
    with subjects[target.reads_onnx].runner(target) as runner:
        runner.ask(Loaded.prepare)
        for given in map(feeds, (1, 5, 2, 5)):
            results = runner.once(given, ["b", "y", "m"])

            assert [results[name].dtype for name in "ymb"] == [np.float32, np.int32, bool]
            assert np.allclose(results["y"], np.maximum((given["z"] - given["a"]) @ WEIGHT, 0), atol=1e-5)
            assert np.array_equal(results["m"], 2 * given["n"]) and np.array_equal(
                results["b"], given["z"] > given["a"]
            )
        assert runner.ask(Loaded.setup).notice is None


def test_a_cut_runs_alone(subjects, target):
    subject = subjects[target.reads_onnx]
    relu = next(node for node in subject.graph.nodes if node.op == "Relu")
    value = np.array([[-1, 0, 2]], np.float32)

    results = subject.run_part(target, {relu.inputs[0]: value}, relu.outputs, {relu.outputs[0]: value})

    assert results[relu.outputs[0]].tolist() == [[0, 0, 2]]


def test_a_refusal_is_a_result_and_the_next_call_still_works(subjects, target):
    if target.family == "opencv":
        pytest.skip("OpenCV refuses no operand's shape")
    with subjects[target.reads_onnx].runner(target) as runner:
        with pytest.raises(Stopped) as stop:
            runner.once({**feeds(2), "z": np.zeros((2, 7), np.float32)}, ["y"])

        assert stop.value.status in ("cannot-run", "crashed") and stop.value.message
        assert runner.once(feeds(2), ["y"])["y"].shape == (2, 3)


def test_each_switch_loads_and_keeps_a_right_answer(subjects, target):
    from xrt.diagnose.switches import find_switch
    from xrt.sources.subject import Tweak

    def still_right(switch):
        with subjects[target.reads_onnx].runner(target.in_mode(switch.mode), Tweak(settings=switch.settings)) as runner:
            assert runner.once(feeds(3), ["m"])["m"].tolist() == [0, 2, 4]
        return False

    assert find_switch(target, ["int8"], still_right) is None


def test_the_built_in_runtimes_are_entry_points_like_any_other():
    assert {point.name for point in registry._declared("xrt.runtimes")} >= {"tf", "ort", "tract"}
