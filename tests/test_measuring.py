"""The measuring scripts must be able to tell a false claim from a true one."""

from pathlib import Path

import onnx
import pytest

import xrt
from scripts import claims, direct, faults, node_tests, parts, recorded, rivals


def save(path: Path, body: str) -> Path:
    head = '<ir_version: 8, opset_import: ["": 18]> g(float[N, 6] x) => (float[N, 6] y)'
    constants = "<float k = {1.5}, float near = {1.5003}, int64[1] zero = {0}>"
    model = onnx.parser.parse_model(head + constants + "{" + body + "}")
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def checked(workers, tmp_path_factory):
    """A source, a wrong file, and the report on them."""
    folder = tmp_path_factory.mktemp("measuring")
    source = save(folder / "source.onnx", "a = Mul(x, k)  b = Tanh(a)  y = Neg(b)")
    wrong = save(folder / "wrong.onnx", "a = Mul(x, k)  b = Softsign(a)  y = Neg(b)")
    return source, wrong, xrt.check(source, onnx=wrong, workers=workers, out=folder / "run", no_cache=True)


@pytest.mark.parametrize(
    ("body", "is_cure"),
    [
        ("a = Mul(x, k)  b = Neg(a)  y = Tanh(b)", True),
        ("a = Mul(x, near)  b = Tanh(a)  y = Neg(b)", False),
        # Right for a batch of one only.
        ("a = Mul(x, k)  b = Tanh(a)  c = CumSum(b, zero)  y = Neg(c)", False),
    ],
)
def test_a_cure_must_agree_on_fresh_inputs_and_sizes(checked, tmp_path, body, is_cure):
    source, wrong, report = checked
    examiner = claims.Examiner(direct.in_onnxruntime(source), report.models[0], source)
    save(tmp_path / "cured.onnx", body)
    stated = [(True, "cured.onnx"), (True, None), (False, "cured.onnx")]
    findings = [{"evidence": {"cure": {"whole": whole, "file": file}}} for whole, file in stated]

    counts = claims.cures([*findings, {"evidence": {}}], tmp_path, wrong, examiner)

    assert len(counts.pop("false cures")) == (not is_cure)
    assert counts == {"cures": 2, "partial cures": 1, "untested": 1, "weakly tested": 0}


@pytest.mark.parametrize("as_user", [True, False])
def test_a_repro_must_tell_the_files_apart_without_breaking(checked, tmp_path, as_user):
    source, wrong, report = checked
    (tmp_path / "raises.py").write_text("raise KeyError")
    repro = Path(report.models[0].folder, report.findings[0].repro)

    assert claims.repro_flaw(repro, wrong, source, as_user) is None
    assert claims.repro_flaw(repro, source, source, False) == "exits 0 on the faulty file"
    assert claims.repro_flaw(tmp_path / "raises.py", wrong, source, as_user) == "breaks on its own model"


def test_a_place_comes_with_its_chance(checked):
    _, wrong, report = checked
    right, neighbour = (claims.place(report, faults.Fault("other", node, onnx.load(wrong))) for node in "by")

    assert (right["exact"], neighbour["exact"], neighbour["near"]) == (True, False, True)
    assert (right["exact by chance"], right["near by chance"]) == pytest.approx((1 / 3, 1))


def test_rivals_get_the_inputs_that_the_check_ran(checked):
    source, wrong, report = checked
    cases = recorded.cases(Path(report.models[0].folder))

    with direct.Apart() as apart:
        raised = [rivals.alarms_on(path, cases, report.models[0], apart) for path in (source, wrong)]

    assert len({len(case.calls[0]["x"]) for case in cases}) > 2
    assert raised == [[], list(rivals.RULES)]


def test_one_wrong_accusation_outweighs_a_right_one(checked):
    def blame(*culprits):
        findings = [checked[2].findings[0].model_copy(update={"culprit": xrt.Culprit(name)}) for name in culprits]
        return node_tests.blame(tuple(findings), "tract")

    assert blame("tract", "unknown") == "the right runtime"
    assert blame("tract", "onnxruntime") == "the innocent runtime"
    assert (blame("export"), blame("unknown"), blame()) == ("the file", "unknown", "no fault seen")


def test_parts_share_out_one_sample():
    def chosen(*words):
        return parts.chosen(list("abcdefghij"), parts.parser("", "x").parse_args(words))

    halves = [chosen("--sample", "6", "--part", part) for part in ("1/2", "2/2")]

    assert sorted(halves[0] + halves[1]) == sorted(set(chosen("--sample", "6")))
    assert chosen("--sample", "6")[:3] == chosen("--sample", "3")
