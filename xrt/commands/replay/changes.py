"""Say how this environment differs from the recorded one, as far as ONNX runtimes are concerned."""

from __future__ import annotations

from xrt.core import registry
from xrt.core.extension import SOURCE
from xrt.core.report import Environment


def _facts(environment: Environment) -> dict[str, str]:
    runtimes = [runtime for runtime in registry.runtimes() if runtime.format != SOURCE]
    packages = ("onnx", "numpy", "nvidia", *(name for runtime in runtimes for name in runtime.packages))
    variables = ("NVIDIA_", "CUDA_", "ONEDNN_", *(name for runtime in runtimes for name in runtime.flags))
    versions = {n: v for n, v in environment.versions.items() if n.startswith(packages) and "--python" not in n}
    flags = {name: value or "empty" for name, value in environment.flags.items() if name.startswith(variables)}
    return {"platform": environment.platform, **versions, **flags, "Python": environment.python, "xrt": environment.xrt}


def describe(then: Environment, now: Environment) -> list[str]:
    old, new = _facts(then), _facts(now)
    return [
        f"{name} {old[name]} is now {new[name]}"
        if name in old and name in new
        else f"{name} {new[name]} is new"
        if name in new
        else f"{name} {old[name]} is gone"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
