"""Does a runtime compute a quantised file rightly? Each rounding is judged from that runtime's own earlier ones."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.extension import Switch
from xrt.core.tensors import Tensors, dtype_name, is_float, largest
from xrt.formats.onnx.quantised.simulator import Miss, Simulator
from xrt.judge import noise
from xrt.judge.compare import deviation
from xrt.judge.quantised.simulation import Simulation, distortion
from xrt.judge.trials import Trial
from xrt.sources.subject import AS_IS, Tweak

# Integer kernels scale by a fixed-point factor, or look a function up, and so may land on either neighbour of a value.
MAX_STEPS = 1.1
# An integer softmax looks up its exponentials, and truncates both its factor and its result.
MAX_SOFTMAX_STEPS = 2.1
# One that misses the nearer neighbour more often than this has a rule of its own, such as truncation.
MAX_SHARE = 0.25
# Rounding the operand of a product to 8 bits moves its result by about 1%, and a recurrent layer's by a few.
MAX_LOOSE = 0.1
# After the last rounding, an output is held to this share of its largest value.
OUTPUT_SHARE = 1e-3
# Ties alone can make an output stray this many times as much as they did in any probe, in squared error.
TIE_FACTOR = 4
# Each target is followed through its cases for this long, and through at least two.
SECONDS, LEAST_CASES = 15.0, 2


@dataclass(frozen=True, eq=False)
class Fault:
    """`miss` is the first wrong point, or None if the fault lies after the last, or goes when the points are tapped."""

    case: Case
    miss: Miss | None = None
    taps: Tensors = dataclasses.field(default_factory=dict)
    hidden: bool = False


@dataclass(frozen=True, eq=False)
class Ruling:
    """With a `switch`, the target is right once that is turned off."""

    fault: Fault | None
    followed: int
    switch: Switch | None = None


def is_near(actual: Tensors, expected: Tensors) -> bool:
    def allowance(array: np.ndarray) -> noise.Allowance:
        return noise.fixed(array, OUTPUT_SHARE * largest(array) if is_float(dtype_name(array)) else 0, 0)

    return all(
        deviation(actual[key], array, allowance(array)).agrees for key, array in expected.items() if key in actual
    )


def within_ties(simulation: Simulation, case: Case, actual: Tensors, exact: Tensors) -> bool:
    """Whether outputs differ from the exact ones by no more than ties, and what follows from them, can explain."""
    others = simulation.with_ties(case)
    if (
        distortion([actual], [exact])
        > TIE_FACTOR * max(distortion([other], [exact]) for other in others) + OUTPUT_SHARE**2
    ):
        return False
    whole = [key for key, array in exact.items() if not is_float(dtype_name(array)) and key in actual]
    return all(
        np.shape(actual[key]) == exact[key].shape
        and np.sum(actual[key] != exact[key]) <= TIE_FACTOR * max(np.sum(other[key] != exact[key]) for other in others)
        for key in whole
    )


def is_wrong(simulation: Simulation, miss: Miss) -> bool:
    if simulation.stripped.points[miss.point].loose:
        return miss.worst > MAX_LOOSE
    if simulation.stripped.maker(miss.point) == "Softmax":
        return miss.worst > MAX_SOFTMAX_STEPS
    size = 0 if miss.expected is None else miss.expected.size
    return miss.worst > MAX_STEPS or (miss.share > MAX_SHARE and miss.share * size > 16)


def _tapped(simulation: Simulation, trial: Trial, case: Case, tweak: Tweak) -> Tensors | None:
    assert trial.paired
    names = [name for point in simulation.stripped.points.values() for name in point.taps] + trial.paired.fetches
    try:
        return trial.subject.run_part(trial.target, trial.feeds(case), [*dict.fromkeys(names)], {}, tweak)
    except Stopped as stop:
        if stop.blameless:
            raise
        return None


def follow(simulation: Simulation, trial: Trial, case: Case, outputs: Tensors, tweak: Tweak = AS_IS) -> Fault | None:
    exact, twin = simulation.run([case])[case], simulation.twin
    if is_near(outputs, exact):
        return None
    if (taps := _tapped(simulation, trial, case, tweak)) is None:
        return None if within_ties(simulation, case, outputs, exact) else Fault(case, hidden=True)
    misses, ends = simulation.runner().ask(Simulator.follow, twin.feeds(case.feeds), twin.fetches, taps)
    tapped = twin.results(taps)
    if first := next((miss for miss in misses if is_wrong(simulation, miss)), None):
        # Tapping can bring on a fault that the file as it ships does not have.
        if is_near(outputs, tapped) or not within_ties(simulation, case, outputs, exact):
            return Fault(case, first, taps)
        return None
    if not simulation.stripped.leftovers:
        if not is_near(tapped, twin.results(ends)):
            return Fault(case, None, taps)
        # It is the same program only if it gives the same outputs. Only a case's first call is tapped.
        if len(case.calls) == 1 and is_near(outputs, tapped):
            return None
    excused = within_ties(simulation, case, outputs, exact) or _is_loosely_near(simulation, outputs, tapped)
    return None if excused else Fault(case, hidden=True)


def _is_loosely_near(simulation: Simulation, outputs: Tensors, tapped: Tensors) -> bool:
    loose = any(point.loose for point in simulation.stripped.points.values())
    return loose and distortion([outputs], [tapped]) < MAX_LOOSE**2


def _faults(simulation: Simulation, trial: Trial, cases: Sequence[Case], tweak: Tweak) -> Iterator[Fault | None]:
    end = time.monotonic() + SECONDS
    with trial.subject.runner(trial.target, tweak) as runner:
        for index, case in enumerate(cases):
            if index >= LEAST_CASES and time.monotonic() > end:
                return
            outputs = trial.outputs[case] if tweak is AS_IS else trial.run_case(runner, case)
            yield follow(simulation, trial, case, outputs, tweak)


def _ruling(simulation: Simulation, trial: Trial, cases: Sequence[Case], tweak: Tweak) -> Ruling:
    count = 0
    for count, fault in enumerate(_faults(simulation, trial, cases, tweak), 1):
        if fault:
            return Ruling(fault, count)
    return Ruling(None, count)


def combined(switches: Sequence[Switch]) -> Switch:
    settings = {
        "config": {key: value for each in switches for key, value in each.settings.get("config", {}).items()},
        "disable": [name for each in switches for name in each.settings.get("disable", ())],
    }
    what, advice = (" and ".join(getattr(each, key) for each in switches) for key in ("what", "advice"))
    mode = next((each.mode for each in switches if each.mode is not None), None)
    return Switch(what, advice, settings, mode, lossy=True, saturates=any(each.saturates for each in switches))


def rule(simulation: Simulation, trial: Trial, cases: Sequence[Case]) -> Ruling:
    """What a runtime does by design to be fast is tried before it is called wrong: each switch, then all of them."""
    found = _ruling(simulation, trial, cases, AS_IS)
    lossy = [each for each in trial.target.runtime.switches if isinstance(each, Switch) and each.lossy]
    for switch in [*lossy, *[combined(lossy)] * (len(lossy) > 1)] if found.fault else ():
        assert found.fault
        tried, order = trial.on(trial.target.in_mode(switch.mode)), dict.fromkeys([found.fault.case, *cases])
        try:
            again = _ruling(simulation, tried, [*order], Tweak(settings=switch.settings))
        except Stopped as stop:
            if stop.blameless:
                raise
            continue
        if not again.fault:
            return Ruling(found.fault, again.followed, switch)
    return found
