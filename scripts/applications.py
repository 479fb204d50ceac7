"""Check the smallest model of each keras.applications family, and rewrite that table in docs/layers.md.

python -m scripts.applications [PATTERN]

With a pattern, only the matching models run and the docs are left alone.
"""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import xrt
from scripts.support_table import remarks, replace_section, versions

# Each with an image size that it accepts and that leaves its last layers more than one pixel.
MODELS = {
    "ConvNeXtTiny": 64,
    "DenseNet121": 64,
    "EfficientNetB0": 64,
    "EfficientNetV2B0": 64,
    "InceptionResNetV2": 107,
    "InceptionV3": 107,
    "MobileNet": 64,
    "MobileNetV2": 64,
    "MobileNetV3Small": 64,
    "NASNetMobile": 64,
    "ResNet50": 64,
    "ResNet50V2": 64,
    "VGG16": 64,
    "VGG19": 64,
    "Xception": 71,
}
CALIBRATION_ROWS = 16


def calibrated(name: str, size: int, keras: Any) -> tuple[Any, np.ndarray]:
    """The model and some images. Uncalibrated, most of these give one output for every input, which proves nothing."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3), classes=10)
    rng = np.random.default_rng(0)
    # Rows that differ in colour and contrast stay different after pooling, as photographs do.
    colours, contrasts = (
        rng.uniform(64, 192, (CALIBRATION_ROWS, 1, 1, 3)),
        rng.uniform(0, 64, (CALIBRATION_ROWS, 1, 1, 1)),
    )
    images = (colours + contrasts * rng.uniform(-1, 1, (CALIBRATION_ROWS, size, size, 3))).astype(np.float32)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
        if type(layer).__name__ == "LayerScale":  # it starts at 1e-6, which would hide every block of ConvNeXt
            layer.set_weights([np.full_like(layer.get_weights()[0], 0.5)])
    model(images, training=True)
    return model, images


def main(pattern: str | None) -> None:
    import keras

    rows, passed = [], 0
    with xrt.Workers() as workers:
        for name, size in MODELS.items():
            if pattern and not re.search(pattern, name):
                continue
            model, images = calibrated(name, size, keras)
            with tempfile.TemporaryDirectory() as folder:
                path, port = Path(folder, f"{name}.keras"), model.inputs[0]._keras_history[0].name
                model.save(path)
                options = {"inputs": [{port: images[:2]}], "range": {port: (0, 255)}, "on": ["ort", "tract"]}
                report = xrt.check(path, workers=workers, out=Path(folder, "run"), no_cache=True, **options)
            passed += report.verdict is xrt.Verdict.PASS
            rows.append(f"| {name} | {size} | {report.verdict} | {', '.join(report.mendings)} | {remarks(report)} |")
            print(rows[-1], flush=True)
    summary = f"**{passed} of {len(rows)} models pass** in onnxruntime and tract."
    print(summary)
    if not pattern:
        head = [f"{summary} Measured with {versions(report)}.", "", "| Model | Pixels | Verdict | Mendings | Remarks |"]
        replace_section("applications", "\n".join([*head, "|---|---|---|---|---|", *rows]))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
