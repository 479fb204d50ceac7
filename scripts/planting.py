"""What the measuring scripts share: saved models with their exports, and faults that still load and run."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import xrt
from scripts import faults

EXPORTS = Path(__file__).resolve().parent.parent / "exports"


def model_path(name: str, seed: int = 0) -> Path:
    """A model of the zoo, saved on first use, or one that scripts/pretrained.py has saved."""
    if (pretrained := EXPORTS / "pretrained" / name).exists():
        return pretrained
    if not (path := EXPORTS / "zoo" / f"{name}-{seed}.keras").exists():
        from scripts import zoo

        if name not in zoo.ARCHITECTURES:
            raise SystemExit(f"{name} is missing: run scripts/pretrained.py --save first.")
        zoo.save(name, path, seed)
    return path


def run(path: Path, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray] | None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = session.run(None, {port.name: feeds[port.name] for port in session.get_inputs()})
    except Exception:  # onnxruntime's errors share no other base class
        return None
    return dict(zip([port.name for port in session.get_outputs()], results))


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
