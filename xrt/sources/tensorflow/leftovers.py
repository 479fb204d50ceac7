"""Undo what a source's own code did to this process, so that the next source loads as it would in a new one."""

from __future__ import annotations

import builtins
import glob
import importlib
import linecache
import os
import sys
import sysconfig
from typing import Any

import tensorflow as tf

_KERASES = ("keras", "tf_keras")
# These register themselves for good, wherever they were imported from.
_PERMANENT = (*_KERASES, "tf2onnx", "onnx")
_GENERATED = "__autograph_generated_file"
_SETTINGS = ("floatx", "epsilon", "image_data_format")


def _folder(module: Any) -> str | None:
    """The entry of the search path in which a top-level module was found."""
    found = getattr(module, "__dict__", {})
    places = list(found.get("__path__") or ()) or [found.get("__file__")]
    return os.path.dirname(os.path.abspath(places[0])) if places[0] else None


def _installed_folders(search: list[str]) -> set[str]:
    folders = set(map(os.path.abspath, search))
    standard = os.path.abspath(sysconfig.get_path("stdlib"))
    return {
        folder
        for folder in folders
        if standard in (folder, os.path.dirname(folder))
        or os.path.basename(folder) == "DLLs"
        or glob.glob(os.path.join(glob.escape(folder), "*.dist-info"))
    }


def _kerases() -> dict[str, Any]:
    return {name: sys.modules[name] for name in _KERASES if name in sys.modules}


class Snapshot:
    """Taken before a source's code runs. Libraries that it patches by hand cannot be put back."""

    def __init__(self) -> None:
        import keras

        self._modules, self._path = set(sys.modules), list(sys.path)
        self._variables, self._builtins = dict(os.environ), set(vars(builtins))
        self._settings = {name: getattr(keras.backend, name)() for name in _SETTINGS}
        self._objects = {name: dict(each.utils.get_custom_objects()) for name, each in _kerases().items()}

    def restore(self) -> None:
        self._forget_modules()
        sys.path[:] = self._path
        importlib.invalidate_caches()
        linecache.clearcache()  # AutoGraph reads functions' text through it
        for name in set(os.environ) - set(self._variables):
            del os.environ[name]
        os.environ.update(self._variables)
        for name in set(vars(builtins)) - self._builtins:
            delattr(builtins, name)
        for name, keras in _kerases().items():
            self._restore_keras(keras, self._objects.get(name, {}))
        tf.config.run_functions_eagerly(False)
        tf.random.set_seed(None)

    def _forget_modules(self) -> None:
        """Installed libraries stay, as few can be imported twice. New workers are started when one changes."""
        installed = _installed_folders(self._path)
        new = [name for name in sys.modules if name not in self._modules and "." not in name]
        places = {name: _folder(sys.modules[name]) for name in new if not name.startswith(_GENERATED)}
        own = {name for name, place in places.items() if place and place not in installed} - set(_PERMANENT)
        for name in [name for name in sys.modules if name.partition(".")[0] in own]:
            del sys.modules[name]

    def _restore_keras(self, keras: Any, objects: dict[str, Any]) -> None:
        for name, value in self._settings.items():
            getattr(keras.backend, f"set_{name}")(value)
        keras.mixed_precision.set_global_policy(self._settings["floatx"])
        registry = keras.utils.get_custom_objects()
        for name, found in list(registry.items()):
            # A library that stays imported would not register its classes again.
            if ">" not in name or getattr(found, "__module__", None) not in sys.modules:
                del registry[name]
        registry.update(objects)
