"""What the measuring scripts share: saved models with their exports, and faults that still load and run."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import xrt
from scripts import direct, faults, pretrained


def available(names: list[str]) -> list[str]:
    """The names without the pretrained models that nobody has saved."""
    if missing := [name for name in names if name in pretrained.PRESETS and not (pretrained.FOLDER / name).exists()]:
        print(f"Left out: {', '.join(missing)}. Save them with scripts/pretrained.py --save.", flush=True)
    return [name for name in names if name not in missing]


def model_path(name: str, seed: int, folder: Path) -> Path:
    """A model of the zoo, saved under `folder` on first use, or one that scripts/pretrained.py has saved."""
    if name in pretrained.PRESETS:
        return pretrained.FOLDER / name
    if not (path := folder / "models" / f"{name}-{seed}.keras").exists():
        from scripts import zoo

        zoo.save(name, path.with_suffix(".partial.keras"), seed).replace(path)
    return path


def run(path: Path, feeds: direct.Arrays) -> direct.Arrays | None:
    try:
        return direct.in_onnxruntime(path)({port.name: feeds[port.name] for port in onnx.load(path).graph.input})
    except Exception:  # onnxruntime's errors share no other base class
        return None


def silent_faults(report: xrt.Report, count: int, seed: int, path: Path) -> Iterator[faults.Fault]:
    """Write to `path`, in turn, faults in this check's export that no checker or runtime would complain of."""
    folder = Path(report.models[0].folder)
    feeds = {name: np.concatenate([array] * 3) for name, array in np.load(folder / "io.npz").items()}
    healthy = run(folder / "model.onnx", feeds)

    def is_silent(fault: faults.Fault) -> bool:
        onnx.save(fault.model, path)
        try:
            onnx.checker.check_model(path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return False
        results = run(path, feeds)
        return results is not None and all(results[name].shape == array.shape for name, array in healthy.items())

    return itertools.islice(filter(is_silent, faults.faults(onnx.load(folder / "model.onnx"), seed)), count)
