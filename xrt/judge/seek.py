"""Where the source guarantees a range and the ONNX graph does not, search for an input that leaves it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from xrt.cases.domains import Domain
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.tensors import Array, is_float, real
from xrt.formats.paired import Paired
from xrt.judge import intervals, invariants
from xrt.judge.intervals import Interval
from xrt.judge.invariants import Invariant
from xrt.judge.standard import Standard

# Each step is one run. A step can double the inputs' scale, so this spans a factor of a million.
STEPS = 24
# A search that has not come nearer the bound in this many steps is up against a clamp.
PATIENCE = 6


def onnx_ranges(standard: Standard, paired: Paired) -> dict[str, Interval]:
    """The range of each tensor of the ONNX file, for inputs in the domains that are known."""
    file, domains = paired.file, {}
    for link in paired.inputs.links:
        domain = standard.work.domains.get(link.source.name)
        if domain and domain.kind in ("range", "index", "mask"):
            domains[link.onnx.name] = Interval(domain.low, domain.high)
    return intervals.propagate(file.graph, {port.name: port.dtype for port in file.inputs}, domains)


def _excess(invariant: Invariant, output: Array) -> float:
    values = real(output)
    values = values[np.isfinite(values)]
    return float(np.maximum(invariant.low - values, values - invariant.high).max(initial=-np.inf))


def _moved(
    feeds: Mapping[str, Array], free: Mapping[str, Domain], step: int, rng: np.random.Generator
) -> dict[str, Array]:
    moved = dict(feeds)
    for name, domain in free.items():
        array = real(feeds[name])
        centre = (domain.low + domain.high) / 2 if np.isfinite([domain.low, domain.high]).all() else 0.0
        values = centre + (array - centre) * (2.0, 2.0, -2.0)[step % 3]
        values += (step % 3 == 1) * rng.standard_normal(array.shape) * (array.std() or 1.0)
        values = np.clip(np.rint(values) if domain.whole else values, domain.low, domain.high)
        moved[name] = np.asarray(values).astype(feeds[name].dtype)
    return moved


def _climb(
    standard: Standard, paired: Paired, invariant: Invariant, start: Case, free: Mapping[str, Domain]
) -> Case | None:
    rng, feeds, best, stale = np.random.default_rng(standard.session.options.seed), start.feeds, -np.inf, 0
    with paired.file.reference() as runner, contextlib.suppress(Stopped):
        for step in range(-1, STEPS):
            case = Case(
                f"searched for {invariant.output} outside its range",
                (_moved(feeds, free, step, rng) if step >= 0 else feeds,),
            )
            output = paired.run_case(runner, case)[invariant.output]
            if invariants.violation(
                invariant,
                output,
                np.full_like(output, np.clip(0, invariant.low, invariant.high)),
                standard.oracle.coarsest,
            ):
                return case if step >= 0 else None
            # On a plateau, moving on is the only way to get off it.
            stale = 0 if (excess := _excess(invariant, output)) > best else stale + 1
            feeds, best = (case.feeds, excess) if excess >= best else (feeds, best)
            if stale > PATIENCE:
                break
    return None


def _unproved(standard: Standard, paired: Paired) -> list[list[Invariant]]:
    """Each range's open bounds. One at a time, or values that rest on one would hide all progress towards the other."""
    floats = {k.source.name: k.onnx for k in paired.outputs.links if is_float(k.source.dtype)}
    ranges = onnx_ranges(standard, paired)
    derived = [i for i in standard.invariants if i.kind == "range" and not i.expected and i.output in floats]
    sides = [(dataclasses.replace(i, low=-np.inf), dataclasses.replace(i, high=np.inf)) for i in derived]
    return [
        [s for s in both if not invariants.is_proved(s, paired.file.graph, floats[s.output], ranges)] for both in sides
    ]


def with_violating_cases(standard: Standard, paired: Paired | None) -> Standard:
    source, domains = standard.source, standard.work.domains
    if not paired or paired.alone or paired.unit or not paired.runnable:
        return standard
    free = {p.name: domains[p.name] for p in source.inputs if is_float(p.dtype) and p.name in domains}
    free = {name: domain for name, domain in free.items() if domain.kind in ("any", "range")}
    return standard.with_cases(dict(_violating(standard, paired, free)))


def _violating(
    standard: Standard, paired: Paired, free: Mapping[str, Domain]
) -> Iterator[tuple[Case, dict[str, Array]]]:
    source, session = standard.source, standard.session
    starts = [case for case in standard.work.cases[:3] if paired.accepts(case) and not case.extreme]
    if not free or not starts or session.options.only_inputs or source.states:
        return
    for sides in _unproved(standard, paired):
        for side in sides:
            session.progress(f"searching for {side.output} outside its range")
            if case := _climb(standard, paired, side, max(starts, key=lambda case: case.size), free):
                with source.reference() as runner, contextlib.suppress(Stopped):
                    yield case, source.run_case(runner, case)
                break
