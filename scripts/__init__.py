"""The measuring scripts. Run each from the repository's root, as `python -m scripts.NAME`."""

import os

# This package is imported before any of its scripts, and so before onnxruntime, which reads the switch as it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
