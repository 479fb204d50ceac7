"""The `xrt` program. TensorFlow takes seconds to import, so its worker starts before xrt's own imports are done."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence

from xrt.core import signals
from xrt.sources.workers import tensorflow_worker
from xrt.workers.launch import Workers

_started: list[Workers] = []


def workers() -> Workers:
    """Those that have a head start, or new ones."""
    return _started.pop() if _started else Workers()


def _needs_tensorflow(arguments: Sequence[str]) -> bool:
    """A guess, from the usual order of arguments. A wrong one costs only time."""
    command, model = [*arguments, "", ""][:2]
    elsewhere = any(each.startswith(("--python", "--jobs", "--scheduler", "--help")) for each in arguments)
    found = os.path.exists(model) or os.path.isfile(model.rpartition(":")[0])
    return command in ("check", "export") and found and not model.lower().endswith(".onnx") and not elsewhere


def main() -> None:
    signals.interrupt_on_all()
    with contextlib.ExitStack() as stack:
        if _needs_tensorflow(sys.argv[1:]):
            with contextlib.suppress(OSError):  # the command meets the same full disk, and says so
                _started.append(stack.enter_context(Workers()))
                tensorflow_worker(_started[0]).start()
        from xrt.cli.main import main as run

        run()
