"""A cause must be true of the two graphs, also where another converter or a reordering blurs the picture."""

import numpy as np
import pytest

from tests.accounting.conftest import graph_file

F, I = np.float32, np.int64  # noqa: E741
POSITIONS = """s = Shape(ids) n = Gather(s, second) r = Range(none, n, second) p = Cast <to = 1> (r)
    u = Unsqueeze(p, axis) f = Mul(u, {}) sine = Sin(f) cosine = Cos(f) e = Gather(table, ids)
    g = Mul(e, sine) h = Mul(e, cosine) k = MatMul(g, w) y = Add(k, h)"""
CONSTANTS = {"axis": I([1]), "second": I(1), "none": I(0), "one": F(1), "half": F(0.5)}


def causes(found):
    return [([node.name for node in place.description.nodes], place.description.text) for place in found.places]


def test_wrong_positions_are_one_fault_however_many_nodes_read_them(hold):
    rates = {"a": F([1, 0.1, 0.01, 0.001]), "b": F([1, 0.2, 0.04, 0.008])}

    [(nodes, text)] = causes(hold(POSITIONS.format("a"), POSITIONS.format("b"), **CONSTANTS, **rates))

    assert nodes == ["f"] and "the source multiplies by [1, 0.1, 0.01, 0.001]" in text


def test_one_wrong_node_is_found_among_another_converters_own(hold):
    ours = "f = Equal(x, a) y = Where(f, half, x)"
    theirs = "f = Equal(x, {}) m = Cast <to = 1> (f) n = Sub(one, m) p = Mul(m, half) q = Mul(n, x) y = Add(p, q)"
    weights = {**CONSTANTS, "a": F(-999), "b": F(-9999)}

    assert causes(hold(ours, theirs.format("b"), **weights)) == [
        (["f"], "the source compares with -999, the file with -9999")
    ]
    assert not hold(ours, theirs.format("a"), **weights).unexplained


@pytest.mark.parametrize(
    ("ours", "theirs", "nodes", "text"),
    [
        (
            "h = MatMul(x, w) t = Tanh(h) g = MatMul(t, w) f = Mul(g, x) y = Add(f, t)",
            "h = MatMul(x, w) t = Tanh(h) g = MatMul(t, w) f = Mul(g, t) y = Add(f, t)",
            ["f"],
            "Mul reads t, which the source's does not",
        ),
        (
            "h = MatMul(x, w) s = Add(h, x) r = Relu(s) y = MatMul(r, w)",
            "h = MatMul(x, w) r = Relu(h) s = Add(r, x) y = MatMul(s, w)",
            ["r", "s"],
            "the source runs Add and Relu, the file Relu and Add",
        ),
    ],
)
def test_rewired_nodes_are_called_neither_lost_nor_added(hold, ours, theirs, nodes, text):
    assert causes(hold(ours, theirs)) == [(nodes, text)]


def test_an_attribute_that_only_a_later_opset_has_is_no_cause(hold, tmp_path):
    rest = "t = Tanh({}) y = Add(t, {})"
    ours = graph_file(tmp_path / "a.onnx", "p, q = Split <axis = 1, num_outputs = 2> (x) " + rest.format("p", "q"))
    theirs = graph_file(tmp_path / "b.onnx", "p, q = Split <axis = 1> (x) " + rest.format("q", "p"), opset=13)

    found = causes(hold(ours, theirs))

    assert found and not any("num_outputs" in text for _, text in found)


def test_timestamps_that_are_narrowed_too_early_get_a_witness(hold):
    wide = "a = Cast <to = 11> (ids) b = ReduceMin(a, axis)"

    found = hold(
        f"{wide} d = Sub(a, b) y = Cast <to = 1> (d)",
        f"{wide} p = Cast <to = 1> (a) q = Cast <to = 1> (b) y = Sub(p, q)",
        **CONSTANTS,
    )

    assert [place.witness is not None for place in found.places] == [True]


def test_a_very_long_mean_may_be_summed_in_another_order(hold):
    padded, sizes = "c = Pad(wave, pads, tenth)", {"pads": I([0, 0, 0, 0, 0, 100_000]), "tenth": F(0.1), **CONSTANTS}
    ours = f"{padded} t = Transpose <perm = [0, 2, 1]> (c) y = ReduceMean <keepdims = 0> (t, axis)"

    assert not hold(ours, f"{padded} p = GlobalAveragePool(c) y = Flatten(p)", **sizes).unexplained


def test_a_lost_block_is_not_taken_for_other_weights_in_the_next(hold):
    def block(x, w, y):
        return f"{y}1 = MatMul({x}, {w}) {y}2 = Tanh({y}1) {y}3 = Neg({y}2) {y} = Add({x}, {y}3)"

    other = np.random.default_rng(1).standard_normal((4, 4), F)
    whole, short = f"{block('x', 'w', 'h')} {block('h', 'v', 'y')}", f"h = Identity(x) {block('h', 'v', 'y')}"

    assert causes(hold(whole, short, v=other)) == [
        (["h"], "the source has MatMul, Tanh, Neg and Add here, which the file lacks")
    ]
