"""Measure xrt's catch rate and false alarms on planted faults and healthy exports, beside other pass rules.

    python -m scripts.scorecard [--half calibration|reporting] [--only MODEL ...] [--summary]

Architectures go to the two halves in turn. Limits may be tuned on the calibration half only. Each model's rows are
kept in exports/scorecard/, so an interrupted run resumes and two processes can share the work; delete that folder
to start again.
"""

import argparse
import collections
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import xrt
from scripts import planting

RESULTS = planting.EXPORTS / "scorecard"
SMALL = """
    mlp mlp_batch_norm cnn lenet unet feature_pyramid transformer causal_decoder lstm bidirectional_tagger gru
    simple_rnn resnet densenet mobilenet squeeze_excite inception xception vision_transformer convnext autoencoder
    generator text_cnn masked_bag wavenet video_cnn two_towers wide_and_deep mixer group_norm_cnn
""".split()
PRETRAINED = ["resnet18", "minilm"]
HALVES = {"calibration": (SMALL + PRETRAINED)[::2], "reporting": (SMALL + PRETRAINED)[1::2]}
# The smallest architectures have fewer places to plant a fault than this.
FAULTS, PRETRAINED_FAULTS = 37, 10
SEEDS = 2

Rule = Callable[[np.ndarray, np.ndarray], bool]
RULES: dict[str, Rule] = {
    "allclose 1e-5": lambda got, want: np.allclose(got, want, 1e-5, 1e-5),
    "allclose 1e-3": lambda got, want: np.allclose(got, want, 1e-3, 1e-3),
    "Polygraphy": lambda got, want: bool((np.abs(got - want) <= np.maximum(1e-5, 1e-5 * np.abs(want))).all()),
    "tract Approximate": lambda got, want: np.allclose(got, want, 5e-4, 1e-4),
    "NNSmith": lambda got, want: np.allclose(got, want, 1e-2, 1e-3),
    "PyTorch same(), first clause": lambda got, want: np.allclose(got, want, 1e-4, 1e-4),
}


class Peers:
    """The usual script: one batch of uniform floats, or of integers 0 and 1, judged by each rule in onnxruntime."""

    def __init__(self, model: Path, summary: Any) -> None:
        import keras
        import tensorflow as tf

        rng, self.feeds = np.random.default_rng(0), {}
        for port in summary.inputs:
            shape = [size or (32 if axis else 4) for axis, size in enumerate(port.shape)]
            self.feeds[port.name] = (rng.random(shape) if "float" in port.dtype else rng.integers(0, 2, shape)).astype(
                port.dtype
            )
        if model.is_dir():
            loaded = tf.saved_model.load(str(model))
            outputs = loaded.signatures["serving_default"](**self.feeds)
        else:
            outputs = keras.models.load_model(model)(
                self.feeds if len(self.feeds) > 1 else next(iter(self.feeds.values()))
            )
        self.expected = dict(zip([port.name for port in summary.outputs], map(np.asarray, tf.nest.flatten(outputs))))

    def alarms(self, path: Path, summary: Any) -> list[str]:
        feeds = {port.onnx: self.feeds[port.name] for port in summary.inputs if port.onnx}
        results = planting.run(path, feeds) or {}
        pairs = [(results.get(port.onnx), self.expected[port.name]) for port in summary.outputs]
        return [
            name
            for name, rule in RULES.items()
            if not all(got is not None and got.shape == want.shape and rule(got, want) for got, want in pairs)
        ]


def _optimised(source: Path, target: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(target), 4
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _renamed(source: Path, target: Path) -> None:
    onnx.save(onnx.compose.add_prefix(onnx.load(source), "other/"), target)


def healthy_variants(export: Path, scratch: Path, few: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Other right exports of the same model: by other opsets, by the stock converter, optimised, and renamed."""
    yield from [] if few else [(f"opset {opset}", {"opset": opset}) for opset in (15, 17)]
    for name, rewrite in (("optimised", _optimised), ("renamed", _renamed)):
        rewrite(export, scratch / "variant.onnx")
        yield name, {"onnx": scratch / "variant.onnx"}
    yield from [] if few else [("stock", {"stock": True})]


def measure(name: str, workers: xrt.Workers, scratch: Path) -> Iterator[dict[str, Any]]:
    def check(model: Path, out: str, **options: Any) -> xrt.Report:
        # Diagnosis never changes a verdict, so it is left out to save time.
        return xrt.check(model, workers=workers, out=scratch / out, no_cache=True, diagnosis_time=0, **options)

    def row(report: xrt.Report, path: Path, **facts: Any) -> dict[str, Any]:
        by_outputs = any(run.agrees is False for run in report.runs)
        said = {"verdict": report.verdict, "by_outputs": by_outputs, "headline": report.models[0].headline}
        return {"model": name, **facts, **said, "alarms": peers.alarms(path, report.models[0])}

    for seed in range(1 if name in PRETRAINED else SEEDS):
        model = planting.model_path(name, seed)
        own = check(model, "own")
        peers, export = Peers(model, own.models[0]), scratch / "own" / "model.onnx"
        yield row(own, export, healthy="own export")
        for variant, options in healthy_variants(export, scratch, name in PRETRAINED):
            report = check(model, "run", **options)
            # A file that the checker or a runtime refuses is a fact about that file, and no healthy export.
            refused = any(f.kind in ("invalid-graph", "cannot-run") for f in report.findings)
            yield row(report, scratch / "run" / "model.onnx", **{"refused" if refused else "healthy": variant})
        count = PRETRAINED_FAULTS if name in PRETRAINED else -(-FAULTS // SEEDS)
        for fault in planting.silent_faults(own, count, seed, scratch / "broken.onnx"):
            report = check(model, "run", onnx=scratch / "broken.onnx")
            yield row(report, scratch / "broken.onnx", fault=fault.kind, node=fault.node, seed=seed)


def summarise(half: str) -> bool:
    files = [path for name in HALVES[half] if (path := RESULTS / f"{name}.json").exists() and path.stat().st_size]
    rows = [row for path in files for row in json.loads(path.read_text())]
    planted, healthy = ([row for row in rows if key in row] for key in ("fault", "healthy"))
    if not planted:
        return False

    def line(rule: str, alarm: Callable[[dict[str, Any]], bool]) -> str:
        caught = sum(map(alarm, planted))
        return f"| {rule} | {caught} ({caught / len(planted):.1%}) | {sum(map(alarm, healthy))} |"

    unsure = sum(row["verdict"] == "inconclusive" for row in healthy)
    print(f"\nThe {half} half: {len(files)} architectures, {len(planted)} faults, ", end="")
    print(f"{len(healthy)} healthy exports ({unsure} inconclusive).\n")
    print("| Rule | Faults caught | False alarms |\n|---|---|---|")
    print(line("xrt", lambda row: row["verdict"] == "fail"))
    print(line("xrt, by outputs alone", lambda row: row["by_outputs"]))
    print("\n".join(line(rule, lambda row, rule=rule: rule in row["alarms"]) for rule in RULES))
    for row in rows:
        if row["verdict"] != ("fail" if "fault" in row else "pass") and "refused" not in row:
            what = row.get("healthy") or (row["fault"], row["node"], row["seed"])
            print(f"- {row['model']}, {what}: {row['verdict']}: {row['headline']}")
    print("Left out as refused:", dict(collections.Counter(row["refused"] for row in rows if "refused" in row)))
    missed = sum(row["verdict"] != "fail" for row in planted)
    return (
        missed <= 0.01 * len(planted)
        and unsure <= 0.02 * len(healthy)
        and all(row["verdict"] != "fail" for row in healthy)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--half", choices=list(HALVES))
    parser.add_argument("--only", nargs="+", metavar="MODEL")
    parser.add_argument("--summary", action="store_true", help="print the tables from the rows already there")
    arguments = parser.parse_args()
    halves = [arguments.half] if arguments.half else list(HALVES)
    RESULTS.mkdir(parents=True, exist_ok=True)
    with xrt.Workers() as workers, tempfile.TemporaryDirectory() as scratch:
        for name in [] if arguments.summary else arguments.only or [name for half in halves for name in HALVES[half]]:
            try:
                (RESULTS / f"{name}.json").touch(exist_ok=False)  # claims it
            except FileExistsError:
                continue
            try:
                (RESULTS / f"{name}.json").write_text(json.dumps(list(measure(name, workers, Path(scratch))), indent=1))
            except BaseException:
                (RESULTS / f"{name}.json").unlink()
                raise
            shutil.rmtree(Path(scratch) / "own")
    met = [summarise(half) for half in halves]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
