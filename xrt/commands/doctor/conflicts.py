"""Combinations of packages and flags that are known to go wrong. Nothing here imports or runs anything."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from xrt.commands.doctor.checkup import Problem
from xrt.core import registry
from xrt.core.extension import SOURCE
from xrt.core.report import Severity
from xrt.core.wording import listed

TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tensorflow-macos", "tensorflow-intel")
OLDEST_TENSORFLOW, NEWEST_FOR_METAL = (2, 8), (2, 19)


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _series(own: tuple[int, ...]) -> str:
    return ".".join(map(str, own))


def _problem(message: str, remedy: str, severity: Severity = Severity.WARNING) -> Problem:
    return Problem(severity=severity, message=message, remedy=remedy)


def _sharing(names: list[str]) -> Iterator[Problem]:
    if len(names) > 1:
        yield _problem(
            f"{listed(names)} are installed into one folder, and the last one installed overwrote the rest.",
            f"pip uninstall {' '.join(names)}, then install only the one you want",
        )


def of_onnx(versions: Mapping[str, str]) -> Iterator[Problem]:
    for runtime in registry.runtimes():  # builds of one library, named after it
        if runtime.format != SOURCE:
            yield from _sharing(
                [name for name in runtime.packages if name in versions and name.startswith(runtime.family)]
            )
    if "nvidia-cudnn-cu12" in versions and "nvidia-cudnn-cu13" in versions:
        yield _problem(
            "cuDNN is installed for both CUDA 12 and CUDA 13, and their libraries have the same names.",
            "keep TensorFlow's CUDA and the ONNX runtime's in separate environments, and join them with --python",
        )


def of_tensorflow(versions: Mapping[str, str], flags: Mapping[str, str]) -> Iterator[Problem]:
    # tensorflow-macos and tensorflow-intel are what `tensorflow` itself installs on some platforms.
    yield from _sharing([name for name in TENSORFLOWS[:3] if name in versions])
    if (version := next((versions[name] for name in TENSORFLOWS if name in versions), None)) is not None:
        yield from _of_libraries(version, versions)
        yield from _of_keras(version, versions, flags)
        yield from _of_plugins(version, versions)


def _of_libraries(version: str, versions: Mapping[str, str]) -> Iterator[Problem]:
    own = release(version)
    if own < OLDEST_TENSORFLOW:
        yield _problem(f"TensorFlow {version} is older than xrt supports.", "use TensorFlow 2.8 or later")
    if own < (2, 18) and release(versions.get("numpy", "1")) >= (2,):
        yield _problem(f"TensorFlow {version} was built for NumPy 1, not {versions['numpy']}.", "pip install 'numpy<2'")
    if own < (2, 9) and release(versions.get("protobuf", "3")) > (3, 20):
        message = f"TensorFlow {version} cannot load with protobuf {versions['protobuf']}."
        yield _problem(message, "pip install 'protobuf<3.21'")


def _of_keras(version: str, versions: Mapping[str, str], flags: Mapping[str, str]) -> Iterator[Problem]:
    own = release(version)
    if "tf-keras" in versions and release(versions["tf-keras"]) > own:
        message = f"tf-keras {versions['tf-keras']} needs a newer TensorFlow than {version}."
        yield _problem(message, f"pip install 'tf-keras=={_series(own)}.*'")
    if own >= (2, 16) and "tf-keras" not in versions:
        remedy = "pip install tf-keras"
        if flags.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true"):
            message = "TF_USE_LEGACY_KERAS is set and tf-keras is not installed, so tf.keras cannot be imported."
            yield _problem(message, f"{remedy}, or unset TF_USE_LEGACY_KERAS")
        else:
            yield _problem("Keras 2 files cannot be loaded.", remedy, Severity.NOTE)


def _of_plugins(version: str, versions: Mapping[str, str]) -> Iterator[Problem]:
    own = release(version)
    if "tensorflow-metal" in versions and own > NEWEST_FOR_METAL:
        series = _series(NEWEST_FOR_METAL)
        yield _problem(
            f"tensorflow-metal is built for TensorFlow {series} or earlier, and cannot load beside {version}.",
            f"pip install 'tensorflow=={series}.*' 'tf-keras=={series}.*', as xrt's extra `metal` does; "
            "or pip uninstall tensorflow-metal",
        )
    elif "tensorflow-metal" in versions:
        yield _problem(
            "tensorflow-metal is reported to skip or miscompute ReLU.",
            "run `xrt check` on your model, which tests the plugin alone; or pip uninstall tensorflow-metal",
        )
    if "tensorflow-directml-plugin" in versions and own > (2, 10):
        message = (
            f"tensorflow-directml-plugin has been reported not to load after TensorFlow 2.10, and this is {version}."
        )
        yield _problem(message, "use TensorFlow 2.10, or pip uninstall tensorflow-directml-plugin")
    for plugin in ("zentf", "intel-extension-for-tensorflow"):
        if plugin in versions and release(versions[plugin]) != own:
            message = f"{plugin} {versions[plugin]} was built for another TensorFlow than {version}."
            yield _problem(message, f"install the {plugin} for TensorFlow {_series(own)}, or pip uninstall {plugin}")
        elif plugin in versions:
            message = f"{plugin} can leave its own ops in a tf2onnx export of a model that uses tf.device."
            yield _problem(message, "export with xrt, which loads no plugin", Severity.NOTE)
