"""Check a built pair, and count the results."""

import json
from pathlib import Path
from typing import Any

import xrt
from scripts import direct, recorded, rivals

# A finding that also lists more sound nodes than this has not located anything.
MOST_BYSTANDERS = 2
# The aims, as shares of the pairs.
FAILED, TWINS_WARNED = 0.97, 0.05

Row = dict[str, Any]


def _outcome(report: xrt.Report) -> str:
    if report.verdict != "pass":
        return report.verdict.value
    return "warn" if any(finding.severity == "warning" for finding in report.findings) else "pass"


def _located(report: xrt.Report, faulty: list[str]) -> bool:
    """Whether the first error, which is the root cause, names a node of the fault."""
    named = next((set(finding.nodes) for finding in report.findings if finding.severity == "error"), set())
    return not named.isdisjoint(faulty) and len(named.difference(faulty)) <= MOST_BYSTANDERS


def _check(folder: Path, entry: Row, role: str, workers: xrt.Workers) -> Row:
    row: Row = {"located": False, "usual_alarms": entry["usual_alarms"][role]}
    source, file, out = folder / entry["source"], folder / f"{role}.onnx", folder / f"run-{role}"
    try:
        report = xrt.check(source, onnx=file, workers=workers, out=out, no_cache=True)
    except Exception as error:  # a check that breaks is a result, and must not end the others
        return {**row, "outcome": "broke", "said": [f"{type(error).__name__}: {error}"]}
    said = [f"{f.severity.value} {list(f.nodes)}: {f.message}" for f in report.findings if f.severity != "note"]
    said = said or [report.models[0].headline]
    return {**row, "outcome": _outcome(report), "located": _located(report, entry["nodes"]), "said": said}


def measure(folder: Path, workers: xrt.Workers) -> Row:
    entry = json.loads((folder / "entry.json").read_text())
    wrong, twin = (_check(folder, entry, role, workers) for role in ("wrong", "twin"))
    place = "at the right node" if wrong["located"] else f"not at {', '.join(entry['nodes'][:3])}"
    remarks = ([] if wrong["located"] else wrong["said"][:1]) + ([] if twin["outcome"] == "pass" else twin["said"][:1])
    line = f"{folder.name}: wrong file {wrong['outcome']}, {place}; twin {twin['outcome']}"
    print(" | ".join([line, *(remark[:200] for remark in remarks)]), flush=True)
    return {"wrong": wrong, "twin": twin}


def _same_inputs(folder: Path, role: str, usual: list[str], apart: direct.Apart) -> list[str]:
    """What the rivals say on the inputs that the check ran, or on their own batch if it ran none."""
    if not (cases := recorded.cases(run := folder / f"run-{role}")):
        return usual
    model = xrt.Report.model_validate_json((run / "report.json").read_text()).models[0]
    return rivals.alarms_on(folder / f"{role}.onnx", cases, model, apart)


def compare(rows: dict[str, Row], folder: Path) -> None:
    """Print the best rival's score. It is read from the run folders, and takes seconds."""
    roles = ("wrong", "twin")
    usual = [[row[role]["usual_alarms"] for row in rows.values()] for role in roles]
    print(f"best rival, on one random batch: {rivals.best(*usual)}")
    with direct.Apart() as apart:
        same = [
            [_same_inputs(folder / name, role, row[role]["usual_alarms"], apart) for name, row in rows.items()]
            for role in roles
        ]
    print(f"best rival, on xrt's inputs: {rivals.best(*same)}")


def summarise(rows: dict[str, Row], total: int) -> bool:
    """Print the figures, and say whether they meet the aims."""

    def names(role: str, *outcomes: str) -> list[str]:
        return [name for name, row in rows.items() if row[role]["outcome"] in outcomes]

    failed = names("wrong", "fail")
    shortfalls = {
        "warned only": names("wrong", "warn"),
        "silent pass": names("wrong", "pass"),
        "inconclusive or broke": names("wrong", "inconclusive", "broke"),
        "twins failed": names("twin", "fail"),
        "twins warned": names("twin", "warn"),
        "twins inconclusive or broke": names("twin", "inconclusive", "broke"),
    }
    print(f"\n{len(rows)} of {total} pairs are scored.\nfailed: {len(failed)}")
    print(f"at the right node: {sum(row['wrong']['located'] for row in rows.values())}")
    for title, found in shortfalls.items():
        print(f"{title}: {len(found)}", *found)
    return (
        len(failed) >= FAILED * len(rows)
        and len(shortfalls["twins warned"]) <= TWINS_WARNED * len(rows)
        and not (shortfalls["silent pass"] or shortfalls["twins failed"])
    )
