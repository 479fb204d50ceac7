"""Check a TensorFlow or Keras model's ONNX export, and say who broke it, where and why."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xrt.api import CheckFailed, assert_passes, check, check_many, export
    from xrt.core.acceptance import Acceptance
    from xrt.core.environment import VERSION as __version__
    from xrt.core.errors import UsageError
    from xrt.core.keywords import CheckOptions
    from xrt.core.options import Options
    from xrt.core.report import Culprit, ExitCode, Finding, Kind, Report, Run, Severity, Status, Verdict
    from xrt.workers.launch import Workers

__all__ = [
    "Acceptance",
    "CheckFailed",
    "CheckOptions",
    "Culprit",
    "ExitCode",
    "Finding",
    "Kind",
    "Options",
    "Report",
    "Run",
    "Severity",
    "Status",
    "UsageError",
    "Verdict",
    "Workers",
    "__version__",
    "assert_passes",
    "check",
    "check_many",
    "export",
]

# The names are imported on first use, as every run of pytest imports this package for its plugin.
if not TYPE_CHECKING:
    _HOMES = ("core.errors", "core.report", "core.acceptance", "api")

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("xrt.core.environment").VERSION
        if name not in __all__:
            raise AttributeError(f"module 'xrt' has no attribute {name!r}")
        modules = (importlib.import_module(f"xrt.{home}") for home in _HOMES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))

    def __dir__() -> list[str]:
        return __all__
