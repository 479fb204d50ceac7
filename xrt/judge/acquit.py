"""The careful steps on either side of a verdict: excuse an honest difference, and distrust a loose agreement."""

from __future__ import annotations

import numpy as np

from xrt.core.cases import Case, output_of
from xrt.core.errors import Stopped
from xrt.core.report import Finding, Kind, Severity
from xrt.core.tensors import Array, Tensors, dtype_name, is_float
from xrt.formats.paired import Paired
from xrt.judge import noise
from xrt.judge.compare import Deviation, deviation
from xrt.judge.lab import Lab
from xrt.judge.noise import FIRST_PROBES, SECOND_PROBES
from xrt.judge.oracle import agree
from xrt.judge.trials import Trial
from xrt.sources.subject import TfModel

# Op replay explains a bias of some float steps, so an error of this many allowances is not worth replaying.
MAX_EXCUSABLE_SCORE = 1000
# When no runtime agrees, their common bias must be small too before float64 is worth its cost.
MAX_SHARED_SCORE = 30
# Accelerators whose own precision is half, whatever the model's.
_HALF_PROVIDERS = ("coreml", "qnn", "nnapi")


def worst(trial: Trial, case: Case) -> tuple[str, Deviation]:
    return max(trial.judgement.deviations[case].items(), key=lambda item: item[1].score)


def subject_feeds(trial: Trial, case: Case) -> dict[str, Array]:
    """The first call's inputs, as the trial's own graph names them."""
    if trial.paired:
        return trial.paired.feeds(case.feeds)
    return {**{state["input"]: state["initial"] for state in trial.source.states}, **case.feeds}


def tap_target(trial: Trial, case: Case) -> tuple[dict[str, Array], dict[str, Array]]:
    """Every input-dependent tensor as plain kernels compute it, and as the target does when all are fetched."""
    subject, feeds = trial.subject, subject_feeds(trial, case)
    with subject.steps() as steps:
        plain = steps.ask("tap", feeds=feeds, fetches=list(subject.graph.outputs), units=0)["values"]
    names = [
        n for n in plain if n in subject.graph.varying and n in subject.graph.producer and plain[n].dtype != object
    ]
    return plain, subject.run_part(trial.target, feeds, names, plain, **trial.settings)


def is_overflow(lab: Lab, trial: Trial, case: Case) -> bool:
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


def every_op_is_right(lab: Lab, trial: Trial, case: Case) -> bool:
    """A tapped run must reproduce the suspect output, or it is another program; then each op is replayed alone."""
    subject, rule = trial.subject, lab.oracle_for(trial).rule
    _, tapped = tap_target(trial, case)
    outputs = trial.paired.results(tapped) if trial.paired else {name: tapped[name] for name in subject.graph.outputs}
    for name, array in outputs.items():
        allowance = lab.oracle_for(trial).allowances(case, 2)[name]
        # Far inside the allowance: fusing or not may change the last bits, and nothing more.
        close = noise.Allowance(np.maximum(allowance.amount / 8, noise.by_steps(array, 4).amount), allowance.unjudged)
        if not deviation(array, trial.outputs[case][name], close).agrees:
            return False
    # onnxruntime cannot vouch for itself, so its ops are replayed by ONNX's reference implementation.
    engine = {"engine": "reference"} if trial.target.runtime == "ort" and not trial.target.device else {}
    feeds, names = {**subject_feeds(trial, case), **tapped}, list(tapped)

    def replay(**options: object) -> dict[str, Array]:
        with subject.steps(replay=True, **engine, **options) as steps:
            return steps.once(feeds, names)

    expected = replay()
    probes = [replay(probe={"seed": seed, "units": rule.units, "every_op": True}) for seed in range(SECOND_PROBES)]
    for name in names:
        allowance = noise.measured(expected[name], [probe[name] for probe in probes], rule.units, rule.second)
        if not deviation(tapped[name], expected[name], allowance).agrees:
            return False
    return True


def in_float64(lab: Lab, paired: Paired, case: Case) -> tuple[dict[str, Deviation], dict[str, noise.Allowance], bool]:
    """Both sides in float64, where only the folding of weights still rounds. Also whether every op could be."""
    lab.bench.progress("comparing in float64")
    with lab.source.steps(float64=True) as steps:
        ours = lab.source.run_case(steps, case)
        exact = not isinstance(lab.source, TfModel) or not steps.ask("narrow_ops")
    with paired.file.steps(float64=True) as steps:
        theirs = paired.run_case(steps, case)
    probes = []
    for seed in range(FIRST_PROBES):
        with lab.source.steps(float64=True, probe={"seed": seed, "units": 1, "every_op": False}) as steps:
            probes.append(lab.source.run_case(steps, case))
    limit = noise.FULL_PRECISION.first
    allowances = {
        key: noise.measured(
            ours[key], [probe[key] for probe in probes], 1, limit, "float32" if ours[key].dtype.kind == "f" else None
        )
        for key in theirs
        if output_of(key) not in lab.oracle.random
    }
    return (
        {key: deviation(theirs[key], ours[key], allowance) for key, allowance in allowances.items()},
        allowances,
        exact,
    )


def _file_is_right(lab: Lab, trial: Trial, case: Case) -> bool:
    if trial.paired is None:
        return True
    others = [other for other in lab.trials if other.paired is trial.paired and case in other.judgement.deviations]
    if any(agree(other.judgement.deviations[case]) for other in others):
        return True
    return worst(trial, case)[1].score <= MAX_SHARED_SCORE and agree(in_float64(lab, trial.paired, case)[0])


def _note(trial: Trial, case: Case, cause: str, switch: str | None = None) -> Finding:
    pairs = [pair for each in trial.judgement.deviations.values() for pair in each.items() if not pair[1].agrees]
    key, found = max(pairs, key=lambda pair: pair[1].error or 0)
    size = f"by {found.error:.2g} at worst" if found.error is not None else f"in {found.wrong} elements"
    return Finding(
        severity=Severity.NOTE if switch is None else Severity.WARNING,
        kind=Kind.PRECISION,
        culprit=trial.target.culprit,
        targets=(str(trial),),
        case=case.name,
        message=f"{trial} differs from the reference on {key} {size}. {cause}",
        next=switch,
    )


def acquit(lab: Lab, trial: Trial) -> Finding | None:
    """A `precision` finding if rounding alone explains every case on which the trial is suspect."""
    suspects = [case for case, found in trial.judgement.deviations.items() if not agree(found)]
    case = trial.failing_case
    if case is None or lab.bench.options.tolerance or len(case.calls) > 1 or trial.control:
        return None
    if finding := _reduced_precision(lab, trial, suspects):
        return finding
    oracle = lab.oracle_for(trial)
    try:
        for suspect in [case, *(other for other in suspects if other is not case and not other.extreme)]:
            scores = [found.score for found in oracle.compare(suspect, trial.outputs[suspect], 2).values()]
            if max(scores) <= 1:
                continue
            if max(scores) > MAX_EXCUSABLE_SCORE or oracle.unit:
                return None
            lab.bench.progress(f"replaying each op of {trial}")
            if not (_file_is_right(lab, trial, suspect) and every_op_is_right(lab, trial, suspect)):
                return None
    except Stopped:
        return None
    return _note(trial, case, "Every op is right on its own inputs, so this is rounding that adds up on one side.")


def _reduced_precision(lab: Lab, trial: Trial, suspects: list[Case]) -> Finding | None:
    """On an accelerator, TF32 is the cause only if turning it off restores agreement and the error is of its size."""
    device, case = trial.target.device, trial.failing_case
    if not (device or trial.plugin) or case is None or lab.unit:
        return None
    by_nature = trial.target.runtime == "ort" and (device or "").partition(":")[0] in _HALF_PROVIDERS
    half = lab.oracle_in("float16")
    for suspect in suspects:
        exact = None if by_nature else trial.rerun(suspect, tf32=False)
        if not by_nature and (exact is None or not lab.oracle.agrees(suspect, exact)):
            return None
        if not half.agrees(suspect, trial.outputs[suspect]):
            return None
    if by_nature:
        return _note(
            trial, case, "That fits float16, in which this device computes.", "use the CPU provider if that matters"
        )
    switches = {
        "tf": "tf.config.experimental.enable_tensor_float_32_execution(False)",
        "ort": 'providers=[("CUDAExecutionProvider", {"use_tf32": 0})]'
        if "cuda" in (device or "")
        else "NVIDIA_TF32_OVERRIDE=0",
    }
    cause = "TF32 explains it: the error fits its 10-bit mantissa, and turning it off restores agreement."
    return _note(trial, case, cause, f"to turn TF32 off: {switches[trial.target.runtime]}")
