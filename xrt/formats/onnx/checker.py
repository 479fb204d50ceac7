"""ONNX's own checker. It runs in a worker because a damaged file can crash it."""

from __future__ import annotations

import onnx


def about() -> str:
    return onnx.__version__


def check(path: str, expanded: str | None = None) -> str | None:
    """The full checker's complaint, which includes strict shape inference, or None.

    Inference takes no sparse weight for a tensor, though runtimes do, so it is given the `expanded` model instead.
    """
    try:
        onnx.checker.check_model(path, full_check=not expanded)
        if expanded:
            onnx.checker.check_model(expanded, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return str(error)
    return None
