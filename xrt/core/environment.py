"""The environment that a check ran in: versions, plugins, accelerators and the flags that change numerics."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from xrt.core import registry
from xrt.core.installation import Installed
from xrt.core.report import Environment

VERSION = "0.1.0"


def has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if sys.platform == "win32":
        return shutil.which("nvidia-smi") is not None
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/dxg").exists()  # the latter under WSL


def flags_set() -> dict[str, str]:
    return {name: os.environ[name] for name in registry.flags() if name in os.environ}


def record(own: Installed, other: Installed | None = None) -> Environment:
    """`own` and `other` are what workers said of xrt's environment and of the one from --python."""
    versions = dict(own.versions)
    if other:
        versions |= {f"{name} (--python)": v for name, v in {"python": other.python, **other.versions}.items()}
    plugins = tuple(map(str, (other or own).plugins))
    return Environment(
        xrt=VERSION, python=own.python, platform=own.platform, versions=versions, flags=flags_set(), plugins=plugins
    )
