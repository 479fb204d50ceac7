"""Check a TensorFlow or Keras model's ONNX export, and say who broke it, where and why."""

from xrt.api import check, export
from xrt.environment import VERSION as __version__
from xrt.errors import UsageError
from xrt.launch import Workers
from xrt.options import Options
from xrt.records import Culprit, ExitCode, Finding, Kind, Report, Run, Severity, Status, Verdict

__all__ = [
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
    "check",
    "export",
]
