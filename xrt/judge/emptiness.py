"""Refuse a pass that proves nothing: constant outputs, or an allowance too wide to show a fault."""

from __future__ import annotations

import numpy as np

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.tensors import STRING, dtype_name, is_float, real
from xrt.core.wording import gist, number
from xrt.graphs.graph import Graph
from xrt.judge import signal
from xrt.judge.acquit import in_float64
from xrt.judge.lab import Lab
from xrt.judge.noise import Allowance

_MORE_SIGNAL = "check a trained model, and give it real data with --inputs or its input range with --range"
# A converted file passes only if its noise is well below what the outputs mean.
MAX_CONVERTED_NOISE = 0.15


def _own_weights(graph: Graph, output: str, live: list[str]) -> bool:
    """Whether some weight reaches `output` and none of the `live` outputs."""
    shared = set(graph.ancestors(live))
    own = [node for node in graph.ancestors([output]) if node not in shared]
    return any(is_float(c.dtype) and c.size > 1 for n in own for name in n.inputs if (c := graph.constants.get(name)))


def _no_signal(message: str, next_step: str, blocking: bool = True) -> Finding:
    severity = Severity.WARNING if blocking else Severity.NOTE
    return Finding(
        severity=severity,
        kind=Kind.NO_SIGNAL,
        culprit=Culprit.MODEL,
        inconclusive=blocking,
        message=message,
        next=next_step,
    )


def check_signal(lab: Lab) -> None:
    """Refuse a pass that proves nothing."""
    oracle, graph = lab.oracle, lab.source.graph
    cases = [case for case in oracle.reference if not case.extreme and any(case in t.outputs for t in lab.trials)]
    if all(case.extreme for case in oracle.reference):
        message = "The source gives NaN or infinity on every input that xrt made up."
        lab.findings.append(_no_signal(message, _MORE_SIGNAL))
    if reasons := oracle.unproved() + lab.oracle_in(lab.unit).unproved():
        message = (
            "The targets differ slightly from the source, and xrt cannot tell whether that is rounding, as the source "
            f"refuses to run one op at a time: {gist(reasons[0])}."
        )
        lab.findings.append(_no_signal(message, "set the limit yourself with --tolerance"))
    signals = {}
    for port in lab.source.outputs if cases else ():
        if port.name not in oracle.random:
            outputs = [oracle.reference[case][port.name] for case in cases]
            allowances = [_widest_used(lab, case, port.name) for case in cases]
            companions = [companion[port.name] for companion in lab.work.companions]
            signals[port.name] = signal.measure(outputs, allowances, companions, _is_batched(lab, port.name))
    live = [name for name, found in signals.items() if found.varies and found.width < 1]
    for name, found in signals.items():
        if name in live and (found.width <= signal.WIDE or lab.bench.options.tolerance):
            continue
        blocking = not live or name in live or _own_weights(graph, name, live)
        if found.varies and (lab.unit or not _settled_in_float64(lab, name, cases[found.best], found)):
            if lab.unit and name in live and _conversion_is_proved(lab, found):
                continue
            message = (
                f"Rounding alone could move {name} by {number(100 * found.width)}% of its spread "
                f"({found.spread:.2g}), so agreement proves little."
            )
            if name not in live:
                message = (
                    f"{name} barely depends on the inputs: it varies by {found.spread:.2g}, which rounding could hide."
                )
            hint = "compare both models' accuracy on your own data" if lab.unit else _MORE_SIGNAL
            lab.findings.append(_no_signal(message, hint, blocking))
        elif not found.varies and (name in graph.varying or not live):
            sample = oracle.reference[cases[0]][name]
            same = sample.size and dtype_name(sample) != STRING and (sample == sample.flat[0]).all()
            what = "is empty" if found.empty else f"is {number(float(real(sample).flat[0]))}" if same else "is the same"
            message = f"{name} {what} for every input, so agreement on it proves nothing."
            if found.tied:
                message = f"Rounding alone can change every value of {name}, so none could be compared."
            lab.findings.append(_no_signal(message, _MORE_SIGNAL, blocking))


def _conversion_is_proved(lab: Lab, found: signal.Signal) -> bool:
    """Outputs within a coarse unit's noise could hide a fault, so every weight must have been found intact too."""
    report = lab.weights
    intact = report is not None and all(d.kind == "scaled" for d in report.differences)
    intact = (
        intact and report is not None and all(len(lab.source.graph.constants[n].shape) < 2 for n in report.unmatched)
    )
    return intact and found.width / lab.oracle_in(lab.unit).rule.second <= MAX_CONVERTED_NOISE


def _widest_used(lab: Lab, case: Case, key: str) -> Allowance:
    used = [lab.oracle_in(unit).used.get(case) for unit in dict.fromkeys([None, lab.unit])]
    return max((found[key] for found in used if found), key=lambda allowance: float(allowance.amount.sum()))


def _is_batched(lab: Lab, output: str) -> bool:
    """Whether the output's first axis follows the batch, so that its rows are answers to different inputs."""
    dynamic = [port.name for port in lab.source.inputs if (port.shape or (None,))[0] is None and port.shape != ()]
    reference = lab.oracle.reference
    return bool(dynamic) and all(
        out[output].shape[:1] == case.feeds[dynamic[0]].shape[:1] for case, out in reference.items()
    )


def _settled_in_float64(lab: Lab, name: str, case: Case, found: signal.Signal) -> bool:
    """Where float32 is too coarse to tell, float64 can clear the export, or convict it."""
    if lab.paired is None or lab.alone or not lab.paired.runnable or found.width >= 1 / signal.WIDE:
        return False
    try:
        deviations, allowances, exact = in_float64(lab, lab.paired, case)
    except Stopped:
        return False
    if name not in deviations:
        return False
    worst = deviations[name]
    if worst.agrees:
        return float(np.sqrt(np.mean(allowances[name].amount ** 2))) <= signal.WIDE * found.spread
    # ONNX's reference implementation has flaws of its own, so it convicts only where the runtimes are as far off.
    if exact and worst.error and worst.allowed and worst.error > signal.WIDE * found.spread:
        trials = [trial for trial in lab.trials if trial.paired is lab.paired and case in trial.outputs]
        errors = [
            abs(float(real(trial.outputs[case][name])[worst.index]) - float(worst.actual or 0)) for trial in trials
        ]
        if errors and min(errors) < worst.error / 2:
            lab.findings.append(
                Finding(
                    severity=Severity.ERROR,
                    kind=Kind.MISMATCH,
                    culprit=Culprit.EXPORT,
                    targets=tuple(map(str, trials)),
                    case=case.name,
                    message=f"In float64, where rounding cannot hide it, {name} of the export is {worst}.",
                )
            )
            return True
    return False
