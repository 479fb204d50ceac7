"""Files that only some inputs expose: each gets a witness, the very node, and the difference in words."""

import numpy as np
import pytest

from tests.accounting.conftest import WEIGHTS, engine
from xrt.workers.runner import OutOfTime

F, I = np.float32, np.int64  # noqa: E741
STALE_ROW = WEIGHTS["table"] * (np.arange(100) != 77)[:, None].astype(F)
BAG = "e = Gather(table, f) y = ReduceMean <keepdims = 0> (e, axis)"
HEAD = "h = MatMul(f, w) y = Tanh(h)"
CONV = "f = Conv <strides = [2], {}> (wave, kernel) y = GlobalMaxPool(f)"
MASKED = "p = Greater(ids, none) m = Cast <to = 1> (p) n = ReduceSum(m, axis) {} y = Div(one, f)"
LOOP = """y = Loop (three, "", x) <body = b (int64 i, bool go, float[] s) => (bool on, float[] t) {{
    on = Identity(go) d = Add(s, x) f = Min(d, {}) t = Neg(f) }}>"""
CONSTANTS = {"axis": I([1]), "start": I([0]), "none": I(0), "one": F(1), "half": F(0.5), "three": I(3)}


@pytest.mark.parametrize(
    ("ours", "theirs", "weights", "nodes", "text", "condition"),
    [
        (
            f"f = Slice(ids, start, a, axis) {BAG}",
            f"f = Slice(ids, start, b, axis) {BAG}",
            {"a": I([512]), "b": I([128])},
            ["f"],
            "Slice's ends is 512 in the source, 128 in the file",
            "only when `ids` is longer than 128",
        ),
        (
            "f = Slice(x, start, a, start) y = ReduceMean(f, start)",
            "f = Slice(x, start, b, start) y = ReduceMean(f, start)",
            {"a": I([1024]), "b": I([256])},
            ["f"],
            "1024 in the source, 256 in the file",
            "only when `x` has more than 256 rows",
        ),
        (
            CONV.format('auto_pad = "SAME_UPPER"'),
            CONV.format("pads = [0, 1]"),
            {},
            ["f"],
            "auto_pad is SAME_UPPER in the source",
            "when `wave` has an odd length",
        ),
        (
            'f = Clip(x, "", a) y = Sqrt(f)',
            'f = Clip(x, "", b) y = Sqrt(f)',
            {"a": F(1e6), "b": F(1e5)},
            ["f"],
            "the source clips at 1e6, the file at 1e5",
            "when all of `x` is 550000",
        ),
        (
            f"n = IsNaN(x) f = Where(n, half, x) {HEAD}",
            "h = MatMul(x, w) y = Tanh(h)",
            {},
            ["h"],
            "the source has IsNaN and Where(0.5) here, which the file lacks",
            "when `x` holds NaN",
        ),
        (MASKED.format("f = Max(n, one)"), MASKED.format("f = Identity(n)"), {}, ["f"], "Max(1)", "all of `ids` is 0"),
        (
            f"f = Mod(ids, a) {BAG}",
            f"s = Cast <to = 6> (ids) l = Cast <to = 7> (s) f = Mod(l, a) {BAG}",
            {"a": I(100)},
            ["s", "l"],
            "the file has Cast(to int32) and Cast(to int64) here",
            "`ids` holds 3000000000",
        ),
        (
            f"f = Round(x) {HEAD}",
            f"s = Add(x, half) f = Floor(s) {HEAD}",
            {},
            ["s", "f"],
            "the source computes Round, the file Add(0.5) and Floor",
            "`x` holds 0.5",
        ),
        (
            "h = MatMul(x, w) p = Sigmoid(h) f = Greater(p, a) y = Cast <to = 1> (f)",
            "h = MatMul(x, w) p = Sigmoid(h) f = Greater(p, b) y = Cast <to = 1> (f)",
            {"a": F(0.8), "b": F(0.8001)},
            ["f"],
            "the source compares with 0.8, the file with 0.8001",
            "when its operand comes to 0.80005",
        ),
        (
            "y = Gather(table, ids)",
            "y = Gather(stale, ids)",
            {"stale": STALE_ROW},
            ["y"],
            "differs in 4 of 400 values: at [77, 0]",
            "when `ids` holds 77",
        ),
        (
            "n = ReduceL2(x, axis) f = Max(n, a) y = Div(x, f)",
            "n = ReduceL2(x, axis) f = Max(n, b) y = Div(x, f)",
            {"a": F(1e-12), "b": F(1e-8)},
            ["f"],
            "the source floors at 1e-12, the file at 1e-8",
            "`x`",
        ),
        (LOOP.format("a"), LOOP.format("b"), {"a": F(500), "b": F(300)}, ["f"], "caps at 500, the file at 300", "400"),
    ],
)
def test_a_hidden_difference_gets_a_witness(hold, ours, theirs, weights, nodes, text, condition):
    found = hold(ours, theirs, **CONSTANTS, **weights)

    [place] = found.places
    assert [node.name for node in place.description.nodes] == nodes
    assert text in place.description.text and condition in place.condition
    assert found.unexplained and not hold(ours, ours, **CONSTANTS, **weights).unexplained


def test_each_of_several_faults_is_a_place_of_its_own(hold):
    body = "c = Min(x, {}) h = MatMul(c, w) r = {}(h) s = Add(r, bias) g = MatMul(s, w) {}"

    found = hold(
        body.format("a", "Relu", "t = Tanh(g) y = Neg(t)"), body.format("b", "Elu", "y = Neg(g)"), a=F(900), b=F(700)
    )

    assert {place.description.nodes[0].name for place in found.places} == {"c", "r", "g"}
    assert all(place.witness for place in found.places)


def test_a_lost_branch_is_one_fault(hold):
    rest = "m = ReduceMean(s, axis) d = Sub(s, m) y = MatMul(d, w)"

    found = hold(f"h = MatMul(x, w) r = Relu(h) s = Add(x, r) {rest}", f"s = Identity(x) {rest}", **CONSTANTS)

    assert [(place.description.nodes[0].name, place.description.lacks) for place in found.places] == [("s", True)]


def test_a_difference_that_no_input_was_found_for_is_not_cleared(hold):
    body = "t = Tanh(x) h = MatMul(t, w) f = Min(h, {}) y = Neg(f)"

    [place] = hold(body.format("a"), body.format("b"), a=F(900), b=F(700)).places

    assert place.witness is None and place.description.text == "the source caps at 900, the file at 700"


def test_running_out_of_time_leaves_the_nodes_unexplained(hold):
    def hurried(model, trials, fetches, carry=None):
        if len(trials) > 10:
            raise OutOfTime
        return engine(model, trials, fetches)

    found = hold("y = Min(x, a)", "y = Min(x, b)", runs=hurried, a=F(900), b=F(700))

    assert (found.unexplained, found.complete, found.cut_short) == (("y",), False, True)
