"""What an interpreter has installed, learnt without importing any of it."""

from __future__ import annotations

import importlib.metadata
import platform
from typing import Any

from xrt.sources.tensorflow import plugins

PACKAGES = """
    tensorflow tensorflow-cpu tensorflow-macos tensorflow-intel tf-nightly tensorflow-metal keras tf-keras keras-hub
    tf2onnx onnx onnxruntime onnxruntime-gpu onnxruntime-directml onnxruntime-openvino tract numpy protobuf
    nvidia-cudnn-cu12 nvidia-cudnn-cu13 zentf intel-extension-for-tensorflow tensorflow-directml-plugin
"""


def describe() -> dict[str, Any]:
    versions = {}
    for name in PACKAGES.split():
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "versions": versions,
        "plugins": plugins.installed(),
    }
