"""Hold every target to the source's invariants and properties, and the source to the user's data."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from xrt.cases.twins import REPEATS, SIZES
from xrt.core.cases import Case, output_of, require_port
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.tensors import dtype_name, is_float, real
from xrt.core.wording import counted, listed
from xrt.judge import invariants, properties
from xrt.judge.compare import deviation
from xrt.judge.invariants import Invariant, Violation
from xrt.judge.lab import Lab
from xrt.judge.oracle import Outputs
from xrt.sources.subject import Subject


def expectations(source: Subject) -> list[Invariant]:
    return [
        Invariant(
            require_port(name, source.outputs, "--expect", "output of the model").name,
            "range",
            low=low,
            high=high,
            expected=True,
        )
        for name, (low, high) in source.bench.options.expect.items()
    ]


def breaches(
    lab: Lab, invariant: Invariant, results: dict[Case, Outputs] | dict[Case, dict[str, np.ndarray]]
) -> Iterator[tuple[Case, Violation]]:
    coarsest = lab.oracle_in(lab.unit).coarsest
    for case, outputs in results.items():
        for key, array in outputs.items():
            if output_of(key) == invariant.output and not (case.extreme and invariant.expected):
                if invariant.kind == "finite" and isinstance(array, np.ndarray) and not np.isfinite(real(array)).all():
                    # Where rounding alone can overflow, the reference being finite proves nothing.
                    allowance = lab.oracle.allowances(case, 2)[key]
                    if (
                        invariant.output in lab.oracle.random
                        or deviation(array, lab.work.reference[case][key], allowance).agrees
                    ):
                        continue
                if found := invariants.violation(invariant, array, lab.work.reference[case][key], coarsest):
                    yield case, found


def invariant_findings(lab: Lab) -> list[Finding]:
    """One finding for each broken invariant. It takes its culprit from the diagnosis of the same targets."""
    found = []
    for invariant in lab.invariants:
        own = list(breaches(lab, invariant, lab.work.reference)) if invariant.expected else []
        broken = {trial: cases for trial in lab.trials if (cases := list(breaches(lab, invariant, trial.outputs)))}
        if lab.unit == "int8" and not invariant.expected:  # a quantised softmax is off by its step
            broken = {trial: cases for trial, cases in broken.items() if trial.failing_case or not trial.paired}
        if not own and not broken:
            continue
        shown = own or [item for cases in broken.values() for item in cases]
        case, violation = min(shown, key=lambda item: (item[0].extreme, item[0].stretched, not item[0].given))
        names = ["the source itself"] if own else list(map(str, broken))
        blamed = [
            f
            for f in lab.findings
            if f.kind is not Kind.INVARIANT and set(f.targets) & set(names) and f.severity is not Severity.NOTE
        ]
        # A range that the user expects of real data says nothing of inputs on a scale that xrt guessed.
        soft = case.extreme or (case.stretched and (invariant.expected or all(trial.soft for trial in broken)))
        promise = f"the source's {invariant.op}" if invariant.op else "--expect" if invariant.expected else None
        found.append(
            Finding(
                severity=Severity.WARNING if soft else Severity.ERROR,
                kind=Kind.INVARIANT,
                culprit=Culprit.MODEL if own else blamed[0].culprit if blamed else Culprit.UNKNOWN,
                targets=tuple(map(str, broken)),
                layer=lab.source.layers.of(invariant.node) if invariant.node else None,
                ops=(invariant.op,) if invariant.op else (),
                case=case.name,
                message=f"In {listed(names)}, {invariant.output} has {violation.describe(invariant)}"
                + (f", which {promise} rules out." if promise else "."),
            )
        )
    return found


def check_properties(lab: Lab) -> list[Finding]:
    """Note the source's properties that every target kept, and report those that one broke."""
    found = []
    trials = [trial for trial in lab.trials if trial.outputs and not lab.oracle.random]
    for twin in properties.of_source(lab.work.twins, lab.work.reference) if trials else ():
        if lab.unit == "int8" and twin.claim != REPEATS:
            continue  # a scale taken from the whole batch ties every element to every other
        tested = [trial for trial in trials if twin.base in trial.outputs and twin.variant in trial.outputs]
        # A target that agrees with the source on both cases has the property as surely as the source does.
        broken = [t for t in tested if t.failing_case and not properties.holds(twin, t.outputs, lab.oracle_for(t))]
        if len(tested) == len(trials) and not any(trial.failing_case for trial in trials):
            lab.properties.append(twin.claim)
        if broken:
            blamed = [f.culprit for f in lab.findings if set(f.targets) & set(map(str, broken))]
            found.append(
                Finding(
                    severity=Severity.WARNING if all(trial.soft for trial in broken) else Severity.ERROR,
                    kind=Kind.NONDETERMINISTIC if twin.claim == REPEATS else Kind.INVARIANT,
                    culprit=blamed[0] if blamed else Culprit.UNKNOWN,
                    targets=tuple(map(str, broken)),
                    case=twin.variant.name,
                    message=f"In the source, {twin.claim}; in {listed(broken)}, that does not hold.",
                )
            )
    shapes = [{tuple(array.shape for array in case.feeds.values()) for case in trial.outputs} for trial in trials]
    if shapes and all(len(each) > 1 for each in shapes) and not any(t.failing_case or t.stops for t in trials):
        lab.properties.append(SIZES)
    return found


def source_findings(lab: Lab) -> list[Finding]:
    """What the user's own data shows about the source: NaN from finite inputs, or other outputs than were stored."""
    found: list[Finding] = []
    for case, outputs in lab.work.reference.items():
        finite = all(not is_float(dtype_name(a)) or np.isfinite(a).all() for a in case.feeds.values())
        broken = [key for key, a in outputs.items() if is_float(dtype_name(a)) and np.isnan(a).any()]
        if finite and broken and not case.extreme and not any(f.kind is Kind.INVARIANT for f in found):
            count = sum(int(np.isnan(outputs[key]).sum()) for key in broken)
            message = (
                f"The source itself gives NaN in {counted(count, 'element')} of {listed(broken)}, on finite inputs."
            )
            found.append(
                Finding(
                    severity=Severity.WARNING,
                    kind=Kind.INVARIANT,
                    culprit=Culprit.MODEL,
                    case=case.name,
                    message=message,
                )
            )
        stored = {name: _shaped_like(array, outputs[name]) for name, array in case.stored.items()}
        given = dict(stored)
        for name in [name for name, array in given.items() if _are_labels(array, outputs[name])]:
            del stored[name]
            if not any(f.kind is Kind.PRECONDITION for f in found):
                found.append(
                    Finding(
                        severity=Severity.WARNING,
                        kind=Kind.PRECONDITION,
                        culprit=Culprit.UNKNOWN,
                        message=f"The values stored for {name} in {case.name} are whole numbers and the model's are "
                        "not, so they were taken for labels and not compared.",
                    )
                )
        for name, slack in case.stored_slack.items():
            if name in stored and stored[name].shape == outputs[name].shape:
                slack = slack.reshape(stored[name].shape)
                stored[name] = np.clip(outputs[name], stored[name] - slack, stored[name] + slack)
        if stored and not any(f.kind is Kind.MISMATCH for f in found) and not lab.oracle.agrees(case, stored):
            name, worst = max(lab.oracle.compare(case, stored, 2).items(), key=lambda item: item[1].score)
            if isinstance(worst.actual, float):  # as the file has it, not as its rounding was allowed for
                worst = dataclasses.replace(worst, actual=float(real(given[name])[worst.index]))
            found.append(
                Finding(
                    severity=Severity.ERROR,
                    kind=Kind.MISMATCH,
                    culprit=Culprit.UNKNOWN,
                    case=case.name,
                    message=f"The output {name} stored in {case.name} is {worst}.",
                    next="store them again if the model has changed on purpose; if they are labels, rename them",
                )
            )
    return found


def _are_labels(stored: np.ndarray, output: np.ndarray) -> bool:
    """A data set's target column is often named like the layer that predicts it."""
    if not is_float(dtype_name(output)) or stored.dtype.kind not in "fiub" or np.unique(stored).size < 2:
        return False
    return bool((stored == np.rint(stored)).all() and (np.abs(real(output) - np.rint(real(output))) > 0.01).any())


def _shaped_like(stored: np.ndarray, output: np.ndarray) -> np.ndarray:
    return stored.reshape(output.shape) if stored.squeeze().shape == output.squeeze().shape else stored
