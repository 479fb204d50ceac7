"""Open a runtime's adapter in a worker, and fill in what it leaves out."""

from __future__ import annotations

import importlib
import os
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from xrt.core.containers import Container, packed
from xrt.core.errors import Stopped
from xrt.core.extension import About, Format, LoadRequest, Placed, Setup, Timing
from xrt.core.tensors import STRING, Array, Tensors, as_strings, dtype_name

# Enough for a median.
_MOST_TIMED_RUNS = 200


def _import(name: str) -> ModuleType:
    """A runtime that does not even import has said nothing about the model."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Stopped("absent", f"{error.name} is not installed") from error
    except Exception as error:  # a broken install can raise anything
        raise Stopped("absent", f"{name} cannot be imported: {error}") from error


def about(adapter: str) -> About:
    return getattr(_import(adapter), "about", About)()


def _array(value: Any) -> Any:
    """A sequence or a map that a cut left undeclared stays as it is."""
    if value is None or isinstance(value, (list, dict)):
        return value
    array = np.asarray(value)
    return as_strings(array) if array.dtype.kind in "SU" or dtype_name(array) == STRING else array


def _shapes(feeds: Tensors) -> object:
    return tuple(sorted((name, getattr(value, "shape", ())) for name, value in feeds.items()))


class Loaded:
    """An adapter's session. Each method but `run` is optional there."""

    def __init__(
        self, adapter: str, format: Format, request: LoadRequest, containers: Mapping[str, Container] | None = None
    ) -> None:
        self._containers = containers or {}
        module = _import(adapter)
        if format.converter:
            self._folder = tempfile.TemporaryDirectory(prefix="converted-")
            path = os.path.join(self._folder.name, "model" + format.suffix)
            _import(format.converter).convert(request.path, path)
            request = replace(request, path=path)
        began = time.perf_counter()
        self._request, self._session = request, module.load(request)
        self._load_seconds, self._prepared = time.perf_counter() - began, False
        # How long each call took, and its own work if it says, by the shapes of its inputs.
        self._seconds: dict[object, list[tuple[float, float]]] = {}

    def _optional(self, name: str, default: Any, *args: Any) -> Any:
        return getattr(self._session, name)(*args) if hasattr(self._session, name) else default

    def _own(self, feeds: Tensors) -> dict[str, Array]:
        """A file's feeds are just its inputs, in its order."""
        own = {name: feeds[name] for name in (feeds if self._request.source else self._request.inputs)}
        return packed(own, self._containers)

    def run(self, feeds: Tensors, fetches: list[str]) -> dict[str, Array]:
        self.prepare()
        own, began = self._own(feeds), time.perf_counter()
        results = self._session.run(own)
        taken = time.perf_counter() - began
        self._seconds.setdefault(_shapes(feeds), []).append((taken, self._optional("seconds", None) or taken))
        if not isinstance(results, Mapping):
            raise Stopped("absent", f"its adapter's run() gives a {type(results).__name__}, not arrays by output name")
        if missing := [name for name in fetches if name not in results]:
            raise Stopped("cannot-run", f"it gives no output named {missing[0]}")
        held = self._containers
        return {name: held[name].unpack(results[name]) if name in held else _array(results[name]) for name in fetches}

    def run_each(self, trials: Sequence[Tensors], fetches: list[str], carry: Mapping[str, str]) -> list[Tensors | None]:
        """The tensors of each trial, or None if it is refused. With `carry` they are consecutive calls."""
        results, carried = [], {}  # type: (list[Tensors | None], dict[str, Array])
        for feeds in trials:
            try:
                outputs = self.run({**feeds, **carried}, fetches)
            except MemoryError:
                raise
            except Exception:  # a runtime's errors share no other base class
                results.append(None)
                continue
            carried = {target: outputs[source] for source, target in carry.items()}
            results.append({name: value for name, value in outputs.items() if isinstance(value, np.ndarray)})
        return results

    def reset(self) -> None:
        """Forget any state, before a case's first call."""
        self._optional("reset", None)

    def prepare(self) -> None:
        """Do now, while nothing waits for it, what the first run would have to."""
        if not self._prepared:
            began, self._prepared = time.perf_counter(), True
            self._optional("prepare", None)
            self._load_seconds += time.perf_counter() - began

    def timing(self, feeds: Tensors, seconds: float) -> Timing:
        """Of the calls with these shapes so far, or of new ones for some `seconds`. A first call may plan too."""
        times, end = self._seconds.setdefault(_shapes(feeds), []), time.perf_counter() + seconds
        while not times or (
            seconds and len(times) < _MOST_TIMED_RUNS and (len(times) < 4 or time.perf_counter() < end)
        ):
            self.reset()
            self.run(feeds, [])
        whole, own = map(statistics.median, zip(*(times[1:] or times)))
        return Timing(self._load_seconds + max(times[0][0] - whole, 0), own, len(times[1:] or times))

    def keep(self, path: str) -> None:
        """Copy the file that its mode made."""
        self._optional("keep", None, path)

    def setup(self) -> Setup:
        return self._optional("setup", Setup())

    def placement(self) -> Placed | None:
        """Proof that the device did the work, after the runs."""
        return self._optional("placement", None)

    def fused(self, feeds: Tensors) -> list[str]:
        """The op types that the optimiser made, which the graph did not have."""
        return self._optional("fused", [], self._own(feeds))
