"""Copy a `.keras` file that Keras refuses for something that has no bearing on its answers."""

from __future__ import annotations

import json
import os
import zipfile
from typing import Any

import h5py

_WEIGHTS = "model.weights.h5"


def _untrained(config: dict[str, Any]) -> dict[str, Any]:
    """The saved weights replace what an initialiser makes, and the others act only in training."""
    replaced = {"_initializer": "zeros", "_regularizer": None, "_constraint": None}
    return {
        key: next((new for end, new in replaced.items() if key.endswith(end) and isinstance(value, dict)), value)
        for key, value in config.items()
    }


def for_inference(path: str, folder: str) -> str:
    """Older releases had other names for initialisers, and Keras 2 on Windows joins weights' paths by backslashes."""
    copy, weights = os.path.join(folder, "model.keras"), os.path.join(folder, "weights.h5")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        with h5py.File(old.extract(_WEIGHTS, folder)) as given, h5py.File(weights, "w") as moved:

            def move(name: str, item: Any) -> None:
                name = name.replace("\\", "/")
                moved.require_group(name) if isinstance(item, h5py.Group) else given.copy(item, moved, name)

            given.visititems(move)
        new.write(weights, _WEIGHTS)
        new.writestr("config.json", json.dumps(json.loads(old.read("config.json"), object_hook=_untrained)))
        for name in set(old.namelist()) - set(new.namelist()):
            new.writestr(name, old.read(name))
    return copy
