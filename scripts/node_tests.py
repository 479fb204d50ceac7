"""Whom does xrt blame on those of ONNX's node tests that exactly one of onnxruntime and tract gets wrong?

    python -m scripts.node_tests --build       run every test in both runtimes, without xrt, and keep those cases
    python -m scripts.node_tests               check the cases where one runtime is silently wrong
    python -m scripts.node_tests --refusals    check the cases where one refuses or crashes

The tests come from the onnx package. xrt gets a test's file and inputs, and never its published answer. It runs no
other inputs, as on those nothing says which runtime is right. To check again, delete the folder's results/.
"""

import collections
import json
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

import xrt
from scripts import direct, parts

# The standard fixes no generator, so a published answer is only one of the right ones.
RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
OUTCOMES = ("the right runtime", "unknown", "no fault seen", "no report", "the file", "the innocent runtime")
UNJUST = ("the file", "the innocent runtime")

Row = dict[str, Any]


def _plain(values: list[Any]) -> list[np.ndarray] | None:
    """The values as arrays, if both runtimes' Python APIs can take them: numbers in NumPy's own types."""
    arrays = [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]
    if all(isinstance(a, np.ndarray | np.generic) and a.dtype.kind in "biuf" and a.dtype.isbuiltin < 2 for a in arrays):
        return [np.asarray(array) for array in arrays]
    return None


def _is_random(model: onnx.ModelProto) -> bool:
    # A Dropout's third input turns training on.
    return any(
        node.op_type in RANDOM or (node.op_type == "Dropout" and len(node.input) > 2) for node in model.graph.node
    )


def _matches(got: np.ndarray, want: np.ndarray, rtol: float, atol: float) -> bool:
    if got.shape != want.shape:
        return False
    return np.allclose(got, want, rtol, atol, equal_nan=True) if want.dtype.kind == "f" else np.array_equal(got, want)


def _is_right(mode: str, path: Path, feeds: direct.Arrays, wanted: direct.Arrays, rtol: float, atol: float) -> bool:
    run = direct.in_tract(path) if mode == "tract" else direct.in_onnxruntime(path, optimise=mode == "optimised")
    got = run(feeds)
    return all(_matches(got[name], want, rtol, atol) for name, want in wanted.items())


def _standing(answers: list[bool | str]) -> str:
    """A runtime is right only if it is so in each of its modes."""
    if False in answers:
        return "wrong"
    return "right" if all(answer is True for answer in answers) else "refuses"


def _sort(test: TestCase, folder: Path, apart: direct.Apart) -> str:
    """Keep the test in `folder` if exactly one runtime is right, and say which kind of test it is."""
    graph, (inputs, outputs) = test.model.graph, map(_plain, test.data_sets[0])
    if not inputs or not outputs:
        return "left out: no inputs, or values that are not plain numbers"
    if _is_random(test.model):
        return "left out: random"
    feeds = {port.name: array for port, array in zip(graph.input, inputs, strict=True)}
    wanted = {port.name: array for port, array in zip(graph.output, outputs, strict=True)}
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(test.model, path := folder / "model.onnx")
    standing = {
        runtime: _standing([apart.call(_is_right, mode, path, feeds, wanted, test.rtol, test.atol) for mode in modes])
        for runtime, modes in {"onnxruntime": ("optimised", "plain"), "tract": ("tract",)}.items()
    }
    faulty = [runtime for runtime in standing if standing[runtime] != "right"]
    if len(faulty) != 1:
        shutil.rmtree(folder)
        return "neither is right" if faulty else "both are right"
    np.savez(folder / "inputs.npz", **feeds)
    np.savez(folder / "answer.npz", **wanted)
    (folder / "truth.json").write_text(json.dumps({"culprit": faulty[0], "fault": standing[faulty[0]]}))
    return f"only {faulty[0]} {standing[faulty[0]].replace('wrong', 'is wrong')}"


def build(folder: Path) -> None:
    shutil.rmtree(folder / "cases", ignore_errors=True)
    with warnings.catch_warnings(action="ignore"):  # the tests' own code divides by zero
        tests = load_model_tests(kind="node")
    with direct.Apart() as apart:
        kinds = collections.Counter(_sort(test, folder / "cases" / test.name, apart) for test in tests)
    print(f"{len(tests)} node tests of onnx {onnx.__version__}:")
    print("\n".join(f"{count:5} {kind}" for kind, count in sorted(kinds.items())))


def blame(findings: tuple[xrt.Finding, ...], culprit: str) -> str:
    """The worst that the findings do. A warning accuses too, unless it only says that little is proved."""
    named = {finding.culprit.value for finding in findings if finding.severity != "note" and not finding.inconclusive}
    if named & (set(direct.RUNTIMES) - {culprit}):
        return "the innocent runtime"
    if named - {culprit, "unknown"}:
        return "the file"
    if culprit in named:
        return "the right runtime"
    return "unknown" if named else "no fault seen"


def _gap(case: Path, runtime: str) -> float:
    got = direct.RUNTIMES[runtime](case / "model.onnx")(dict(np.load(case / "inputs.npz")))
    return max(direct.gap(got[name], want) for name, want in np.load(case / "answer.npz").items())


def measure(case: Path, out: Path, workers: xrt.Workers) -> Row:
    truth = json.loads((case / "truth.json").read_text())
    options = {"inputs": [case / "inputs.npz"], "only_inputs": True, "out": out, "no_cache": True}
    try:
        report = xrt.check(case / "model.onnx", workers=workers, **options)
        row = {"blamed": blame(report.findings, truth["culprit"]), "said": report.models[0].headline}
    except Exception as error:  # a check that breaks is a result, and must not end the others
        row = {"blamed": "no report", "said": f"{type(error).__name__}: {error}"}
    if row["blamed"] == "no fault seen" and truth["fault"] == "wrong":
        # A test's own tolerance is often tighter than rounding, so say how wrong the runtime is.
        row["said"] = f"off by {_gap(case, truth['culprit']):.1g} of the largest value. {row['said']}"
    print(f"{case.name} ({truth['culprit']}): {row['blamed']} | {row['said'][:200]}", flush=True)
    return truth | row


def summarise(rows: dict[str, Row], total: int) -> bool:
    """Print the figures, and say whether some were measured and nobody innocent was blamed."""
    print(f"\n{len(rows)} of {total} cases are checked.\n")
    print(f"| Blamed | {' | '.join(f'{runtime} at fault' for runtime in direct.RUNTIMES)} |\n|---|---|---|")
    counts = collections.Counter((row["blamed"], row["culprit"]) for row in rows.values())
    for outcome in OUTCOMES:
        print(f"| {outcome} | {' | '.join(str(counts[outcome, runtime]) for runtime in direct.RUNTIMES)} |")
    if unjust := [name for name, row in rows.items() if row["blamed"] in UNJUST]:
        print("\nBlamed on the innocent:", *unjust)
    return bool(rows) and not unjust


def main() -> int:
    parser = parts.parser(__doc__, "node-tests")
    parser.add_argument("--build", action="store_true")
    parser.add_argument("--refusals", action="store_true")
    arguments = parser.parse_args()
    folder, fault = arguments.folder, "refuses" if arguments.refusals else "wrong"
    if arguments.build:
        build(folder)
        return 0
    truths = sorted(folder.glob("cases/*/truth.json"))
    if not (names := [path.parent.name for path in truths if json.loads(path.read_text())["fault"] == fault]):
        parser.error(f"{folder} holds no such cases: run with --build first")
    with xrt.Workers() as workers:
        parts.measure(names, arguments, lambda name: measure(folder / "cases" / name, folder / "runs" / name, workers))
    return int(not summarise(dict(parts.results(names, folder)), len(names)))


if __name__ == "__main__":
    sys.exit(main())
