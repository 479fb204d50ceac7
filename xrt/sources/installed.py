"""What an interpreter has installed, learnt without importing any of it."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
from collections.abc import Sequence

from xrt.core.installation import Installed, Plugin
from xrt.sources.tensorflow import plugins

# Beside the runtimes' own.
PACKAGES = ("tf2onnx", "onnx", "numpy", "protobuf", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def describe(packages: Sequence[str]) -> Installed:
    versions = {}
    for name in (*packages, *PACKAGES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    found = tuple(Plugin(**plugin) for plugin in plugins.installed())
    return Installed(platform.python_version(), f"{platform.system()} {platform.machine()}", versions, found)
