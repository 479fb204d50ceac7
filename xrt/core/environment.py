"""The environment that a check ran in: versions, plugins, accelerators and the flags that change numerics."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xrt.core.report import Environment

VERSION = "0.1.0"
NUMERIC_FLAGS = {
    "TF_ENABLE_ONEDNN_OPTS": "turns oneDNN's kernels and graph rewrites on or off",
    "ONEDNN_DEFAULT_FPMATH_MODE": "lets oneDNN compute float32 in a narrower type",
    "TF_SET_ONEDNN_FPMATH_MODE": "lets oneDNN compute float32 in a narrower type",
    "ONEDNN_MAX_CPU_ISA": "limits the instructions that oneDNN uses",
    "TF_ENABLE_ZENDNN_OPTS": "turns the zentf plugin's graph rewrites on",
    "TF_XLA_FLAGS": "can compile every graph with XLA",
    "XLA_FLAGS": "changes what XLA generates, fast math included",
    "NVIDIA_TF32_OVERRIDE": "0 turns TF32 off for the whole process",
    "TF_ENABLE_AUTO_MIXED_PRECISION": "rewrites float32 graphs to float16 on a GPU",
    "TF_DETERMINISTIC_OPS": "chooses deterministic GPU kernels",
    "TF_CUDNN_DETERMINISTIC": "chooses deterministic cuDNN algorithms",
    "TF_USE_LEGACY_KERAS": "makes tf.keras mean Keras 2",
    "CUDA_VISIBLE_DEVICES": "hides GPUs",
    "ORT_TENSORRT_FP16_ENABLE": "lets TensorRT compute in float16",
    "ORT_TENSORRT_INT8_ENABLE": "lets TensorRT compute in int8",
}


@dataclass(frozen=True)
class Plugin:
    path: str
    package: str | None = None
    version: str | None = None
    # The environment variable that loads it, if no site folder does.
    variable: str | None = None

    @property
    def library(self) -> str:
        return Path(self.path).name

    @property
    def switch(self) -> str:
        """How to turn it off."""
        if self.variable:
            return f"unset {self.variable}"
        return f"pip uninstall {self.package}" if self.package else f"move {self.path} out of that folder"

    def __str__(self) -> str:
        return self.library + (f" ({self.package} {self.version})" if self.package else "")


def has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if sys.platform == "win32":
        return shutil.which("nvidia-smi") is not None
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/dxg").exists()  # the latter under WSL


def plugins_of(described: Mapping[str, Any]) -> list[Plugin]:
    return [Plugin(**plugin) for plugin in described["plugins"]]


def record(own: Mapping[str, Any], other: Mapping[str, Any] | None = None) -> Environment:
    """`own` and `other` are what workers said of xrt's environment and of the one from --python."""
    flags = {name: os.environ[name] for name in NUMERIC_FLAGS if name in os.environ}
    versions = dict(own["versions"])
    if other:
        versions.update(
            {f"{name} (--python)": v for name, v in {"python": other["python"], **other["versions"]}.items()}
        )
    plugins = tuple(map(str, plugins_of(other or own)))
    return Environment(
        xrt=VERSION, python=own["python"], platform=own["platform"], versions=versions, flags=flags, plugins=plugins
    )
