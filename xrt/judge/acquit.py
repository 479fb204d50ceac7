"""The careful steps on either side of a verdict: excuse an honest difference, and distrust a loose agreement."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xrt.core import targets
from xrt.core.cases import Case, output_of
from xrt.core.errors import Stopped
from xrt.core.findings import of_run
from xrt.core.report import Finding
from xrt.core.tensors import Array, Tensors, dtype_name, is_float
from xrt.formats.paired import Paired
from xrt.graphs.precision import is_quantised
from xrt.judge import noise
from xrt.judge.compare import Deviation, deviation
from xrt.judge.effect import effect
from xrt.judge.noise import FIRST_PROBES, SECOND_PROBES
from xrt.judge.oracle import Oracle, agree
from xrt.judge.standard import Standard
from xrt.judge.trials import Trial
from xrt.sources.subject import Tweak
from xrt.workers.stepping import Engine, Probe, Stepper

# Op replay explains a bias of some float steps, so an error of this many allowances is not worth replaying.
MAX_EXCUSABLE_SCORE = 1000
# When no runtime agrees, their common bias must be small too before float64 is worth its cost.
MAX_SHARED_SCORE = 30


def tap_target(trial: Trial, case: Case) -> tuple[dict[str, Array], dict[str, Array]]:
    """Every input-dependent tensor as plain kernels compute it, and as the target does when all are fetched."""
    subject, feeds = trial.subject, trial.feeds(case)
    with subject.steps() as steps:
        plain = steps.ask(Stepper.tap, feeds, list(subject.graph.outputs), 0)["values"]
    names = [
        n for n in plain if n in subject.graph.varying and n in subject.graph.producer and plain[n].dtype != object
    ]
    return plain, subject.run_part(trial.target, feeds, names, plain)


def is_overflow(trial: Trial, case: Case) -> bool:
    """Whether a difference shows only as overflow or underflow, at an output or on the way to one."""
    if all(found.agrees or found.only_non_finite for found in trial.judgement.deviations[case].values()):
        return True
    ordinary = next((other for other in trial.outputs if not other.stretched and not other.extreme), None)

    def broken(values: Tensors) -> set[str]:
        return {name for name, a in values.items() if is_float(dtype_name(a)) and not np.isfinite(a).all()}

    try:
        return ordinary is not None and bool(
            broken(tap_target(trial, case)[1]) - broken(tap_target(trial, ordinary)[1])
        )
    except Stopped:
        return False


def every_op_is_right(oracle: Oracle, trial: Trial, case: Case) -> bool:
    """A tapped run must reproduce the suspect output, or it is another program; then each op is replayed alone."""
    subject, rule = trial.subject, oracle.rule
    _, tapped = tap_target(trial, case)
    outputs = trial.paired.results(tapped) if trial.paired else {name: tapped[name] for name in subject.graph.outputs}
    for name, array in outputs.items():
        allowance = oracle.allowances(case, 2)[name]
        # Far inside the allowance: fusing or not may change the last bits, and nothing more.
        close = noise.Allowance(np.maximum(allowance.amount / 8, noise.by_steps(array, 4).amount), allowance.unjudged)
        if not deviation(array, trial.outputs[case][name], close).agrees:
            return False
    # The runtime that lends its kernels cannot vouch for itself, so ONNX's reference implementation replays its ops.
    lends = trial.target.family == targets.stand_in().family and not trial.target.device
    engine: Engine = "reference" if lends else "plain"
    feeds, names = {**trial.feeds(case), **tapped}, list(tapped)

    def replay(probe: Probe | None = None) -> dict[str, Array]:
        with subject.steps(probe, replay=True, engine=engine) as steps:
            return steps.once(feeds, names)

    expected = replay()
    probes = [replay(Probe(seed, rule.units, every_op=True)) for seed in range(SECOND_PROBES)]
    for name in names:
        allowance = noise.measured(expected[name], [probe[name] for probe in probes], rule.units, rule.second)
        if not deviation(tapped[name], expected[name], allowance).agrees:
            return False
    return True


def in_float64(
    oracle: Oracle, paired: Paired, case: Case
) -> tuple[dict[str, Deviation], dict[str, noise.Allowance], bool]:
    """Both sides in float64, where only the folding of weights still rounds. Also whether every op could be."""
    paired.source.session.progress("comparing in float64")
    with paired.source.steps(float64=True) as steps:
        ours = paired.source.run_case(steps, case)
        exact = not steps.ask(Stepper.narrow_ops)
    with paired.file.steps(float64=True) as steps:
        theirs = paired.run_case(steps, case)
    probes = []
    for seed in range(FIRST_PROBES):
        with paired.source.steps(Probe(seed, 1, every_op=False), float64=True) as steps:
            probes.append(paired.source.run_case(steps, case))
    limit = noise.FULL_PRECISION.first
    allowances = {
        key: noise.measured(
            ours[key], [probe[key] for probe in probes], 1, limit, "float32" if ours[key].dtype.kind == "f" else None
        )
        for key in theirs
        if output_of(key) not in oracle.random
    }
    return (
        {key: deviation(theirs[key], ours[key], allowance) for key, allowance in allowances.items()},
        allowances,
        exact,
    )


def _file_is_right(standard: Standard, trial: Trial, case: Case, trials: Sequence[Trial]) -> bool:
    if trial.paired is None:
        return True
    others = [other for other in trials if other.paired is trial.paired and case in other.judgement.deviations]
    if any(agree(other.judgement.deviations[case]) for other in others):
        return True
    return trial.worst(case)[1].score <= MAX_SHARED_SCORE and agree(in_float64(standard.oracle, trial.paired, case)[0])


def acquit(standard: Standard, trial: Trial, trials: Sequence[Trial]) -> Finding | None:
    """A `precision` finding if rounding alone explains every case on which the trial is suspect."""
    case = trial.failing_case
    if case is None or standard.session.options.tolerance or len(case.calls) > 1 or trial.control:
        return None
    suspects = [other for other, found in trial.judgement.deviations.items() if not agree(found)]
    ordinary = [case, *(other for other in suspects if other is not case and not other.extreme)]
    finding = _chosen_precision(standard, trial, suspects) or _reduced_precision(standard, trial, suspects)
    if not finding and all(_is_rounding(standard, trial, suspect, trials) for suspect in ordinary):
        finding = of_run.rounding(*_largest_error(trial))
    return finding and finding.but(culprit=trial.target.culprit, targets=(str(trial),), case=case.name)


def _largest_error(trial: Trial) -> tuple[str, str, float | None, int]:
    pairs = [pair for each in trial.judgement.deviations.values() for pair in each.items() if not pair[1].agrees]
    key, found = max(pairs, key=lambda pair: pair[1].error or 0)
    return trial.label, key, found.error, found.wrong


def _is_rounding(standard: Standard, trial: Trial, case: Case, trials: Sequence[Trial]) -> bool:
    oracle = standard.oracle_for(trial)
    try:
        score = max(found.score for found in oracle.compare(case, trial.outputs[case], 2).values())
        # A value that lands on the next level of a grid is off by far more than any float step.
        if score <= 1 or (score > MAX_EXCUSABLE_SCORE and not is_quantised(trial.source.graph)) or oracle.unit:
            return score <= 1
        standard.session.progress(f"replaying each op of {trial}")
        return _file_is_right(standard, trial, case, trials) and every_op_is_right(oracle, trial, case)
    except Stopped as stop:
        if stop.blameless:
            raise  # it might have been acquitted, so it must not be convicted
        return False


def by_design(standard: Standard, trial: Trial) -> Finding | None:
    """What it costs that a target which agrees in its own narrower type computes in that type."""
    if not (unit := trial.target.traits.unit) or not trial.outputs:
        return None
    errors = [found.error or 0 for each in trial.judgement.deviations.values() for found in each.values()]
    finding = of_run.narrow_by_design(trial.label, unit, max(errors, default=0), effect(standard, trial))
    return finding.but(culprit=trial.target.culprit, targets=(str(trial),))


def _chosen_precision(standard: Standard, trial: Trial, suspects: list[Case]) -> Finding | None:
    """A type that the runtime chose is the cause if its plain mode agrees, and the error is of that type's size."""
    oracle, unit = standard.oracle_for(trial), trial.setup.unit
    for suspect in suspects if unit else ():
        exact = trial.on(trial.target.plain()).rerun(suspect)
        if not (
            exact and oracle.agrees(suspect, exact) and oracle.in_unit(unit).agrees(suspect, trial.outputs[suspect])
        ):
            return None
    return of_run.chosen_precision(*_largest_error(trial), unit).but(next=trial.setup.advice) if unit else None


def _reduced_precision(standard: Standard, trial: Trial, suspects: list[Case]) -> Finding | None:
    """On an accelerator, TF32 is the cause only if turning it off restores agreement and the error is of its size."""
    oracle, devices, device = standard.oracle_for(trial), trial.target.runtime.devices, trial.target.device or ""
    if not (device or trial.plugin) or not devices or oracle.unit:
        return None
    by_nature = device.partition(":")[0] in devices.half
    for suspect in suspects:
        if not by_nature:
            exact = trial.rerun(suspect, Tweak(tf32=False))
            if exact is None or not oracle.agrees(suspect, exact):
                return None
        if not oracle.in_unit("float16").agrees(suspect, trial.outputs[suspect]):
            return None
    if by_nature:
        return of_run.half_precision(*_largest_error(trial))
    return of_run.tf32(*_largest_error(trial), devices.tf32_advice(device))
