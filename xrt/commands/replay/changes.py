"""Say how this environment differs from the recorded one, as far as ONNX runtimes are concerned."""

from __future__ import annotations

from xrt.core.report import Environment

_PACKAGES = ("onnx", "tract", "numpy", "nvidia")
_FLAGS = ("NVIDIA_", "CUDA_", "ORT_", "ONEDNN_")


def _facts(environment: Environment) -> dict[str, str]:
    versions = {n: v for n, v in environment.versions.items() if n.startswith(_PACKAGES) and "--python" not in n}
    flags = {name: value or "empty" for name, value in environment.flags.items() if name.startswith(_FLAGS)}
    return {"platform": environment.platform, **versions, **flags, "Python": environment.python, "xrt": environment.xrt}


def describe(then: Environment, now: Environment) -> str:
    old, new = _facts(then), _facts(now)
    changes = [
        f"{name} {old[name]} is now {new[name]}"
        if name in old and name in new
        else f"{name} {new[name]} is new"
        if name in new
        else f"{name} {old[name]} is gone"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    if not changes:
        return "The platform, the runtimes' versions and their flags are as recorded."
    return f"The environment has changed since the check: {'; '.join(changes)}."
