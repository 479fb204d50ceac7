"""Check every case of layer_cases.py in onnxruntime and tract.

    python -m scripts.support_table [--write]

It resumes. To measure again, delete the folder's results/.
"""

import os
import sys
import tempfile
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
    return _cell(" ".join(filter(None, said)))


def measure(name: str, workers: xrt.Workers, scratch: Path) -> dict[str, Any]:
    from scripts import layer_cases

    model, sample = layer_cases.build(name)
    model.save(path := scratch / f"{name}.keras")
    options = {"inputs": [{"x": sample}], "on": ["ort", "tract"], "out": scratch / name, "no_cache": True}
    try:
        report = xrt.check(path, workers=workers, **options)
    except xrt.UsageError as error:
        row = {"both": False, "line": f"| {name} | refused | | {_cell(error.message)} |"}
    else:
        agreeing = {run.target for run in report.runs if run.agrees}
        row = {
            "both": report.verdict == "pass" and {"ort", "tract"} <= agreeing,
            "line": f"| {name} | {report.verdict} | {', '.join(report.mendings)} | {remarks(report)} |",
            "versions": versions(report),
        }
    print(row["line"], flush=True)
    return row


def main() -> int:
    parser = parts.parser(__doc__, "layers")
    parser.add_argument("--write", action="store_true", help="rewrite the table in docs/layers.md; needs every case")
    arguments = parser.parse_args()
    # Without oneDNN, which is off by default on some CPUs, TensorFlow cannot run a dilated transposed convolution.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    from scripts.layer_cases import CASES

    with xrt.Workers() as workers, tempfile.TemporaryDirectory() as scratch:
        parts.measure(list(CASES), arguments, lambda name: measure(name, workers, Path(scratch)))
    rows = [row for _, row in parts.results(list(CASES), arguments.folder)]
    summary = f"**{sum(row['both'] for row in rows)} of {len(rows)} cases pass** in both runtimes."
    print(summary)
    if arguments.write:
        if len(rows) < len(CASES):
            parser.error(f"only {len(rows)} of {len(CASES)} cases have results")
        head = [f"{summary} Measured with {rows[0]['versions']}.", "", "| Case | Verdict | Mendings | Remarks |"]
        replace_section("layers", "\n".join([*head, "|---|---|---|---|", *(row["line"] for row in rows)]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
