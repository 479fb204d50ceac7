"""Run xrt beside the hand-written check, and report ratios of wall time and of the process tree's peak memory.

    scripts/benchmark [mlp] [resnet50] [diagnosis] [distilbert] [scaling] [large] [photo] [scan]

With no argument, the first two run. distilbert needs `scripts/pretrained.py --save` first.
"""

import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / "exports" / "benchmark"
XRT = [sys.executable, "-m", "xrt"]
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    memory: float
    code: int


def measure(*command: object, cache: Path | None = None, weigh: bool = False, cwd: Path = ROOT) -> Cost:
    """With `weigh`, memory is the peak of the summed resident sizes of the command and all its descendants.

    Watching that takes CPU time from the command, so the runs that are timed against the baseline are not weighed.
    """
    before, start, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0
    env = {**os.environ, **({"XRT_CACHE_DIR": str(cache)} if cache else {})}
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env, cwd=cwd
    )
    while weigh and process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        time.sleep(POLL_SECONDS)
    process.wait()
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Cost(wall, cpu, peak / 2**30, process.returncode)


# What no check can go below: import TensorFlow, load the model and run it once.
FLOOR = """
import sys, tensorflow as tf
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
specs = serve.structured_input_signature[1]
serve(**{name: tf.zeros([size or 1 for size in spec.shape]) for name, spec in specs.items()})
"""


def build(name: str, path: Path) -> None:
    """Runs in a process of its own, so that this one stays out of the measurements."""
    import keras

    keras.utils.set_random_seed(name.endswith("retrained") + 0)
    if name == "photo":
        model = keras.Sequential([keras.Input((3000, 3000, 3), name="x"), keras.layers.Conv2D(3, 1)])
    elif name.startswith("resnet50"):
        model = keras.applications.ResNet50(weights=None)
        for layer in model.layers:  # uncalibrated, its outputs would not depend on its inputs
            layer.momentum = 0.0
        model(np.random.default_rng(0).standard_normal((4, 224, 224, 3), np.float32), training=True)
    else:
        depth, width = map(int, name.split("-")[1:]) if "-" in name else (1, 64)
        hidden = [
            keras.layers.Dense(width, "tanh", kernel_initializer="orthogonal" if width < 1000 else "lecun_uniform")
            for _ in range(depth)
        ]
        model = keras.Sequential([keras.Input((100,), name="x"), *hidden, keras.layers.Dense(1, "sigmoid")])
    model.export(path, verbose=False)


def model(name: str) -> Path:
    if not (MODELS / name).exists():
        subprocess.run(
            [sys.executable, "-m", "scripts.speed", "--build", name], check=True, capture_output=True, cwd=ROOT
        )
    return MODELS / name


def row(work: str, ours: float, theirs: float, unit: str, target: float, floor: float | None = None) -> bool:
    """`target` is the ratio above which the script exits 1."""
    ratio, least = ours / theirs, f"{floor / theirs:.2f}" if floor else ""
    print(f"| {work} | {ours:.2f} {unit} | {theirs:.2f} {unit} | {ratio:.2f} | {least} |", flush=True)
    return ratio <= target


def checked(path: Path, scratch: Path, *options: object, expect: int = 0, weigh: bool = False) -> Cost:
    cost = measure(*XRT, "check", path, "--out", scratch / "run", *options, cache=scratch / "cache", weigh=weigh)
    if cost.code != expect:
        raise SystemExit(f"xrt check {path} exited {cost.code}, not {expect}")
    return cost


def against_baseline(
    name: str, title: str, scratch: Path, repeats: int, targets: tuple[float, float | None]
) -> list[bool]:
    path, runs = model(name), []
    baseline, floor = (sys.executable, "-m", "scripts.baseline", path), (sys.executable, "-c", FLOOR, path)
    for index in range(repeats):
        folder = scratch / f"{name}{index}"
        runs.append(
            (
                measure(*baseline),
                checked(path, folder),
                checked(path, folder),
                measure(*floor),
            )
        )
    theirs, cold, again, least = (statistics.median(run[which].wall for run in runs) for which in range(4))
    met = [
        row(f"{title}, cold", cold, theirs, "s", targets[0], least),
        row(f"{title}, unchanged", again, theirs, "s", 0.2),
    ]
    if targets[1]:
        ours = checked(path, scratch / "weighed", weigh=True).memory
        memory, least = (measure(*command, weigh=True).memory for command in (baseline, floor))
        met.append(row(f"{title}, peak memory", ours, memory, "GiB", targets[1], least))
        paths = [model(name), model(f"{name}-retrained")] * 2
        ours, least = _kept(paths, scratch), _kept_floor(paths)
        met.append(row(f"{title}, new weights in a kept process", ours, theirs, "s", 0.15, least))
    return met


def _kept(paths: list[Path], scratch: Path) -> float:
    """What `--watch` does after a save."""
    import xrt

    with xrt.Workers() as workers:
        reports = [xrt.check(path, workers=workers, out=scratch / "kept", no_cache=True) for path in paths]
    if any(report.exit_code for report in reports):
        raise SystemExit(f"A check of {paths[0].name} did not pass")
    return statistics.median(report.models[0].seconds for report in reports[1:])


def _kept_floor(paths: list[Path]) -> float:
    script = f"import sys, timeit\nfor sys.argv[1] in sys.argv[1:]: print(timeit.timeit({FLOOR!r}, number=1))"
    times = subprocess.run([sys.executable, "-c", script, *paths], check=True, capture_output=True).stdout.split()
    return statistics.median(map(float, times[1:]))


def diagnosis(scratch: Path) -> list[bool]:
    import onnx

    import xrt
    from scripts import faults

    path = model("resnet50")
    checked(path, scratch, "--no-cache")
    healthy = onnx.load(scratch / "run" / "model.onnx")
    padded = [
        n.name
        for n in healthy.graph.node
        if n.op_type == "Conv" and any(any(a.ints) for a in n.attribute if a.name == "pads")
    ]
    planted = padded[len(padded) // 2]
    onnx.save(faults.plant(healthy, "pads", planted), scratch / "broken.onnx")
    runs = [
        (
            measure(sys.executable, "-c", FLOOR, path),
            checked(path, scratch, "--no-cache"),
            checked(path, scratch, "--no-cache", "--onnx", scratch / "broken.onnx", expect=1),
        )
        for _ in range(3)
    ]
    least, passing, failing = (statistics.median(cost.wall for cost in costs) for costs in zip(*runs))
    finding = xrt.Report.model_validate_json((scratch / "run" / "report.json").read_text()).findings[0]
    size = len(onnx.load(scratch / "run" / "repro" / "model.onnx").graph.node)
    outcome = "located" if finding.nodes == (planted,) else "MISSED"
    title = f"ResNet50, a fault {outcome} and reduced to {size} of {len(healthy.graph.node)} nodes, against a pass"
    return [row(title, failing, passing, "s", 1.8, least), finding.nodes == (planted,), size <= 5]


def distilbert(scratch: Path) -> list[bool]:
    """Both commands whole, imports and loading included."""
    path = ROOT / "exports" / "pretrained" / "distilbert"
    ours = measure(*XRT, "export", path, "--out", scratch / "run", "--no-cache")
    stock = ["-m", "tf2onnx.convert", "--saved-model", path, "--opset", 18, "--output", scratch / "stock.onnx"]
    theirs = measure(sys.executable, *stock)
    if ours.code or theirs.code:
        raise SystemExit(f"For {path}, xrt export exited {ours.code} and tf2onnx exited {theirs.code}")
    return [row("DistilBERT, `xrt export` against the tf2onnx command", ours.wall, theirs.wall, "s", 0.1)]


def scaling(scratch: Path) -> list[bool]:
    for rows in (20_000, 200_000):
        np.save(scratch / f"{rows}.npy", np.random.default_rng(0).standard_normal((rows, 100), np.float32))
    pairs = {
        "weights": [(model("mlp-2-3162"),), (model("mlp-2-10000"),)],
        "nodes": [(model("mlp-50-32"),), (model("mlp-500-32"),)],
        "input rows": [(model("mlp"), "--inputs", scratch / f"{rows}.npy") for rows in (20_000, 200_000)],
    }
    met = []
    for what, runs in pairs.items():
        small, large = (checked(path, scratch, "--no-cache", *options, weigh=True) for path, *options in runs)
        met += [row(f"Ten times the {what}, time", large.wall, small.wall, "s", 12)]
        met += [row(f"Ten times the {what}, memory", large.memory, small.memory, "GiB", 12)]
    return met


def _weighed(name: str, scratch: Path) -> tuple[Cost, float]:
    path = model(name)
    return checked(path, scratch, "--no-cache", weigh=True), measure(
        sys.executable, "-c", FLOOR, path, weigh=True
    ).memory


def large(scratch: Path) -> list[bool]:
    cost, floor = _weighed("mlp-7-10000", scratch)
    size = (scratch / "run" / "model.onnx.data").stat().st_size / 2**30
    return [
        row(
            f"A large model in {cost.wall:.0f} s, peak memory against its weights", cost.memory, size, "GiB", 2.5, floor
        )
    ]


def photo(scratch: Path) -> list[bool]:
    cost, floor = _weighed("photo", scratch)
    title = f"A 1x1 convolution on 3000 x 3000 x 3 in {cost.wall:.0f} s, peak memory against the floor"
    return [row(title, cost.memory, floor, "GiB", 2.5e9 / 2**30 / floor, floor)]


def scan(scratch: Path) -> list[bool]:
    """The first scan only makes the environments."""
    path, every = model("mlp"), ("--on", "tract>=0.19", "--out", scratch / "scan")
    scans = [measure(*XRT, "check", path, *every) for _ in range(2)]
    if scans[1].code > 1:
        raise SystemExit(f"The scan exited {scans[1].code}")
    plain = checked(path, scratch, "--no-cache")
    return [row("Two-layer MLP on every tract release, against a plain check", scans[1].wall, plain.wall, "s", 10)]


WORK = {
    "mlp": lambda scratch: against_baseline("mlp", "Two-layer MLP", scratch, 3, (0.5, None)),
    "resnet50": lambda scratch: against_baseline("resnet50", "ResNet50 at 224 px", scratch, 3, (0.25, 0.22)),
    "diagnosis": diagnosis,
    "distilbert": distilbert,
    "scaling": scaling,
    "large": large,
    "photo": photo,
    "scan": scan,
}


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--build"]:
        build(arguments[1], MODELS / arguments[1])
        return 0
    if not set(arguments) <= set(WORK):
        raise SystemExit(__doc__)
    print("| Work | xrt | Against | Ratio | Floor |\n|---|---|---|---|---|")
    met = []
    MODELS.mkdir(parents=True, exist_ok=True)
    for name in arguments or ["mlp", "resnet50"]:
        with tempfile.TemporaryDirectory(dir=MODELS.parent) as scratch:
            met += WORK[name](Path(scratch))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
