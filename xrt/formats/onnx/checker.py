"""ONNX's own checker. It runs in a worker because a damaged file can crash it."""

from __future__ import annotations

import onnx


def about() -> str:
    return onnx.__version__


def check(path: str) -> str | None:
    """The full checker's complaint, which includes strict shape inference, or None."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return str(error)
    return None
