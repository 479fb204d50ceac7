"""Hold every target to the source's invariants and properties, and the source to the user's data."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from xrt.cases.twins import REPEATS, SIZES, Twin
from xrt.core.cases import Case, output_of, require_port
from xrt.core.findings import Notes, of_model
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.tensors import Array, Tensors, dtype_name, is_finite, is_float, real
from xrt.core.wording import counted
from xrt.graphs.precision import is_quantised
from xrt.judge import invariants, properties
from xrt.judge.compare import deviation
from xrt.judge.invariants import Invariant, Violation
from xrt.judge.oracle import Oracle
from xrt.judge.standard import Outcome, Standard
from xrt.judge.trials import Trial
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
        for name, (low, high) in source.session.options.expect.items()
    ]


def breaches(outcome: Outcome, invariant: Invariant, trial: Trial | None) -> Iterator[tuple[Case, Violation]]:
    oracle, reference = outcome.standard.oracle, outcome.standard.work.reference
    if trial is None:
        return _breaches(oracle, invariant, reference, reference)
    if trial.paired and is_quantised(trial.subject.graph) and not invariant.expected:
        return iter(())  # a quantised softmax is off by its step
    return _breaches(oracle.in_unit(trial.unit or trial.setup.unit), invariant, trial.outputs, reference)


def _breaches(
    oracle: Oracle, invariant: Invariant, results: Mapping[Case, Tensors], reference: Mapping[Case, Tensors]
) -> Iterator[tuple[Case, Violation]]:
    for case, outputs in results.items():
        for key, array in outputs.items():
            if output_of(key) != invariant.output or (case.extreme and invariant.expected):
                continue
            if invariant.kind == "finite" and isinstance(array, np.ndarray) and not is_finite(array):
                # Where rounding alone can overflow, the reference being finite proves nothing.
                allowance = oracle.allowances(case, 2)[key]
                if invariant.output in oracle.random or deviation(array, reference[case][key], allowance).agrees:
                    continue
            if found := invariants.violation(invariant, array, reference[case][key], oracle.coarsest):
                yield case, found


def _culprit(trials: Sequence[Trial], diagnosis: Sequence[Finding]) -> Culprit:
    """That of the diagnosis of the same targets."""
    faults = [f for f in diagnosis if f.kind is not Kind.INVARIANT and f.severity is not Severity.NOTE]
    return next((f.culprit for f in faults if set(f.targets) & set(map(str, trials))), Culprit.UNKNOWN)


def _breakers(outcome: Outcome, invariant: Invariant) -> dict[Trial, list[tuple[Case, Violation]]]:
    return {trial: cases for trial in outcome.trials if (cases := list(breaches(outcome, invariant, trial)))}


def _names(trials: Collection[Trial]) -> list[str]:
    """A scan's releases are counted, as there may be dozens."""
    scans = Counter(trial.label for trial in trials if trial.target.scanned)
    named = [str(trial) for trial in trials if not trial.target.scanned]
    return named + [f"{counted(count, 'release')} of {label}" for label, count in scans.items()]


def _broken(outcome: Outcome, invariant: Invariant, diagnosis: Sequence[Finding]) -> Finding | None:
    own = list(breaches(outcome, invariant, None)) if invariant.expected else []
    broken = _breakers(outcome, invariant)
    if not (shown := own or [item for cases in broken.values() for item in cases]):
        return None
    case, violation = min(shown, key=lambda item: (item[0].extreme, item[0].stretched, not item[0].given))
    names, culprit = (
        (_names(broken), _culprit([*broken], diagnosis)) if not own else (["the source itself"], Culprit.MODEL)
    )
    promise = f"the source's {invariant.op}" if invariant.op else "--expect" if invariant.expected else None
    return of_model.broken_invariant(names, invariant.output, violation.describe(invariant), promise).but(
        severity=_severity(invariant, case, [*broken]),
        culprit=culprit,
        targets=tuple(map(str, broken)),
        layer=outcome.source.layers.of(invariant.node) if invariant.node else None,
        ops=(invariant.op,) if invariant.op else (),
        case=case.name,
    )


def _severity(invariant: Invariant, case: Case, broken: Sequence[Trial]) -> Severity:
    """A range that the user expects of real data says nothing of inputs on a scale that xrt guessed."""
    soft = case.extreme or (case.stretched and (invariant.expected or all(trial.soft for trial in broken)))
    return Severity.WARNING if soft else Severity.ERROR


def check_invariants(outcome: Outcome, diagnosis: Sequence[Finding]) -> Notes:
    return Notes([finding for each in outcome.standard.invariants if (finding := _broken(outcome, each, diagnosis))])


def _of_twin(standard: Standard, twin: Twin, trials: Sequence[Trial], diagnosis: Sequence[Finding]) -> Notes:
    tested = [trial for trial in trials if twin.base in trial.outputs and twin.variant in trial.outputs]
    # A target that agrees with the source on both cases has the property as surely as the source does.
    broken = [t for t in tested if t.failing_case and not properties.holds(twin, t.outputs, standard.oracle_for(t))]
    if not broken:
        return Notes(properties=[twin.claim] * (len(tested) == len(trials) and not any(t.failing_case for t in trials)))
    finding = of_model.broken_property(twin.claim, _names(broken), twin.claim == REPEATS)
    severity = Severity.WARNING if all(trial.soft for trial in broken) else Severity.ERROR
    return Notes([finding.but(severity=severity, culprit=_culprit(broken, diagnosis), case=twin.variant.name)])


def check_properties(outcome: Outcome, diagnosis: Sequence[Finding]) -> Notes:
    """Note the source's properties that every target kept, and report those that one broke."""
    standard, notes = outcome.standard, Notes()
    trials = [trial for trial in outcome.trials if trial.outputs]
    if not trials or standard.oracle.random:
        return notes
    for twin in properties.of_source(standard.work.twins, standard.work.reference):
        # A scale taken from the whole batch ties every element to every other.
        if not (outcome.paired and is_quantised(outcome.paired.file.graph)) or twin.claim == REPEATS:
            notes += _of_twin(standard, twin, trials, diagnosis)
    return notes + Notes(properties=[SIZES] * all(map(_took_other_sizes, trials)))


def _took_other_sizes(trial: Trial) -> bool:
    shapes = {tuple(np.shape(array) for array in case.feeds.values()) for case in trial.outputs}
    return len(shapes) > 1 and not trial.failing_case and not trial.stops


def source_findings(standard: Standard) -> Notes:
    """What the user's own data shows about the source, once for each sort."""
    found: dict[str | None, Finding] = {}
    for case, outputs in standard.work.reference.items():
        for finding in (*_nan_from_finite(case, outputs), *_against_stored(standard, case, outputs)):
            found.setdefault(finding.code, finding)
        if any(finding.severity is Severity.ERROR for finding in found.values()):
            break  # each further comparison would cost a measure of noise
    return Notes([*found.values()])


def _nan_from_finite(case: Case, outputs: Tensors) -> Iterator[Finding]:
    floats = {key: a for key, a in outputs.items() if is_float(dtype_name(a)) and not is_finite(a)}
    counts = {key: int(np.isnan(array).sum()) for key, array in floats.items()}
    if any(counts.values()) and not case.extreme and all(map(is_finite, case.feeds.values())):
        yield of_model.source_gives_nan([key for key in counts if counts[key]], sum(counts.values())).but(
            case=case.name
        )


def _against_stored(standard: Standard, case: Case, outputs: Tensors) -> Iterator[Finding]:
    given = {name: _shaped_like(array, outputs[name]) for name, array in case.stored.items()}
    labels = [name for name, array in given.items() if _are_labels(array, outputs[name])]
    yield from (of_model.stored_labels(name, case.name) for name in labels)
    stored = {name: array for name, array in given.items() if name not in labels}
    for name, slack in case.stored_slack.items():
        if name in stored and stored[name].shape == outputs[name].shape:
            slack = slack.reshape(stored[name].shape)
            stored[name] = np.clip(outputs[name], stored[name] - slack, stored[name] + slack)
    if stored and not standard.oracle.agrees(case, stored):
        name, worst = max(standard.oracle.compare(case, stored, 2).items(), key=lambda item: item[1].score)
        if isinstance(worst.actual, float):  # as the file has it, not as its rounding was allowed for
            worst = dataclasses.replace(worst, actual=float(real(given[name])[worst.index]))
        yield of_model.stored_output_differs(name, case.name, str(worst))


def _are_labels(stored: Array, output: Array) -> bool:
    """A data set's target column is often named like the layer that predicts it."""
    if not is_float(dtype_name(output)) or stored.dtype.kind not in "fiub" or np.unique(stored).size < 2:
        return False
    return bool((stored == np.rint(stored)).all() and (np.abs(real(output) - np.rint(real(output))) > 0.01).any())


def _shaped_like(stored: Array, output: Array) -> Array:
    return stored.reshape(output.shape) if stored.squeeze().shape == output.squeeze().shape else stored
