"""onnxruntime's execution providers: their names, their order in a session, and a repro that really uses them."""

from __future__ import annotations

import sys
from typing import Any

from xrt.extend import Devices

SUFFIX = "ExecutionProvider"
CPU, CUDA, TENSORRT = (name + SUFFIX for name in ("CPU", "CUDA", "Tensorrt"))
_NAMES = """
    CPU CUDA Tensorrt NvTensorRTRTX CoreML Dml ROCM MIGraphX OpenVINO Dnnl QNN Xnnpack Nnapi WebGpu VitisAI ACL CANN
"""
NAMES = {name.lower(): name + SUFFIX for name in _NAMES.split()}

_SCRIPT = """\
def run(path, feeds, outputs):
    import onnxruntime as ort

    options = ort.SessionOptions(){before}
    feeds = {{n: np.char.decode(v, "utf-8").astype(object) if v.dtype.kind == "S" else v for n, v in feeds.items()}}
    session = ort.InferenceSession(path, options, providers={providers!r}){after}
    return session.run(outputs, feeds)
"""
_PLAIN = "\n    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"
_PRELOAD = '\n    getattr(ort, "preload_dlls", lambda: None)()  # finds CUDA and cuDNN when pip installed them'
_ON_DEVICE = """
    session.disable_fallback()
    if {0!r} not in session.get_providers():
        print({0!r}, "did not start, so this run would say nothing of the fault.")
        sys.exit(CANNOT_TELL)"""


def chain(name: str, index: str, tf32: bool) -> list[tuple[str, dict[str, Any]]]:
    """TensorRT hands what it cannot build to CUDA, as it would in a deployment."""
    settings = {"device_id": int(index)} if index else {}
    cuda = [(CUDA, {**settings, "use_tf32": int(tf32)})] * (name in (CUDA, TENSORRT))
    return [*[(name, settings)] * (name not in (CPU, CUDA)), *cuda, (CPU, {})]


def script(mode: str, device: str | None) -> str:
    kind, _, index = (device or "cpu").partition(":")
    name = NAMES[kind]
    before = _PLAIN * (mode == "noopt") + _PRELOAD * (name in (CUDA, TENSORRT))
    after = _ON_DEVICE.format(name) if device else ""
    return _SCRIPT.format(before=before, providers=chain(name, index, tf32=False), after=after)


def _spell(kind: str, index: str) -> str:
    short = kind.lower().removesuffix(SUFFIX.lower())
    if short not in NAMES:
        raise ValueError(f"onnxruntime has no provider {kind}.", f"Choose from {', '.join(NAMES)}.")
    return f"{short}:{index}" if index else short


def _present(nvidia: bool, every: bool) -> list[str]:
    return ["cuda", *["tensorrt"] * every] if nvidia else ["coreml"] * (sys.platform == "darwin")


def _tf32_advice(device: str) -> str:
    return 'providers=[("CUDAExecutionProvider", {"use_tf32": 0})]' if "cuda" in device else "NVIDIA_TF32_OVERRIDE=0"


DEVICES = Devices(
    spell=_spell,
    present=_present,
    half=("coreml", "qnn", "nnapi"),
    tf32_advice=_tf32_advice,
    tf32_variables={"NVIDIA_TF32_OVERRIDE": "0"},  # TensorRT reads it nowhere else
    nvidia="CUDA",
    install=lambda listed: (
        "pip uninstall onnxruntime, then " * (not listed) + "pip install 'onnxruntime-gpu[cuda,cudnn]'"
    ),
)
