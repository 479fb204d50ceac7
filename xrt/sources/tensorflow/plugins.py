"""List TensorFlow's plugins without importing it, and import it with only the chosen ones."""

from __future__ import annotations

import importlib.metadata
import os
import re
import site
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any

FOLDER = "tensorflow-plugins"
VARIABLE = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"
_LIBRARY = re.compile({"darwin": r".+\.dylib", "win32": r".+\.dll"}.get(sys.platform, r".+\.so(\.\d.*)?"))
# The variable is hidden from TensorFlow, but a later listing in this process must still see it.
_from_variable = os.environ.get(VARIABLE)


def _libraries(location: str) -> list[str]:
    if os.path.isdir(location):
        return [os.path.join(location, name) for name in sorted(os.listdir(location)) if _LIBRARY.fullmatch(name)]
    return [location] if os.path.exists(location) else []


def _site_folders() -> list[str]:
    """The folders in which `tensorflow/__init__.py` looks."""
    folders = [entry for entry in sys.path if "site-packages" in entry] + site.getsitepackages()
    if site.ENABLE_USER_SITE and site.USER_SITE:
        folders.append(site.USER_SITE)
    for scheme in sysconfig.get_scheme_names():
        folders += [sysconfig.get_path(kind, scheme) for kind in ("purelib", "platlib")]
    return sorted({os.path.realpath(folder) for folder in folders if folder})


def _owner(folder: str, library: str) -> dict[str, Any]:
    for distribution in importlib.metadata.distributions(path=[folder]):
        if any(file.parts == (FOLDER, os.path.basename(library)) for file in distribution.files or ()):
            return {"package": distribution.metadata["Name"], "version": distribution.version}
    return {}


def installed() -> list[dict[str, Any]]:
    """Each library that TensorFlow would load, with the package that owns it if there is one."""
    found = [
        {"path": library, **_owner(folder, library)}
        for folder in _site_folders()
        for library in _libraries(os.path.join(folder, FOLDER))
    ]
    if _from_variable:
        found += [{"path": os.path.abspath(library), "variable": VARIABLE} for library in _libraries(_from_variable)]
    return found


def import_tensorflow(only: Sequence[str]) -> Any:
    """TensorFlow has no switch for plugins, so their folders are hidden for the length of the import."""
    os.environ.pop(VARIABLE, None)
    exists = os.path.exists

    def hide(path: Any) -> bool:
        return not (isinstance(path, str) and os.path.basename(path) == FOLDER) and exists(path)

    os.path.exists = hide
    try:
        import tensorflow
    finally:
        os.path.exists = exists
    from xrt.sources.tensorflow.private import load_plugin

    for library in only:
        load_plugin(library)
    return tensorflow
