"""Check every public layer and op of Keras in onnxruntime and tract.

    python -m scripts.support_table [--write]

It resumes. To measure again, delete the folder's results/.
"""

import os
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import xrt
from scripts import parts

DOCS = Path(__file__).parent.parent / "docs" / "layers.md"


def replace_section(name: str, text: str, page: Path = DOCS) -> None:
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    before, rest = page.read_text().split(start)
    page.write_text(before + start + text + "\n" + end + rest.split(end)[1])


def versions(report: xrt.Report) -> str:
    return ", ".join(f"{name} {version}" for name, version in report.environment.versions.items())


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def remarks(report: xrt.Report) -> str:
    """Why a case does not pass and the way round it, or what to know about one that does."""
    found = [f for f in report.findings if f.severity != "note" or f.inconclusive][:1]
    said = [text for f in found for text in (f.message, f.why and f"Why: {f.why}.", f.next and f"Next: {f.next}.")]
    if not found and report.verdict != "pass":
        said.append(report.models[0].headline)
    if any(run.target == "tract" and "concrete" in (run.detail or "") for run in report.runs):
        said.append("tract needs concrete input shapes.")
    return _cell(" ".join(filter(None, said)))[:400]


def _saved(name: str, scratch: Path) -> tuple[Path, Any]:
    import numpy as np
    import tensorflow as tf

    from scripts import layer_cases, op_cases

    if name in layer_cases.CASES:
        model, sample = layer_cases.build(name)
        model.save(path := scratch / f"{name}.keras")
        return path, sample
    module = tf.Module()
    module.function = op_cases.build(name)
    module.weights = [weight.value for weight in getattr(module.function, "variables", ())]

    mode = {"training": False} if name.startswith("layers.") else {}

    def serve(x: Any) -> dict[str, Any]:
        return {f"y{index}": y for index, y in enumerate(tf.nest.flatten(module.function(x, **mode)))}

    signature = tf.function(serve, input_signature=[tf.TensorSpec((None, *op_cases.SHAPE), name="x")])
    tf.saved_model.save(module, path := scratch / f"{name}-saved", signatures=signature)
    return path, np.random.default_rng(0).standard_normal((3, *op_cases.SHAPE), np.float32)


def names() -> list[str]:
    """The options of the common layers, then every other layer and every op, as Keras lists them."""
    from scripts import layer_cases, op_cases

    used = {type(part).__name__ for name in layer_cases.CASES for part in layer_cases.parts(name)}
    layers = [f"layers.{name}" for name in sorted(op_cases.layer_classes().keys() - used - op_cases.EXCLUDED.keys())]
    return [
        *layer_cases.CASES,
        *layers,
        *(f"ops.{name}" for name in op_cases.functions() if name not in op_cases.EXCLUDED),
    ]


def measure(name: str, workers: xrt.Workers, scratch: Path) -> dict[str, Any]:
    try:
        path, sample = _saved(name, scratch)
    except Exception as error:  # Keras's own code, on a batch of unknown size
        return {"both": False, "line": f"| {name} | not saved | | Keras raises: {_cell(str(error))[-160:]} |"}
    options = {"inputs": [{"x": sample}], "on": ["ort", "tract"], "out": scratch / name, "no_cache": True}
    try:
        report = xrt.check(path, workers=workers, diagnosis_time=10, **options)
    except xrt.UsageError as error:
        row = {"both": False, "line": f"| {name} | refused | | {_cell(error.message)[-200:]} |"}
    except Exception as error:
        row = {"both": False, "line": f"| {name} | a bug in xrt | | {_cell(repr(error))[-200:]} |"}
    else:
        agreeing = {run.target for run in report.runs if run.agrees}
        row = {
            "both": report.verdict == "pass" and {"ort", "tract"} <= agreeing,
            "line": f"| {name} | {report.verdict} | {', '.join(report.mendings)} | {remarks(report)} |",
            "versions": versions(report),
            "concrete": any("concrete" in (run.detail or "") for run in report.runs),
        }
    print(row["line"], flush=True)
    return row


def _tables(rows: dict[str, dict[str, Any]]) -> str:
    from scripts.op_cases import EXCLUDED

    def listing(concrete: bool) -> str:
        return ", ".join(name for name, row in rows.items() if row["both"] and row["concrete"] == concrete)

    reasons = {reason: [name for name in EXCLUDED if EXCLUDED[name] == reason] for reason in EXCLUDED.values()}
    failing = [
        "| Case | Verdict | Mendings | Remarks |",
        "|---|---|---|---|",
        *(r["line"] for r in rows.values() if not r["both"]),
    ]
    return "\n\n".join(
        [
            "### These do not pass",
            "\n".join(failing),
            "### These are left out",
            "\n".join(f"- {', '.join(each)}: {reason}." for reason, each in reasons.items()),
            "### These pass, and tract needs concrete input shapes",
            textwrap.fill(listing(True), 120),
            "### These pass",
            textwrap.fill(listing(False), 120),
        ]
    )


def main() -> int:
    parser = parts.parser(__doc__, "layers")
    parser.add_argument("--write", action="store_true", help="rewrite the table in docs/layers.md; needs every case")
    arguments = parser.parse_args()
    # Without oneDNN, which is off by default on some CPUs, TensorFlow cannot run a dilated transposed convolution.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    every = names()
    with xrt.Workers() as workers, tempfile.TemporaryDirectory() as scratch:
        parts.measure(every, arguments, lambda name: measure(name, workers, Path(scratch)))
    rows = dict(parts.results(every, arguments.folder))
    groups = {
        kind: [row["both"] for name, row in rows.items() if name.startswith(("ops.", "op_")) == (kind == "ops")]
        for kind in ("layers", "ops")
    }
    shares = " and ".join(f"{sum(group)} of {len(group)} for {kind}" for kind, group in groups.items())
    summary = f"**{sum(row['both'] for row in rows.values())} of {len(rows)} cases pass** in both runtimes: {shares}."
    print(summary)
    if arguments.write:
        if len(rows) < len(every):
            parser.error(f"only {len(rows)} of {len(every)} cases have results")
        replace_section("layers", f"{summary}\nMeasured with {rows[every[0]]['versions']}.\n\n{_tables(rows)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
