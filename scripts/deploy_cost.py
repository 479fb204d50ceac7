"""Compare xrt's export with stock tf2onnx's: file size and onnxruntime latency, as ratios measured in one run.

python scripts/deploy_cost.py [PATTERN]

Exits 1 if a ratio is above the limit.
"""

import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnxruntime
from applications import calibrated
from keras import layers

import xrt

LIMIT = 1.1
SECONDS_A_MODEL = 6.0


def transformer() -> keras.Model:
    x = y = keras.Input((64, 256))
    for _ in range(4):
        y = layers.LayerNormalization()(y + layers.MultiHeadAttention(4, 64)(y, y))
        # The approximate GELU, as stock cannot export the exact one.
        hidden = keras.ops.gelu(layers.Dense(1024)(y), approximate=True)
        y = layers.LayerNormalization()(y + layers.Dense(256)(hidden))
    return keras.Model(x, y)


def recurrent(*stack: Any) -> keras.Model:
    return keras.Sequential([keras.Input((100, 64)), *stack, layers.Dense(10)])


MODELS: dict[str, Callable[[], keras.Model]] = {
    "ResNet50": lambda: calibrated("ResNet50", 96, keras)[0],
    "MobileNetV2": lambda: calibrated("MobileNetV2", 96, keras)[0],
    "Transformer": transformer,
    "LSTM": lambda: recurrent(layers.LSTM(128, return_sequences=True), layers.LSTM(128)),
    "Bidirectional LSTM": lambda: recurrent(layers.Bidirectional(layers.LSTM(128, return_sequences=True))),
    "GRU": lambda: recurrent(layers.GRU(128)),
    "Masked LSTM": lambda: recurrent(layers.Masking(), layers.LSTM(128)),
    "LSTM with relu": lambda: recurrent(layers.LSTM(128, activation="relu")),
}


def latencies(paths: list[Path], x: np.ndarray) -> list[float]:
    """Median CPU times on one thread. The files take turns, so a busy machine slows both alike."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for path in paths]
    times: list[list[float]] = [[] for _ in paths]
    turns = list(zip(sessions, times))
    end = time.monotonic() + SECONDS_A_MODEL
    while time.monotonic() < end:
        turns.reverse()
        for session, taken in turns:
            feeds, start = {session.get_inputs()[0].name: x}, time.thread_time()
            session.run(None, feeds)
            taken.append(time.thread_time() - start)
    return [float(np.median(taken)) for taken in times]


def main(pattern: str) -> int:
    worst = 0.0
    print("| Model | Size / stock | Latency / stock |\n|---|---|---|")
    with xrt.Workers() as workers:
        for name in [name for name in MODELS if re.search(pattern, name)]:
            with tempfile.TemporaryDirectory() as folder:
                model, source, paths = MODELS[name](), Path(folder, "model.keras"), []
                model.save(source)
                for stock in (False, True):
                    out = Path(folder, f"stock-{stock}")
                    xrt.export(source, workers=workers, stock=stock, out=out, no_cache=True)
                    paths.append(out / "model.onnx")
                x = np.random.default_rng(0).standard_normal((1, *model.input_shape[1:]), np.float32)
                size, latency = np.divide(*[p.stat().st_size for p in paths]), np.divide(*latencies(paths, x))
            print(f"| {name} | {size:.2f} | {latency:.2f} |", flush=True)
            worst = max(worst, size, latency)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else ""))
