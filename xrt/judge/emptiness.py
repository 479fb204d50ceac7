"""Refuse a pass that proves nothing: constant outputs, or an allowance too wide to show a fault."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from xrt.core.cases import Case, output_of
from xrt.core.errors import Stopped
from xrt.core.findings import of_file, of_model
from xrt.core.report import Finding
from xrt.core.tensors import STRING, dtype_name, is_float, real
from xrt.core.wording import gist
from xrt.graphs.graph import Graph
from xrt.judge import signal
from xrt.judge.acquit import in_float64
from xrt.judge.compare import Deviation
from xrt.judge.noise import Allowance
from xrt.judge.signal import Signal
from xrt.judge.standard import Outcome, Standard

# Beyond this share of an output's spread, not even a gross fault of a runtime would show.
MAX_HALF_WIDTH = 0.15


def _own_weights(graph: Graph, output: str, live: list[str]) -> bool:
    """Whether some weight reaches `output` and none of the `live` outputs."""
    shared = set(graph.ancestors(live))
    own = [node for node in graph.ancestors([output]) if node not in shared]
    return any(is_float(c.dtype) and c.size > 1 for n in own for name in n.inputs if (c := graph.constants.get(name)))


def check_signal(outcome: Outcome) -> Iterator[Finding]:
    oracle = outcome.standard.oracle
    cases = [case for case in oracle.reference if not case.extreme and any(case in t.outputs for t in outcome.trials)]
    if all(case.extreme for case in oracle.reference):
        yield of_model.never_finite()
    if reasons := oracle.unproved() + oracle.in_unit(outcome.unit).unproved():
        yield of_model.noise_unknown(gist(reasons[0]))
    signals = _signals(outcome, cases) if cases else {}
    live = [name for name, found in signals.items() if found.varies and found.width < 1]
    yield from filter(None, (_of_output(outcome, name, found, cases, live) for name, found in signals.items()))


def _signals(outcome: Outcome, cases: Sequence[Case]) -> dict[str, Signal]:
    """A model with a state may answer alike on its first call, so later calls count if that one does not vary."""
    standard, reference = outcome.standard, outcome.standard.oracle.reference

    def measured(name: str) -> Signal:
        keys = [k for k in reference[cases[0]] if output_of(k) == name and all(k in reference[case] for case in cases)]
        found = [
            signal.measure(
                [reference[case][key] for case in cases],
                [_used(outcome, case, key) for case in cases],
                [companion[key] for companion in standard.work.companions if key in companion],
                _is_batched(standard, name),
            )
            for key in dict.fromkeys([keys[0], keys[-1]])
        ]
        return max(found, key=lambda each: each.varies)

    return {
        port.name: measured(port.name) for port in outcome.source.outputs if port.name not in standard.oracle.random
    }


def _of_output(outcome: Outcome, name: str, found: Signal, cases: Sequence[Case], live: list[str]) -> Finding | None:
    """A dead output beside live ones blocks a pass only if it hides weights that they do not show."""
    if name in live and (found.width <= signal.WIDE or outcome.session.options.tolerance):
        return None
    blocking = not live or name in live or _own_weights(outcome.source.graph, name, live)
    if found.varies:
        return _too_wide(outcome, name, found, cases[found.best], name in live, blocking)
    if live and name not in outcome.source.graph.varying:
        return None
    if found.tied:
        return of_model.tied_output(name, blocking)
    sample = outcome.standard.oracle.reference[cases[0]][name]
    same = sample.size and dtype_name(sample) != STRING and (sample == sample.flat[0]).all()
    return of_model.constant_output(name, found.empty, float(real(sample).flat[0]) if same else None, blocking)


def _is_accounted(outcome: Outcome) -> bool:
    account = outcome.account
    return bool(account and account.complete and not (account.places or account.unexplained or account.cut_short))


def _too_wide(outcome: Outcome, name: str, found: Signal, case: Case, live: bool, blocking: bool) -> Finding | None:
    """Where float32 is too coarse to tell, float64 can clear the export, or convict it."""
    if not outcome.unit and (result := _in_float64(outcome, name, case, found)):
        worst, allowance, exact = result
        if worst.agrees and float(np.sqrt(np.mean(allowance.amount**2))) <= signal.WIDE * found.spread:
            return None
        if exact and not worst.agrees and (finding := _conviction(outcome, name, case, worst, found.spread)):
            return finding
    coarsest = outcome.standard.oracle.coarsest
    # Half precision is this noisy by nature. What the samples cannot show, each node has shown alone.
    if live and coarsest != "float32" and _is_accounted(outcome) and found.width <= MAX_HALF_WIDTH:
        return of_model.half_precision_model(name, coarsest, found.width)
    if live:
        finding = of_model.wide_allowance(name, found.width, found.spread, blocking)
    else:
        finding = of_model.faint_output(name, found.spread, blocking)
    return of_model.in_half_precision(finding, coarsest) if coarsest != "float32" else finding


def _in_float64(outcome: Outcome, name: str, case: Case, found: Signal) -> tuple[Deviation, Allowance, bool] | None:
    paired = outcome.paired
    if paired is None or paired.alone or not paired.runnable or found.width >= 1 / signal.WIDE:
        return None
    try:
        deviations, allowances, exact = in_float64(outcome.standard.oracle, paired, case)
    except Stopped:
        return None
    return (deviations[name], allowances[name], exact) if name in deviations else None


def _conviction(outcome: Outcome, name: str, case: Case, worst: Deviation, spread: float) -> Finding | None:
    """ONNX's reference implementation has flaws of its own, so it convicts only where the runtimes are as far off."""
    if not (worst.error and worst.allowed and worst.error > signal.WIDE * spread):
        return None
    trials = [trial for trial in outcome.file_trials if case in trial.outputs]
    errors = [abs(float(real(trial.outputs[case][name])[worst.index]) - float(worst.actual or 0)) for trial in trials]
    if min(errors, default=np.inf) >= worst.error / 2:
        return None
    return of_file.wrong_in_float64(name, str(worst)).but(targets=tuple(map(str, trials)), case=case.name)


def _used(outcome: Outcome, case: Case, key: str) -> Allowance:
    """A converted file's own noise is a matter of its cost, so only the source's counts."""
    oracle = outcome.standard.oracle
    return (oracle.used.get(case) or oracle.allowances(case, 0))[key]


def _is_batched(standard: Standard, output: str) -> bool:
    """Whether the output's first axis follows the batch, so that its rows are answers to different inputs."""
    dynamic = [port.name for port in standard.source.inputs if (port.shape or (None,))[0] is None and port.shape != ()]
    return bool(dynamic) and all(
        out[output].shape[:1] == case.feeds[dynamic[0]].shape[:1] for case, out in standard.oracle.reference.items()
    )
