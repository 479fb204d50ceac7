"""What may change a result beside a check's own files and options. The cache and shared workers both depend on it."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.machinery
import json
import os
import platform
import sys
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from xrt.core import registry
from xrt.core.environment import has_nvidia_gpu
from xrt.sources.tensorflow import plugins
from xrt.storage.digests import digest, files_under

_PREFIXES = "XLA_ ONEDNN_ DNNL_ CUDA_ NVIDIA_ KERAS_ TF2ONNX_ OMP_ PYTHONPATH LD_ DYLD_"
_CODE = (*importlib.machinery.SOURCE_SUFFIXES, *importlib.machinery.EXTENSION_SUFFIXES)
# Keras writes these when it finds no settings, and that must not count as a change.
_KERAS_DEFAULTS = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last"}
_XRT = Path(__file__).parents[1]


def _processor() -> str:
    """Kernels are chosen by instruction set, and a cache can move between machines."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        return next((line for line in info if line.startswith(("flags", "Features"))), "")
    return platform.processor()


def _distributions() -> Iterator[Path]:
    for entry in dict.fromkeys(map(os.path.abspath, sys.path)):
        with contextlib.suppress(OSError):
            yield from sorted(Path(entry, name) for name in os.listdir(entry) if name.endswith("-info"))


def _editable(distribution: Path) -> Iterator[Path]:
    """The folder that `pip install -e` was given."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        origin = json.loads((distribution / "direct_url.json").read_bytes())
        if origin["dir_info"]["editable"] and not distribution.name.startswith("xrt-"):  # whose code is hashed
            yield Path(urllib.request.url2pathname(urllib.parse.urlsplit(origin["url"]).path))


def _code_in(folder: Path) -> Iterator[Path]:
    """Modules and packages, those of a namespace or `src` included. Folders of data and of runs are passed over."""
    yield from (file for file in folder.glob("*") if file.name.endswith(_CODE))
    packages = [marker.parent for marker in folder.glob("*/__init__.py")]
    for other in folder.glob("*/"):
        if other.name.isidentifier() and other not in packages:
            yield from (file for file in other.glob("*.py") if not (other / "bug-report.md").exists())
            packages += [marker.parent for marker in other.glob("*/__init__.py")]
    for package in packages:
        yield from (Path(root, name) for root, _, names in os.walk(package) for name in names if name.endswith(_CODE))


def _stamp(path: Path) -> str:
    """A library can have tens of thousands of files, so they are not read. An edit cannot keep its `ctime`."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return str(path)


def _libraries() -> list[str]:
    """What is installed, and when; and the code that can change with no installer."""
    installed = list(_distributions())
    searched = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    loose = {Path(entry).resolve() for entry in searched} | {folder for each in installed for folder in _editable(each)}
    code = [file for entry in loose for file in (_code_in(entry) if entry.is_dir() else [entry])]
    others = sorted(_stamp(file) for file in code if not file.is_relative_to(_XRT))
    return [*(f"{each.name} {each.stat().st_mtime_ns}" for each in installed), *others]


def _keras_settings() -> list[object]:
    """Keras looks in the first of these that applies, and Keras 2 and Keras 3 disagree on which that is."""
    found: list[object] = []
    for folder in filter(None, (os.environ.get("KERAS_HOME"), "~/.keras", "/tmp/.keras")):
        try:
            settings = json.loads(Path(os.path.expanduser(folder), "keras.json").read_bytes())
            found.append([settings.get(name, default) for name, default in _KERAS_DEFAULTS.items()])
        except (OSError, ValueError, AttributeError):
            found.append(list(_KERAS_DEFAULTS.values()))
    return found


def fingerprint() -> str:
    variables = (*_PREFIXES.split(), *registry.flags(), *(f"{each.name.upper()}_" for each in registry.runtimes()))
    facts = {
        "xrt": [digest(file) for file in files_under(_XRT) if file.suffix != ".pyc"],
        "python": [sys.executable, sys.version, *_libraries()],
        "keras": _keras_settings(),
        "plugins": [digest(Path(plugin["path"])) for plugin in plugins.installed()],
        "machine": [platform.platform(), _processor(), os.cpu_count(), has_nvidia_gpu()],
        "variables": sorted(item for item in os.environ.items() if item[0].startswith(variables)),
    }
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
