"""Measure xrt's catch rate, false alarms and location on planted faults and healthy exports, beside other pass rules.

    python -m scripts.scorecard [--half calibration|reporting] [--faults N] [--diagnose-every N]

Architectures go to the two halves in turn. Limits may be tuned on the calibration half only. A name is an
architecture and the seed of its weights, as in mlp-0. It resumes. To measure again, delete the folder's results/.
"""

import argparse
import collections
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import xrt
from scripts import claims, direct, parts, planting, recorded, rewrites, rivals
from scripts.claims import Row

SMALL = """
    mlp mlp_batch_norm cnn lenet unet feature_pyramid transformer causal_decoder lstm bidirectional_tagger gru
    simple_rnn resnet densenet mobilenet squeeze_excite inception xception vision_transformer convnext autoencoder
    generator text_cnn masked_bag wavenet video_cnn two_towers wide_and_deep mixer group_norm_cnn
""".split()
PRETRAINED = ["resnet18", "minilm"]
HALVES = {"calibration": (SMALL + PRETRAINED)[::2], "reporting": (SMALL + PRETRAINED)[1::2]}
# The smallest architectures have fewer places to plant a fault than this.
FAULTS, PRETRAINED_FAULTS = 19, 10
SEEDS = 2
# The aims, as shares of the faults, of the healthy exports, and of the diagnosed faults.
CAUGHT, INCONCLUSIVE, EXACT = 0.99, 0.02, 0.9
INPUTS = {"usual": "one random batch", "same": "xrt's inputs"}


def names_of(architectures: list[str]) -> list[str]:
    return [f"{name}-{seed}" for name in architectures for seed in range(1 if name in PRETRAINED else SEEDS)]


def usual_case(model: Path, summary: Any) -> recorded.Case:
    from scripts import sources  # imports TensorFlow, which a summary does without

    rng = np.random.default_rng(0)
    feeds = {port.name: rivals.usual_input(rng, port.shape, np.dtype(port.dtype)) for port in summary.inputs}
    return recorded.Case([feeds], [sources.runner(model)(feeds)])


def healthy_variants(export: Path, scratch: Path, few: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Other exports of the same model with no planted fault: by other opsets, optimised, renamed, and stock."""
    yield from [] if few else [(f"opset {opset}", {"opset": opset}) for opset in (15, 17)]
    for name, rewrite in (("optimised", rewrites.optimised), ("renamed", rewrites.prefixed)):
        rewrite(export, scratch / "variant.onnx")
        yield name, {"onnx": scratch / "variant.onnx"}
    yield from [] if few else [("stock", {"stock": True})]


def refusers(path: Path, apart: direct.Apart) -> list[str]:
    """Those of ONNX's checker and the runtimes that refuse this file when they are called directly."""
    if not path.exists():
        return []
    rng = np.random.default_rng(0)
    feeds = {port.name: rivals.usual_input(rng, *direct.declared(port)) for port in onnx.load(path).graph.input}
    answers = {runtime: apart.run(runtime, path, [feeds]) for runtime in direct.RUNTIMES}
    answers["the checker"] = apart.call(onnx.checker.check_model, path, True)
    return [who for who, answer in answers.items() if isinstance(answer, str)]


def measure(
    name: str, arguments: argparse.Namespace, workers: xrt.Workers, apart: direct.Apart, scratch: Path
) -> Iterator[Row]:
    architecture, seed = name.rsplit("-", 1)
    model, large = planting.model_path(architecture, int(seed), arguments.folder), architecture in PRETRAINED

    def check(out: str, diagnose: bool = False, **options: Any) -> xrt.Report:
        # Diagnosis never changes a verdict, so it is mostly left out to save time.
        options |= {} if diagnose else {"diagnosis_time": 0}
        return xrt.check(model, workers=workers, out=scratch / out, no_cache=True, **options)

    def row(report: xrt.Report, **facts: Any) -> Row:
        summary = report.models[0]
        path, cases = Path(summary.folder, "model.onnx"), recorded.cases(Path(summary.folder))
        return facts | {
            "model": name,
            "verdict": report.verdict,
            "headline": summary.headline,
            "warnings": [finding.message for finding in report.findings if finding.severity == "warning"],
            "by_outputs": any(run.agrees is False for run in report.runs),
            "usual": rivals.alarms_on(path, [usual], summary, apart),
            "same": rivals.alarms_on(path, cases or [usual], summary, apart),
            "refusers": refusers(path, apart) if "healthy" in facts and report.verdict == "fail" else [],
        }

    own = check("own")
    usual, broken = usual_case(model, own.models[0]), scratch / "broken.onnx"
    yield row(own, healthy="own export")
    for variant, options in healthy_variants(scratch / "own" / "model.onnx", scratch, large):
        yield row(check("run", **options), healthy=variant)
    count, every = min(arguments.faults, PRETRAINED_FAULTS) if large else arguments.faults, arguments.diagnose_every
    for index, fault in enumerate(planting.silent_faults(own, count, int(seed), broken)):
        # Kinds come in one order for a seed, so each model starts its count elsewhere.
        diagnose = every > 0 and (index + zlib.crc32(name.encode())) % every == 0
        report = check("run", diagnose, onnx=broken)
        yield row(report, fault=fault.kind, node=fault.node, **(claims.place(report, fault) if diagnose else {}))


def _print_table(planted: list[Row], healthy: list[Row]) -> None:
    def line(rule: str, inputs: str, alarm: Callable[[Row], bool]) -> None:
        caught, failed = sum(map(alarm, planted)), list(filter(alarm, healthy))
        runnable = sum(not row["refusers"] for row in failed)
        print(f"| {rule} | {inputs} | {caught} ({caught / len(planted):.1%}) | {len(failed)} | {runnable} |")

    print("| Rule | Inputs | Faults caught | Healthy failed | Of those, valid and runnable |\n|---|---|---|---|---|")
    line("xrt", "its own", lambda row: row["verdict"] == "fail")
    line("xrt, by outputs alone", "its own", lambda row: row["by_outputs"])
    for key, inputs in INPUTS.items():
        for rule in rivals.RULES:
            line(rule, inputs, lambda row, rule=rule, key=key: rule in row[key])
    print()
    for key, inputs in INPUTS.items():
        print(f"Best rival, on {inputs}: {rivals.best([row[key] for row in planted], [row[key] for row in healthy])}.")


def _print_shortfalls(planted: list[Row], healthy: list[Row]) -> None:
    for row in planted:
        if row["verdict"] != "fail":
            print(f"- missed: {row['model']}, {row['fault']} at {row['node']}: {row['verdict']}: {row['headline']}")
    for row in healthy:
        if row["verdict"] != "pass" or row["warnings"]:
            said = (
                f"warned: {row['warnings'][0]}" if row["verdict"] == "pass" else f"{row['verdict']}: {row['headline']}"
            )
            refused = f" Called directly, refused by {' and '.join(row['refusers'])}." if row["refusers"] else ""
            print(f"- healthy: {row['model']}, {row['healthy']}: {said}{refused}")


def _meets_aims(planted: list[Row], healthy: list[Row], diagnosed: list[Row]) -> bool:
    return (
        sum(row["verdict"] == "fail" for row in planted) >= CAUGHT * len(planted)
        and sum(row["exact"] for row in diagnosed) >= EXACT * len(diagnosed)
        and sum(row["verdict"] == "inconclusive" for row in healthy) <= INCONCLUSIVE * len(healthy)
        and all(row["refusers"] for row in healthy if row["verdict"] == "fail")
    )


def summarise(half: str, folder: Path) -> bool:
    """Print the figures of one half, and say whether they meet the aims."""
    results = dict(parts.results(names := names_of(HALVES[half]), folder))
    rows = [row for rows in results.values() for row in rows]
    planted, healthy, diagnosed = ([row for row in rows if key in row] for key in ("fault", "healthy", "exact"))
    if not planted:
        return False
    ends = collections.Counter("warn" if r["verdict"] == "pass" and r["warnings"] else r["verdict"] for r in healthy)
    print(f"\nThe {half} half: {len(results)} of {len(names)} models, and {len(planted)} faults.")
    print(
        f"Of {len(healthy)} healthy exports, xrt fails {ends['fail']}, passes {ends['warn']} with a warning, ", end=""
    )
    print(f"and finds {ends['inconclusive']} inconclusive.\n")
    _print_table(planted, healthy)
    if diagnosed:
        print(claims.places(diagnosed))
    _print_shortfalls(planted, healthy)
    return _meets_aims(planted, healthy, diagnosed)


def main() -> int:
    parser = parts.parser(__doc__, "scorecard")
    parser.add_argument("--half", choices=list(HALVES))
    parser.add_argument("--faults", type=int, default=FAULTS, metavar="N", help=f"for each name; default {FAULTS}")
    parser.add_argument("--diagnose-every", type=int, default=4, metavar="N", help="locate each Nth fault; 0 for none")
    arguments = parser.parse_args()
    halves = [arguments.half] if arguments.half else list(HALVES)
    names = names_of(planting.available([name for half in halves for name in HALVES[half]]))
    with xrt.Workers() as workers, direct.Apart() as apart, tempfile.TemporaryDirectory() as scratch:
        parts.measure(names, arguments, lambda name: list(measure(name, arguments, workers, apart, Path(scratch))))
    met = [summarise(half, arguments.folder) for half in halves]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
