"""tract's own forms of a model. A repro holds this text after that of `driver.py`."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tract

from xrt.runtimes.tract.driver import MODERN, Plan, Unsupported, to_numpy

_SYMBOL = "S"


class Nnef(Plan):
    """Written as an archive, and read back."""

    def transformed(self, model: Any) -> Any:
        nnef = tract.nnef()
        for name in ("tract_core", "tract_extra", "tract_transformers", "onnx"):
            nnef = getattr(nnef, f"with_{name}", lambda same=nnef: same)()
        self._folder = tempfile.TemporaryDirectory(dir=os.environ.get("XRT_SCRATCH"))
        self.archive = os.path.join(self._folder.name, "model.nnef.tar")
        nnef.write_model_to_tar(model, self.archive)
        return nnef.load(self.archive) if MODERN else nnef.model_for_path(self.archive)


class Half(Plan):
    """In float16 throughout, its inputs and outputs too."""

    def transformed(self, model: Any) -> Any:
        if MODERN:
            model.transform("f32_to_f16")
        elif convert := getattr(model, "f32_to_f16", None) or getattr(model, "half", None):
            convert()
        else:
            raise Unsupported("this release's Python API cannot convert to float16")
        return model

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with np.errstate(over="ignore"):
            results = super().run([a.astype(np.float16) if a.dtype == np.float32 else a for a in arrays])
        return [result.astype(np.float32) if kind == "f32" else result for result, kind in zip(results, self.kinds)]


class Pulsed(Plan):
    """Fed a pulse at a time. `settings` has its length, and the axis of each input that streams, or None."""

    def __init__(self, path: str, facts: Sequence[str] | None, device: str | None, settings: Any) -> None:
        self.pulse, self._axes = settings["pulse"], settings["axes"]
        if facts is None or all(axis is None for axis in self._axes):
            raise Unsupported("it needs one free axis beside the batch to stream along; name it with --pulse-axis")
        self._whole = Plan(path, facts, None, {})
        streaming = [
            ",".join(_SYMBOL if index == axis else size for index, size in enumerate(text.split(",")))
            for text, axis in zip(facts, self._axes)
        ]
        super().__init__(path, streaming, device, settings)
        if not hasattr(self.runnable, "spawn_state"):
            raise Unsupported("this release's Python API keeps no state between pulses")

    def transformed(self, model: Any) -> Any:
        if MODERN:
            model.transform(tract.Pulse(self.pulse, symbol=_SYMBOL))
        else:
            model.pulse(_SYMBOL, self.pulse)
        self.delays = to_numpy(model.property("pulse.delay")).tolist()
        self._output_axes = to_numpy(model.property("pulse.output_axes")).tolist()
        return model

    def _pulse(self, array: np.ndarray, axis: int | None, start: int) -> np.ndarray:
        if axis is None:
            return array
        part = np.take(array, range(start, min(start + self.pulse, array.shape[axis])), axis)
        return np.pad(part, [(0, self.pulse - size if i == axis else 0) for i, size in enumerate(part.shape)])

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A stream has no end, so the frames that would come out after the signal's are those of a plain run."""
        length = min(array.shape[axis] for array, axis in zip(arrays, self._axes) if axis is not None)
        state, starts = self.runnable.spawn_state(), range(0, max(length, 1), self.pulse)
        pulses = [[self._pulse(array, axis, start) for array, axis in zip(arrays, self._axes)] for start in starts]
        began = time.perf_counter()
        parts = [self.call(state, pulse) for pulse in pulses]
        self.seconds, results = (time.perf_counter() - began) / len(pulses), self._whole.run(arrays)
        self.frames = []
        for index, (axis, delay) in enumerate(zip(self._output_axes, self.delays)):
            stream = np.concatenate([part[index] for part in parts], axis)
            due = length * parts[0][index].shape[axis] // self.pulse - delay
            count = max(0, min(due, total := results[index].shape[axis]))
            tail = np.take(results[index], range(count, total), axis)
            results[index] = np.concatenate([np.take(stream, range(delay, delay + count), axis), tail], axis)
            self.frames.append((count, total - count))
        return results


FORMS = {"": Plan, "nnef": Nnef, "f16": Half, "pulse": Pulsed}
