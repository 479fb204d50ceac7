"""The workers that load a source, and what their interpreters have installed."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core import registry
from xrt.core.errors import Stopped, UsageError
from xrt.core.installation import Env, Installed, Plugin
from xrt.sources import installed
from xrt.sources.tensorflow import start
from xrt.workers.launch import Worker, Workers
from xrt.workers.requests import call


def tensorflow_worker(
    workers: Workers, python: str | None = None, plugins: Sequence[Plugin] = (), device: str | None = None
) -> Worker:
    """The one for an interpreter and a set of plugins. It sees accelerators only if a `device` or a plugin is named."""
    name = "tensorflow" + ("-plugin" if plugins else "-devices" if device else "")
    setup = call(start.begin, [plugin.path for plugin in plugins], bool(device or plugins))
    return workers.get(name, Env(python, plugins=tuple(plugins)), setup)


def installed_in(workers: Workers, python: str | None = None) -> Installed:
    request = call(installed.describe, registry.packages())
    if python is None:
        return workers.get("onnx").request(request)
    try:
        return workers.get("probe", Env(python)).request(request)
    except (Stopped, OSError, ValueError) as error:
        hint = "Give a Python 3.9 or later that has NumPy and TensorFlow 2.8 or later, such as .venv/bin/python."
        raise UsageError(f"--python {python} cannot run xrt's worker.", hint) from error
