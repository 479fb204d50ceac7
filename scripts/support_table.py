"""Check every case of layer_cases.py in onnxruntime and tract, and rewrite the support table in docs/layers.md.

python scripts/support_table.py [PATTERN]

With a pattern, only the matching cases run and the docs are left alone.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import xrt
from xrt.core.report import Report, Severity, Verdict

DOCS = Path(__file__).parent.parent / "docs" / "layers.md"


def replace_section(name: str, text: str, page: Path = DOCS) -> None:
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    before, rest = page.read_text().split(start)
    page.write_text(before + start + text + "\n" + end + rest.split(end)[1])


def versions(report: Report) -> str:
    return ", ".join(f"{name} {version}" for name, version in report.environment.versions.items())


def remarks(report: Report) -> str:
    """Why a case does not pass and the way round it, or what to know about one that does."""
    found = [f for f in report.findings if f.severity is not Severity.NOTE or f.inconclusive][:1]
    parts = [text for f in found for text in (f.message, f.why and f"Why: {f.why}.", f.next and f"Next: {f.next}.")]
    if any(run.target == "tract" and "concrete" in (run.detail or "") for run in report.runs):
        parts.append("tract needs concrete input shapes.")
    return " ".join(filter(None, parts)).replace("|", "\\|")


def main(pattern: str | None) -> None:
    # Without oneDNN, which is off by default on some CPUs, TensorFlow cannot run a dilated transposed convolution.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    from layer_cases import CASES, build

    rows, passed = [], 0
    with xrt.Workers() as workers, tempfile.TemporaryDirectory() as folder:
        for name in CASES:
            if pattern and not re.search(pattern, name):
                continue
            model, sample = build(name)
            path = Path(folder, f"{name}.keras")
            model.save(path)
            options = {"inputs": [{"x": sample}], "on": ["ort", "tract"], "out": Path(folder, name), "no_cache": True}
            report = xrt.check(path, workers=workers, **options)
            passed += report.verdict is Verdict.PASS
            rows.append(f"| {name} | {report.verdict} | {', '.join(report.mendings)} | {remarks(report)} |")
            print(rows[-1], flush=True)
    summary = f"**{passed} of {len(rows)} cases pass** in both runtimes."
    print(summary)
    if not pattern:
        head = [f"{summary} Measured with {versions(report)}.", "", "| Case | Verdict | Mendings | Remarks |"]
        replace_section("layers", "\n".join([*head, "|---|---|---|---|", *rows]))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
