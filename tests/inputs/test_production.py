"""Wrong files that only what production sends can show. Each is caught by a generated case, and its twin passes."""

import numpy as np
import pytest
import tensorflow as tf

from tests.builders import export_of, saved_function, saved_onnx
from xrt.render.terminal import render

RNG = np.random.default_rng(0)
WEIGHTS = {
    "table": RNG.standard_normal((100, 4)).astype(np.float32),
    "mix": RNG.standard_normal((4, 1)).astype(np.float32),
    "kernel": RNG.standard_normal((2, 4, 3)).astype(np.float32),
    **{name: np.int64([size]) for name, size in {"first": 0, "second": 1, "short": 128, "long": 512}.items()},
}
ROWS = "(float[N,4] x) => (float[N,4] y)"
STEPS = "(float[N,T,4] x) => (float[N,4] y)"
IDS = "(int64[N,T] x) => (float[N,4] y)"
MEAN = "y = ReduceMean <keepdims=0> (a, second)"
EMBED = "a = Gather(table, i); " + MEAN


def number(name, value, kind="float"):
    return f"{name} = Constant <value_{kind} = {value}> ()"


# The signature, the body with a gap, what fills it in the source and in the wrong file, and the case that tells.
PAIRS = {
    "a shorter cut": (STEPS, "a = Slice(x, first, {}, second); " + MEAN, "long", "short", "of size 129"),
    "a cut that only the file has": (STEPS, "a = {}; " + MEAN, "Identity(x)", "Slice(x, first, long, second)", "513"),
    "padding for even sizes": (
        "(float[N,4,T] x) => (float[N,2,U] y)",
        "y = Conv <strides=[2], {}> (x, kernel)",
        'auto_pad="SAME_UPPER"',
        "pads=[1, 1]",
        "",
    ),
    "one input cut to the other's length": (
        "(float[N,T,4] x, float[N,U,4] z) => (float[N,4] y)",
        "n = Shape <start=1, end=2> ({}); s = Slice(x, first, n, second); a = Concat <axis=1> (s, z); " + MEAN,
        "x",
        "z",
        "uneven sizes",
    ),
    "a capped batch": (ROWS, "y = {}", "Identity(x)", "Slice(x, first, long, first)", "a large batch"),
    "ids cut to 32 bits": (
        IDS,
        "{}; " + number("n", 100, "int") + "; i = Mod(w, n); " + EMBED,
        "w = Identity(x)",
        "v = Cast <to=6> (x); w = Cast <to=7> (v)",
        "the whole range",
    ),
    "unknown ids in another row": (
        IDS,
        number("n", 99, "int") + "; k = LessOrEqual(x, n); i = Where(k, x, {}); " + EMBED,
        "second",
        "n",
        "at its edges",
    ),
    "another filling for NaN": (
        ROWS,
        "k = IsNaN(x); f = Constant <value_float={}> (); y = Where(k, f, x)",
        0.5,
        0.0,
        "NaN",
    ),
    "another sentinel": (
        ROWS,
        "s = Constant <value_float={}> (); k = Equal(x, s); " + number("z", 0.0) + "; y = Where(k, z, x)",
        -999.0,
        -9999.0,
        "edges",
    ),
    "a strict edge": (
        ROWS,
        number("e", 0.1) + "; k = {}(x, e); y = Cast <to=1> (k)",
        "GreaterOrEqual",
        "Greater",
        "edges",
    ),
    "an edge moved behind a logarithm": (
        ROWS,
        "a = Abs(x); l = Log(a); e = Constant <value_float={}> (); k = Less(l, e); y = Where(k, x, l)",
        14.0,
        14.0001,
        "edges",
    ),
    "halves rounded up": (ROWS, number("h", 0.5) + "; a = Add(x, h); y = {}", "Round(x)", "Floor(a)", "edges"),
    "a lost guard for empty rows": (
        ROWS,
        "n = ReduceL2(x, second); " + number("e", 1e-30) + "; d = {}; y = Div(x, d)",
        "Add(n, e)",
        "Identity(n)",
        "empty rows",
    ),
    "a moved threshold on a score": (
        "(float[N,4] x) => (bool[N,1] y)",
        "s = MatMul(x, mix); p = Sigmoid(s); t = Constant <value_float={}> (); y = Greater(p, t)",
        0.8,
        0.8005,
        "beside a threshold",
    ),
    "a lower cap on a score": (
        "(float[N,4] x) => (float[N,1] y)",
        "s = MatMul(x, mix); t = Constant <value_float={}> (); y = Min(s, t)",
        1e7,
        1e6,
        "past a far clamp",
    ),
    "the last of equal votes": (
        "(float[N,4] x) => (int64[N,1] y)",
        "v = Sign(x); y = ArgMax <axis=1, select_last_index={}> (v)",
        0,
        1,
        "",
    ),
}


@pytest.fixture(autouse=True)
def no_witnesses(monkeypatch):
    """The search for witnesses would find most of these too, and hide a case that is no longer generated."""
    monkeypatch.setattr("xrt.commands.check.with_witnesses", lambda standard, *_, **__: (standard, None))


def saved(path, signature, body):
    used = {name: value for name, value in WEIGHTS.items() if name in body}
    return saved_onnx(path, f"g {signature} {{ {body.replace('; ', chr(10))} }}", **used)


def complaints(report):
    return [finding.message for finding in report.findings if finding.severity != "note"]


@pytest.mark.parametrize("name", PAIRS)
def test_a_wrong_file_fails_and_its_twin_passes(check, tmp_path, name):
    signature, body, right, wrong, telling = PAIRS[name]
    source, twin = (saved(tmp_path / f"{which}.onnx", signature, body.format(right)) for which in "ab")

    failed = check(source, onnx=saved(tmp_path / "c.onnx", signature, body.format(wrong)), diagnosis_time=0)
    passed = check(source, onnx=twin)

    assert failed.verdict == "fail" and any(telling in (finding.case or "") for finding in failed.findings)
    assert (passed.verdict, complaints(passed)) == ("pass", [])


def test_a_quotient_that_a_reciprocal_rounds_is_a_tie(check, tmp_path):
    body = number("d", 7.0) + "; " + number("r", 1 / 7) + "; q = {}; c = Ceil(q); y = Cast <to=6> (c)"
    signature = "(float[N,4] x) => (int32[N,4] y)"
    source, other = (saved(tmp_path / f"{q[0]}.onnx", signature, body.format(q)) for q in ("Div(x, d)", "Mul(x, r)"))

    report = check(source, onnx=other, on=["ort"], inputs=[{"x": np.float32([[7, 21, 42, 1.5], [0, 3, 9, 30]])}])

    comparison, tried = report.runs[0].outputs[0], report.models[0].coverage.tried
    assert report.verdict == "pass" and 0 < tried.ties == comparison.unjudged / (4 * comparison.rows)
    assert "% of values left as ties" in render(report, 200).plain


def test_a_pass_names_the_longest_sequence_that_it_tried(check, tmp_path):
    report = check(saved(tmp_path / "m.onnx", STEPS, "a = Slice(x, first, long, second); " + MEAN))

    tried = report.models[0].coverage.tried
    assert (tried.sizes["x"][1:], tried.calls, tried.ties) == (((1, 1031), (4, 4)), 1, 0)
    assert "1..1031, 4]; single calls, no --state; no ties" in render(report, 200).plain


def test_the_range_that_the_user_gives_is_kept(check, tmp_path):
    signature, body, right, wrong, _ = PAIRS["another sentinel"]
    source, other = (saved(tmp_path / f"{value}.onnx", signature, body.format(value)) for value in (right, wrong))

    assert check(source, onnx=other, range={"x": (-1, 1)}).verdict == "pass"


def test_nan_is_sent_only_to_the_columns_that_are_guarded(check, tmp_path):
    def model(filling):
        return lambda x: tf.nn.relu(x[:, :3]) + tf.where(tf.math.is_nan(x[:, 3:]), filling, x[:, 3:])

    source, old = (saved_function(tmp_path / str(filling), model(filling), x=[None, 4]) for filling in (1.0, 2.0))
    healthy = check(source)

    assert (healthy.verdict, complaints(healthy)) == ("pass", [])
    assert check(source, onnx=export_of(check(old, on=["ort"])), diagnosis_time=0).verdict == "fail"


def test_a_state_runs_until_its_window_is_full(check, tmp_path):
    signature = "(float[1,4] x, float[1] n) => (float[1,4] y, float[1] m)"
    body = number("one", 1.0) + "; m = Add(n, one); w = Constant <value_float={}> (); k = Min(m, w); y = Div(x, k)"
    source, twin, wrong = (
        saved(tmp_path / f"{index}.onnx", signature, body.format(window))
        for index, window in enumerate((90.0, 90.0, 80.0))
    )
    options = {"state": {"m": "n"}, "value": {"n": [0]}}

    finding = check(source, onnx=wrong, **options).findings[0]
    assert (finding.severity, finding.culprit) == ("error", "export") and finding.code != "lost-state"
    passed = check(source, onnx=twin, **options)
    assert passed.verdict == "pass" and "up to 183 calls in a row, with --state" in render(passed, 200).plain
    assert "single calls, no --state" in render(check(source, onnx=twin), 200).plain


def test_a_clip_is_made_long_enough_to_have_frames(check, tmp_path):
    weights = RNG.standard_normal((400, 2)).astype(np.float32) / 20
    model = saved_function(tmp_path / "m", lambda x: tf.signal.frame(x, 400, 160) @ weights, x=[None, None])

    report = check(model, on=["ort"])

    assert report.verdict == "pass" and "4096" in report.models[0].cases[0]


def test_large_ids_survive_division_and_choice_in_every_runtime(check, tmp_path):
    def hashed(x):
        return tf.gather(WEIGHTS["table"], (tf.where(x < 0, -x, x) // 3) % 100)

    report = check(saved_function(tmp_path / "m", hashed, x=([None, 2], "int64")))

    assert (report.verdict, complaints(report)) == ("pass", [])
    assert any("the whole range" in case for case in report.models[0].cases)


def test_an_input_that_sets_a_size_is_never_large(check, tmp_path):
    body = number("z", 0, "int") + "; " + number("o", 1, "int") + "; a = Mul(x, x); n = Add(a, o); y = Range(z, n, o)"

    report = check(saved(tmp_path / "m.onnx", "(int64 x) => (int64[M] y)", body), on=["ort"])

    assert report.models[0].cases and not any("the whole range" in case for case in report.models[0].cases)


def test_a_costly_model_gets_no_large_batch_and_no_long_square(check, tmp_path):
    signature = "g (float[N,T,1024] x) => (float[N,T,T] y) "
    text = signature + "{ h = MatMul(x, w)\n t = Transpose <perm=[0,2,1]> (h)\n y = MatMul(h, t) }"
    model = saved_onnx(tmp_path / "m.onnx", text, w=RNG.standard_normal((1024, 1024)).astype(np.float32))

    cases = " ".join(check(model, on=["ort"]).models[0].cases)

    assert "of size 49" in cases and "1031" not in cases and "a large batch" not in cases


def test_ids_past_a_one_hot_are_sent_only_where_a_graph_provides_for_them(check, tmp_path):
    def model(name, prepare):
        return saved_function(tmp_path / name, lambda x: tf.one_hot(prepare(x), 10), x=([None, 3], "int32"))

    source, clamped = model("a", lambda x: x), model("b", lambda x: tf.minimum(x, 9))
    healthy = check(source, stock=True)
    wrong = check(source, onnx=export_of(check(clamped, on=["ort"])), on=["ort"], diagnosis_time=0)

    assert (healthy.verdict, complaints(healthy), wrong.verdict) == ("pass", [], "fail")


def test_a_comparison_that_picks_positions_is_read_like_any_other(check, tmp_path):
    source = saved_function(tmp_path / "m", lambda x: {"y": tf.gather_nd(x, tf.where(x < 0.5))}, x=[None, 4])

    report = check(source, on=["ort"])

    assert report.verdict == "pass" and any("at its edges" in name for name in report.models[0].cases)
