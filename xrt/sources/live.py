"""Save a Keras model that is in memory, so that the workers can load it."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from xrt.core.errors import UsageError


class KerasModel(Protocol):
    """A Keras 2 or Keras 3 model, described without importing either."""

    @property
    def name(self) -> str: ...

    @property
    def layers(self) -> Any: ...

    def save(self, *args: Any, **kwargs: Any) -> Any: ...


def _keras_classes(model: object) -> set[str]:
    return {each.__name__ for each in type(model).__mro__ if each.__module__.split(".")[0] in ("keras", "tf_keras")}


def _is_stock(layer: Any) -> bool:
    """Whether a Keras file describes the layer wholly. The code of any other exists only in this process."""
    own = type(layer).__module__.split(".")[0] in ("keras", "tf_keras") and type(layer).__name__ != "Lambda"
    return own and all(map(_is_stock, getattr(layer, "layers", ())))


def _save_graph(model: Any, path: Path) -> None:
    if "Operation" not in _keras_classes(model):  # Keras 2
        model.save(path, save_format="tf", include_optimizer=False)
        return
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its signature
        model.export(str(path))


def saved_forms(model: Any, folder: Path) -> Iterator[Path]:
    """The model as a Keras file, which keeps its layers, if it can be one; and then as a SavedModel."""
    if "Model" not in _keras_classes(model):
        raise UsageError(f"A {type(model).__name__} is no Keras model.", "Save it, and give its path.")
    if not model.built:
        raise UsageError(f"The model {model.name} is not built, so it has no weights.", "Train or call it first.")
    name = re.sub(r"[^\w-]+", "_", model.name)
    if _is_stock(model):
        try:
            model.save(folder / f"{name}.keras")
        except (NotImplementedError, TypeError, ValueError):
            pass  # something in it has no config, which a SavedModel does not need
        else:
            yield folder / f"{name}.keras"
    try:
        _save_graph(model, folder / name)
    except (NotImplementedError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise UsageError(
            f"The model {model.name} cannot be saved: {str(error).strip()}",
            "Call it once on a batch, or write a function that returns it and check file.py:function.",
        ) from error
    yield folder / name
