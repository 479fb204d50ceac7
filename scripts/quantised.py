"""Quantise trained models in every mode, plant faults, and hold xrt's verdicts against a plain measurement.

    python -m scripts.quantised [--part 1/2]

`resnet18` and `minilm` need `python scripts/pretrained.py --save` first. It resumes.
"""

import logging
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import xrt
from scripts import parts, pretrained
from scripts.quantisers import FAULTS, MODES, Rows

LIMIT, ROWS = 0.03, 256
SMALL = ("mlp", "cnn", "separable", "attention", "conv1d", "lstm", "text")
# These take minutes a file, so they get one mode of each kind.
LARGE = {
    "resnet18": ("qdq-per-channel", "operator", "dynamic-uint8", "float16", "weight-scale", "narrow-calibration"),
    "minilm": ("qdq-reduced", "dynamic", "blocks", "float16", "weight-zero-point", "activation-scale"),
}


def _body(name: str, x: Any) -> Any:
    from keras import layers

    if name == "mlp":
        return layers.Dense(32, "relu")(layers.BatchNormalization()(layers.Dense(64, "tanh")(layers.Flatten()(x))))
    if name in ("cnn", "separable"):
        kind = layers.Conv2D if name == "cnn" else layers.SeparableConv2D
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.5)(layers.Conv2D(16, 3, padding="same")(x)))
        return layers.Flatten()(layers.MaxPool2D()(x + layers.ReLU(6)(kind(16, 3, padding="same")(x))))
    if name == "conv1d":
        return layers.Flatten()(layers.Conv1D(16, 3, 2, activation="swish")(layers.Conv1D(16, 3, activation="relu")(x)))
    if name == "lstm":
        return layers.LSTM(32)(layers.Dense(16, "relu")(x))
    x = layers.Embedding(50, 16)(x) if name == "text" else layers.Dense(16)(x)
    return layers.Flatten()(layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x)))


def trained(name: str, path: Path) -> Rows:
    """A classifier of noisy copies of five patterns. Returns rows that it was not trained on."""
    import keras

    keras.utils.set_random_seed(0)
    rng, shape = np.random.default_rng(0), (8, 8, 3) if name in ("cnn", "separable") else (10, 6)
    labels = rng.integers(0, 5, 4 * ROWS)
    rows = (0.35 * rng.normal(size=(5, *shape))[labels] + rng.normal(size=(len(labels), *shape))).astype(np.float32)
    if name == "text":
        rows = np.where(rng.random((len(labels), 10)) < 0.4, labels[:, None], rng.integers(0, 50, (len(labels), 10)))
    x = keras.Input(rows.shape[1:], dtype=rows.dtype.name, name="x")
    model = keras.Model(x, keras.layers.Dense(5, "softmax")(_body(name, x)))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(rows[ROWS:], labels[ROWS:], epochs=8, verbose=0)
    model.save(path)
    return {"x": rows[:ROWS]}


def _made_up(name: str) -> Rows:
    """No data set is at hand, so images are smooth noise and texts are random words."""
    rng = np.random.default_rng(0)
    if name == "resnet18":
        return {"images": np.kron(rng.normal(size=(12, 14, 14, 3)), np.ones((1, 16, 16, 1))).astype(np.float32)}
    ids = rng.integers(1000, 20000, (8, 32), np.int32)
    return {"token_ids": ids, "padding_mask": np.ones_like(ids), "segment_ids": np.zeros_like(ids)}


def prepared(name: str, folder: Path, workers: xrt.Workers) -> tuple[Path, Path, Rows]:
    """The source, the float file that is quantised, and the rows. A large model's source is that file."""
    source, file = folder / f"{name}.keras", folder / name / "model.onnx"
    if not file.exists():
        np.savez(folder / f"{name}.npz", **(_made_up(name) if name in LARGE else trained(name, source)))
        xrt.export(pretrained.FOLDER / name if name in LARGE else source, out=file.parent, workers=workers)
    return file if name in LARGE else source, file, dict(np.load(folder / f"{name}.npz"))


def plain_loss(file: Path, quantised: Path, rows: Rows) -> float:
    """By onnxruntime and NumPy alone: the share of decisions changed or, for an encoder, the distortion."""
    import onnxruntime

    sessions = (onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]) for path in (file, quantised))
    before, after = (session.run(None, rows) for session in sessions)
    if len(before) == 1:
        return float(np.mean(before[0].argmax(-1) != after[0].argmax(-1)))
    return max(float(np.mean((a - b) ** 2) / np.var(a) / 2) for a, b in zip(before, after))


def measure(name: str, folder: Path, workers: xrt.Workers) -> dict[str, Any]:
    model, way = name.split("+")
    source, file, rows = prepared(model, folder, workers)
    path = folder / f"{name}.onnx"
    try:
        MODES.get(way, MODES["qdq-reduced"])(file, path, rows)
        planted = FAULTS[way](path) if way in FAULTS else []
        loss = plain_loss(file, path, rows)
    except Exception as error:  # the quantiser raises, or makes a file that its own runtime refuses
        return {"outcome": "no file", "said": str(error)[:200]}
    options = {"inputs": [rows], "only_inputs": model in LARGE, "on": "ort", "max_drop": LIMIT, "no_cache": True}
    report = xrt.check(source, onnx=path, out=folder / "runs" / name, workers=workers, **options)
    found = [finding for finding in report.findings if finding.severity != "note"]
    if planted:
        outcome = "fault named" if any({*planted} & {*finding.nodes} for finding in found) else "FAULT NOT NAMED"
    elif any(finding.code in ("wrong-levels", "wrong-optimisation") for finding in found):
        outcome = "RUNTIME BLAMED"
    elif loss <= LIMIT:
        outcome = "within, passed" if report.verdict == "pass" else "WITHIN, NOT PASSED"
    else:
        outcome = "beyond, failed" if report.verdict == "fail" else "BEYOND, NOT FAILED"
    codes = [finding.code for finding in found]
    print(f"{name}: {outcome}, loss {loss:.4f}, {report.models[0].seconds:.0f} s, {codes}", flush=True)
    return {"outcome": outcome, "loss": loss, "said": report.models[0].headline, "codes": codes}


def main() -> int:
    arguments = parts.parser(__doc__, "quantised").parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    names = [f"{model}+{way}" for model in SMALL for way in (*MODES, *FAULTS)]
    names += [f"{model}+{way}" for model, ways in LARGE.items() for way in ways]
    with xrt.Workers() as workers:
        parts.measure(names, arguments, lambda name: measure(name, arguments.folder, workers))
    results = dict(parts.results(names, arguments.folder))
    for outcome, count in Counter(row["outcome"] for row in results.values()).most_common():
        print(
            count, outcome, *(name for name, row in results.items() if row["outcome"] == outcome and outcome.isupper())
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
