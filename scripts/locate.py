"""Plant faults and measure how well xrt's diagnosis locates and explains them.

python -m scripts.locate [--faults N] [MODEL ...]
"""

import argparse
import collections
import subprocess
import sys
import tempfile
from pathlib import Path

import xrt
from scripts import faults, planting

MODELS = """
    mlp cnn unet transformer lstm gru resnet mobilenet vision_transformer wavenet resnet18
""".split()
NEAR = 3
# A finding that lists many nodes has not located anything, however near one of them is.
MOST_NODES = 3


def mends(report: xrt.Report, healthy: Path) -> bool:
    """Whether the repro exits 0 on the healthy export. xrt has already seen it exit 1."""
    script = Path(report.models[0].folder) / report.findings[0].repro
    return subprocess.run([sys.executable, "-I", script, healthy, "--child"], capture_output=True).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--faults", type=int, default=20, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with xrt.Workers() as workers, tempfile.TemporaryDirectory() as scratch:
        folder, broken = Path(scratch), Path(scratch) / "broken.onnx"
        for name in arguments.models:
            model = planting.model_path(name)
            healthy = xrt.check(model, workers=workers, out=folder / "healthy", no_cache=True)
            if healthy.verdict != "pass":
                print(f"{name}: the healthy twin does not pass: {healthy.models[0].headline}")
            for fault in planting.silent_faults(healthy, arguments.faults, arguments.seed, broken):
                report = xrt.check(model, onnx=broken, workers=workers, out=folder / "run", no_cache=True)
                errors = [finding for finding in report.findings if finding.severity == "error"]
                first = errors[0] if errors else None
                nodes = set(first.nodes) if first and len(first.nodes) <= MOST_NODES else set()
                away = faults.distance(fault.model, fault.node, nodes)
                outcome = {
                    "planted": True,
                    "caught": bool(errors),
                    "within 3 nodes": away is not None and away <= NEAR,
                    "exact node": away == 0,
                    "cause stated": bool(first and (first.why or first.kind == "weights")),
                    "repro": bool(first and first.repro and mends(report, folder / "healthy" / "model.onnx")),
                    "innocent blamed": any(f.culprit not in ("export", "unknown") for f in errors),
                    "extra fault reported": len([f for f in errors if f.kind in ("mismatch", "weights")]) > 1,
                }
                for row in (fault.kind, "all"):
                    tally[row].update({key: int(value) for key, value in outcome.items()})
                if (
                    not outcome["within 3 nodes"]
                    or outcome["innocent blamed"]
                    or outcome["extra fault reported"]
                    or (first.targets and not outcome["repro"])
                ):
                    said = [(f.culprit.value, f.nodes[:4], f.message, f.repro) for f in errors if f.kind != "invariant"]
                    print(
                        f"{name}: {fault.kind} at {fault.node}: {away} away, {said} {report.unchecked[1:]}", flush=True
                    )
    columns = list(tally["all"])
    print(f"\n| fault | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for kind in sorted(tally, key=lambda kind: (kind == "all", kind)):
        print(f"| {kind.replace('_', ' ')} | {' | '.join(str(tally[kind][column]) for column in columns)} |")
    total = tally["all"]
    return int(total["within 3 nodes"] < 0.95 * total["planted"] or total["innocent blamed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
