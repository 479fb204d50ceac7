"""Nothing is said to be proved that a run can break. Each false proof has a true twin."""

import numpy as np
import pytest

from tests.builders import saved_function, saved_onnx


@pytest.fixture
def standings(check, tmp_path):
    def run(body, opset=18, shape="N,4", result="N,4", weights=None, **options):
        text = f"g (float[{shape}] x) => (float[{result}] y) {{ {body} }}"
        report = check(saved_onnx(tmp_path / "m.onnx", text, opset, **weights or {}), on=["ort"], **options)
        return {invariant.text: invariant for invariant in report.models[0].invariants}, report

    return run


def proved(found):
    return {text for text, invariant in found.items() if invariant.standing == "proved"}


@pytest.mark.parametrize(("low", "verdict", "standing"), [(0, "fail", "violated"), (-9, "pass", "proved")])
def test_a_far_bound_does_not_loosen_the_near_one(standings, low, verdict, standing):
    found, report = standings("t = Tanh(x) y = Mul(t, k)", weights={"k": np.float32(9)}, expect={"y": (low, 1e7)})

    assert (report.verdict, found[f"in [{low}, 1e+07]"].standing) == (verdict, standing)


def test_a_large_scale_still_has_room_for_its_own_rounding(standings):
    found, report = standings("t = Sigmoid(x) y = Mul(t, k)", weights={"k": np.float32(1e7)}, expect={"y": (0, 1e7)})

    assert (report.verdict, proved(found)) == ("pass", {"in [0, 1e+07]"})


def test_mean_takes_all_its_operands(standings):
    found, _ = standings("s = Sigmoid(x) t = Tanh(x) y = Mean(s, t)")

    assert proved(found) == {"in [-0.5, 1]"}


@pytest.mark.parametrize(("opset", "axis", "sums"), [(11, "", False), (11, "<axis = 2>", True), (13, "", True)])
def test_softmax_flattens_before_opset_13(standings, opset, axis, sums):
    found, _ = standings(f"y = Softmax {axis} (x)", opset, "N,3,4", "N,3,4")

    assert ("rows sum to 1" in found, "rows sum to 1" in proved(found)) == (sums, sums)


def test_a_norm_has_its_p_and_fails_on_a_row_of_zeros(standings):
    assert "rows have norm 1" not in standings("y = LpNormalization <p = 1> (x)")[0]

    x = np.float32([[0, 0, 0, 0], [1, 2, 3, 4], [4, -1, 2, 0]])
    norm = standings("y = LpNormalization(x)", inputs=[{"x": x}], only_inputs=True)[0]["rows have norm 1"]
    assert (norm.standing, norm.exceptions) == ("tested", 1)


def test_resize_extrapolates(standings):
    body = """s = Sigmoid(x) y = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize",
        extrapolation_value = 7.0> (s, roi, "", sizes)"""
    weights = {"roi": np.float32([0, 0, -1, -1, 1, 1, 2, 2]), "sizes": np.int64([1, 1, 6, 6])}

    assert proved(standings(body, 18, "1,1,4,4", "1,1,6,6", weights)[0]) == {"in [0, 7]"}


def test_a_softmax_cast_to_integers_has_no_sum(standings):
    found, _ = standings("s = Softmax(x) i = Cast <to = 6> (s) y = Cast <to = 1> (i)")

    assert "rows sum to 1" not in proved(found)


def test_a_maximum_over_a_selection_has_no_lower_bound(check, tmp_path):
    import tensorflow as tf

    def best(x):
        return {"some": tf.reduce_max(tf.boolean_mask(tf.sigmoid(x), x > 1)), "every": tf.reduce_max(tf.sigmoid(x))}

    report = check(saved_function(tmp_path / "m", best, x=[8]), on=["ort"])

    claims = {(i.output, i.text) for i in report.models[0].invariants if i.standing == "proved"}
    assert claims == {("some", "in [-inf, 1]"), ("every", "in [0, 1]")}


def test_what_the_reference_breaks_is_not_proved(standings):
    """A NaN that arises inside can come out as any number, which no range foresees."""
    body = "r = Sqrt(x) c = Min(r, k) i = Cast <to = 6> (c) y = Cast <to = 1> (i)"
    found, _ = standings(body, weights={"k": np.float32(3)})

    assert found["in [0, 3]"].standing == "tested" and found["in [0, 3]"].exceptions
