"""The pass rules that people use today, to be scored beside xrt."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from scripts import direct, recorded

Names = dict[str, str | None]
Rule = Callable[[np.ndarray, np.ndarray], bool]


def _close(relative: float, absolute: float) -> Rule:
    return lambda got, want: np.allclose(got, want, relative, absolute)


RULES: dict[str, Rule] = {
    "allclose 1e-5": _close(1e-5, 1e-5),
    "allclose 1e-3": _close(1e-3, 1e-3),
    "Polygraphy": lambda got, want: bool((np.abs(got - want) <= np.maximum(1e-5, 1e-5 * np.abs(want))).all()),
    "tract Approximate": _close(5e-4, 1e-4),
    "NNSmith": _close(1e-2, 1e-3),
    "PyTorch same(), first clause": _close(1e-4, 1e-4),
}


def usual_input(rng: np.random.Generator, shape: Iterable[int | None], dtype: np.dtype, free: int = 32) -> np.ndarray:
    """What the usual script feeds: four rows of uniform floats, or of zeros and ones."""
    sizes = [size or (free if axis else 4) for axis, size in enumerate(shape)]
    return (rng.random(sizes) if dtype.kind == "f" else rng.integers(0, 2, sizes)).astype(dtype)


def alarms(results: Iterable[tuple[np.ndarray | None, np.ndarray]]) -> list[str]:
    """The rules that reject any of these results, each given with what the source gave. None is a refusal."""
    raised: set[str] = set()
    for got, want in results:
        if got is None or got.shape != want.shape:
            return list(RULES)
        if want.dtype.kind in "OSU":
            raised |= set(RULES) if direct.gap(got, want) else set()
            continue
        # No rule is charged for a NaN or an infinity that the source gives too.
        differs = ~((got == want) | ((got != got) & (want != want)))
        got, want = got[differs].astype(np.float64), want[differs].astype(np.float64)
        raised |= {name for name, rule in RULES.items() if not rule(got, want)}
    return [name for name in RULES if name in raised]


def _results(
    path: Path, cases: list[recorded.Case], inputs: Names, outputs: Names
) -> Iterator[tuple[np.ndarray | None, np.ndarray]]:
    run, state = direct.in_onnxruntime(path), direct.zero_state(path)
    for case in cases:
        calls = [{inputs[name]: array for name, array in feeds.items() if inputs.get(name)} for feeds in case.calls]
        for got, wanted in zip(direct.consecutive(run, calls, state), case.wanted, strict=True):
            yield from ((got.get(outputs[name]), want) for name, want in wanted.items() if name in outputs)


def _alarms_on(path: Path, cases: list[recorded.Case], inputs: Names, outputs: Names) -> list[str]:
    return alarms(_results(path, cases, inputs, outputs))


def alarms_on(path: Path, cases: list[recorded.Case], model: Any, apart: direct.Apart) -> list[str]:
    """The rules that reject onnxruntime's outputs on these cases. The report's `model` pairs the names."""
    names = ({port.name: port.onnx for port in ports} for ports in (model.inputs, model.outputs))
    raised = apart.call(_alarms_on, path, cases, *names)
    return list(RULES) if isinstance(raised, str) else raised


def best(on_wrong: list[list[str]], on_healthy: list[list[str]]) -> str:
    """In words, the rule that rejects the most wrong files, and of those the fewest healthy ones."""
    scores = {name: [sum(name in raised for raised in rows) for rows in (on_wrong, on_healthy)] for name in RULES}
    name = max(RULES, key=lambda name: (scores[name][0], -scores[name][1]))
    caught, rejected = scores[name]
    return f"{name} fails {caught} of {len(on_wrong)} wrong files and {rejected} of {len(on_healthy)} healthy ones"
