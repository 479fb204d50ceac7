"""Plant faults, measure how well xrt locates them, and put every repro and stated cure to a test of its own.

    python -m scripts.locate [--faults N] [--seed N]

Each model's first repro is run as a command, and the others in forks. It resumes.
To measure again, delete the folder's results/.
"""

import argparse
import collections
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import xrt
from scripts import claims, faults, parts, planting
from scripts.claims import Row

MODELS = """
    mlp cnn unet transformer lstm gru resnet mobilenet vision_transformer wavenet resnet18
""".split()
COLUMNS = {
    "planted": "planted",
    "caught": "caught",
    "exact": "very node",
    "near": f"within {claims.NEAR}",
    "cures": "whole cures",
    "partial cures": "partial cures",
    "repros": "repros",
    "innocent": "innocent blamed",
    "extra": "extra fault",
}
# The aim, as a share of the faults.
EXACT = 0.9


def judge(report: xrt.Report, fault: faults.Fault, faulty: Path, examiner: claims.Examiner, as_user: bool) -> Row:
    folder, findings = Path(report.models[0].folder), json.loads(report.to_json())["findings"]
    errors = [finding for finding in findings if finding["severity"] == "error"]
    repros = sorted({error["repro"] for error in errors if error["repro"]})
    flaws = [claims.repro_flaw(folder / repro, faulty, examiner.healthy, as_user) for repro in repros]
    cures = claims.cures(findings, folder, faulty, examiner)
    return {
        "kind": fault.kind,
        "nodes": sorted(fault.nodes),
        "planted": True,
        "caught": bool(errors),
        **claims.place(report, fault),
        **cures,
        "repros": len(repros),
        "false": cures["false cures"] + [f"the repro {flaw}" for flaw in flaws if flaw],
        "innocent": any(error["culprit"] not in ("export", "unknown") for error in errors),
        "extra": sum(error["kind"] in ("mismatch", "weights") for error in errors) > 1,
        "said": [f"{error['culprit']} {error['nodes'][:4]}: {error['message']}" for error in errors],
    }


def measure(name: str, arguments: argparse.Namespace, workers: xrt.Workers, scratch: Path) -> Iterator[Row]:
    from scripts import sources  # imports TensorFlow, which a summary does without

    model, broken = planting.model_path(name, 0, arguments.folder), scratch / "broken.onnx"
    own = xrt.check(model, workers=workers, out=scratch / "own", no_cache=True)
    if own.verdict != "pass":
        print(f"{name}: the healthy twin does not pass: {own.models[0].headline}")
    examiner = claims.Examiner(sources.runner(model), own.models[0], scratch / "own" / "model.onnx")
    for index, fault in enumerate(planting.silent_faults(own, arguments.faults, arguments.seed, broken)):
        report = xrt.check(model, onnx=broken, workers=workers, out=scratch / "run", no_cache=True)
        row = judge(report, fault, broken, examiner, as_user=index == 0)
        if row["false"] or row["innocent"] or row["extra"] or not row["exact"]:
            print(f"{name}: {fault.kind} at {row['nodes']}:", *row["false"], row["said"][:2], flush=True)
        yield row


def _tally(rows: list[Row]) -> collections.Counter[str]:
    """Print the counts by kind of fault, and return their totals."""
    tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for row in rows:
        for kind in (row["kind"], "all"):
            tally[kind].update({key: int(row[key]) for key in [*COLUMNS, "untested", "weakly tested"]})
    print(f"| fault | {' | '.join(COLUMNS.values())} |\n|{'---|' * (len(COLUMNS) + 1)}")
    for kind in sorted(tally, key=lambda kind: (kind == "all", kind)):
        print(f"| {kind.replace('_', ' ')} | {' | '.join(str(tally[kind][key]) for key in COLUMNS)} |")
    return tally["all"]


def summarise(results: dict[str, list[Row]]) -> bool:
    """Print the figures, and say whether they meet the aims."""
    if not (rows := [row for rows in results.values() for row in rows]):
        return False
    print(f"\n{len(results)} of {len(MODELS)} models. {claims.places(rows)}\n")
    total = _tally(rows)
    false = [f"- {name}, {row['kind']}: {flaw}" for name in results for row in results[name] for flaw in row["false"]]
    print(f"\nOf {total['cures']} whole cures and {total['repros']} repros, {len(false)} are false.", *false, sep="\n")
    print(f"Cures that left no file to test: {total['untested']}")
    print(f"Cures tested on inputs that do not show their fault: {total['weakly tested']}")
    tested = min(total["cures"], total["repros"]) > 0 and not total["untested"]
    return tested and not false and not total["innocent"] and total["exact"] >= EXACT * len(rows)


def main() -> int:
    parser = parts.parser(__doc__, "locate")
    parser.add_argument("--faults", type=int, default=20, metavar="N", help="for each model; default 20")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # the source logs each trial that it refuses
    names = planting.available(MODELS)
    with xrt.Workers() as workers, tempfile.TemporaryDirectory() as scratch:
        parts.measure(names, arguments, lambda name: list(measure(name, arguments, workers, Path(scratch))))
    return int(not summarise(dict(parts.results(MODELS, arguments.folder))))


if __name__ == "__main__":
    sys.exit(main())
