"""Where the source guarantees a range and the ONNX graph does not, search for an input that leaves it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping

import numpy as np

from xrt.cases.domains import Domain
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.targets import ORT_NOOPT
from xrt.core.tensors import Array, is_float, real
from xrt.judge import intervals, invariants
from xrt.judge.intervals import Interval
from xrt.judge.invariants import Invariant
from xrt.judge.lab import Lab
from xrt.judge.oracle import Oracle

# Each step is one run. A step can double the inputs' scale, so this spans a factor of a million.
STEPS = 24
# A search that has not come nearer the bound in this many steps is up against a clamp.
PATIENCE = 6


def onnx_ranges(lab: Lab) -> dict[str, Interval]:
    """The range of each tensor of the ONNX file, for inputs in the domains that are known."""
    assert lab.paired is not None
    file, domains = lab.paired.file, {}
    for link in lab.paired.inputs.links:
        domain = lab.work.domains.get(link.source.name)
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


def _climb(lab: Lab, invariant: Invariant, start: Case, free: Mapping[str, Domain]) -> Case | None:
    assert lab.paired is not None
    rng, feeds, best, stale = np.random.default_rng(lab.bench.options.seed), start.feeds, -np.inf, 0
    with lab.paired.file.runner(ORT_NOOPT) as runner, contextlib.suppress(Stopped):
        for step in range(-1, STEPS):
            case = Case(
                f"searched for {invariant.output} outside its range",
                (_moved(feeds, free, step, rng) if step >= 0 else feeds,),
            )
            output = lab.paired.run_case(runner, case)[invariant.output]
            if invariants.violation(
                invariant, output, np.full_like(output, np.clip(0, invariant.low, invariant.high)), lab.oracle.coarsest
            ):
                return case if step >= 0 else None
            # On a plateau, moving on is the only way to get off it.
            stale = 0 if (excess := _excess(invariant, output)) > best else stale + 1
            feeds, best = (case.feeds, excess) if excess >= best else (feeds, best)
            if stale > PATIENCE:
                break
    return None


def add_violating_cases(lab: Lab) -> None:
    paired, options = lab.paired, lab.bench.options
    if paired is None or lab.alone or lab.unit or not paired.runnable or options.only_inputs or lab.source.states:
        return
    free = {
        p.name: d
        for p in lab.source.inputs
        if is_float(p.dtype) and (d := lab.work.domains[p.name]).kind in ("any", "range")
    }
    theirs = {link.source.name: link.onnx.name for link in paired.outputs.links}
    floats = {port.name for port in lab.source.outputs if is_float(port.dtype)}
    starts = [case for case in lab.work.cases[:3] if paired.accepts(case) and not case.extreme]
    ranges = onnx_ranges(lab)
    for invariant in lab.invariants if free and starts else ():
        if invariant.kind != "range" or invariant.expected or invariant.output not in floats & theirs.keys():
            continue
        # One bound at a time, or values that rest on one would hide all progress towards the other.
        for side in (dataclasses.replace(invariant, low=-np.inf), dataclasses.replace(invariant, high=np.inf)):
            if invariants.is_proved(side, paired.file.graph, theirs[invariant.output], ranges):
                continue
            lab.bench.progress(f"searching for {invariant.output} outside its range")
            if case := _climb(lab, side, max(starts, key=lambda case: case.size), free):
                with lab.source.reference() as runner, contextlib.suppress(Stopped):
                    lab.work.reference[case] = lab.source.run_case(runner, case)
                    lab.oracle = Oracle(lab.source, lab.work.reference)
                break
