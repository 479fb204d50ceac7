"""What does it cost, here and on other processors, and what would cost less?"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from xrt.commands.quantised.runtimes import by_design
from xrt.core.cases import Case
from xrt.core.extension import Switch
from xrt.core.findings import Notes, of_precision
from xrt.core.findings.of_precision import loss_text
from xrt.core.report import Finding, LayerLoss, Loss, Quantisation, Severity
from xrt.core.targets import Target
from xrt.core.tensors import Tensors
from xrt.diagnose import losses
from xrt.diagnose.run import guarded
from xrt.diagnose.trail import layer_near
from xrt.formats.onnx.quantised.simulator import Setting
from xrt.judge.quantised import sensitivity
from xrt.judge.quantised.cost import Scale
from xrt.judge.quantised.levels import Ruling
from xrt.judge.quantised.simulation import Simulation, distortion
from xrt.judge.standard import Outcome
from xrt.judge.trials import Trial
from xrt.sources.subject import Tweak

EXACT = "exact arithmetic"
# Saturation is simulated on as many cases as fit in this time.
SATURATION_SECONDS = 15.0
# A lossy kernel is worth a warning if it adds this share to the distortion, and moves the cosine's third decimal.
ADDED_SHARE, LEAST_DISTORTION = 0.5, 5e-4
# A file that is further than this from its source on every generated case shows no sign of being usable.
FAR = 0.1


def _matters(before: float, after: float) -> bool:
    return after > (1 + ADDED_SHARE) * before + LEAST_DISTORTION


def _may_saturate(simulation: Simulation) -> bool:
    """Two products of 7-bit weights always fit in 16 bits."""
    weights = [w.levels for w in simulation.stripped.weights.values() if w.grid.dtype == "int8" and w.levels.ndim > 1]
    return any(np.abs(levels.astype(np.int16)).max() > 64 for levels in weights)


def _both_ways(simulation: Simulation, cases: Sequence[Case]) -> tuple[dict[Case, Tensors], dict[Case, Tensors]]:
    """With exact sums and with saturating ones, for as many cases as there is time for."""
    exact, there, end = dict[Case, Tensors](), dict[Case, Tensors](), time.monotonic() + SATURATION_SECONDS
    for case in cases:
        exact |= simulation.run([case])
        there |= simulation.run([case], Setting(saturating=True))
        if time.monotonic() > end:
            break
    return exact, there


def _saturation(outcome: Outcome, simulation: Simulation, scale: Scale, seen: bool) -> Iterator[Finding]:
    """`seen` says that this processor shows it already."""
    switches = {
        trial.target.family: (trial, switch)
        for trial in outcome.file_trials
        for switch in trial.target.runtime.switches
        if isinstance(switch, Switch) and switch.saturates
    }
    if seen or not switches or not _may_saturate(simulation):
        return
    exact, there = _both_ways(simulation, scale.cases)
    reference = exact if outcome.alone else outcome.standard.work.reference
    before, after = (_distorted(results, reference, list(exact)) for results in (exact, there))
    if _matters(before, after):
        part = scale if len(exact) == len(scale.cases) else Scale(scale.standard, list(exact))
        texts = [loss_text(part.loss("", results)) for results in (exact, there)]
        for trial, switch in switches.values():
            own = "" if scale.cases[0].given else " on generated inputs"
            finding = of_precision.saturates_elsewhere(
                trial.target.runtime.title, texts[0], texts[1] + own, trial.target.culprit
            )
            yield finding.but(next=switch.advice, targets=(str(trial),))


def _of_switch(simulation: Simulation, scale: Scale, trial: Trial, ruling: Ruling) -> Finding:
    """It is the runtime's fault if the user's rows are within the limit without it."""
    assert ruling.switch
    tried = trial.on(trial.target.in_mode(ruling.switch.mode)).run(scale.cases, Tweak(settings=ruling.switch.settings))
    both = trial.outputs.keys() & tried.outputs.keys()
    if not (cases := [case for case in scale.cases if case in both]):
        return by_design(simulation, trial, ruling, None)
    scale, reference = scale if cases == scale.cases else Scale(scale.standard, cases), scale.standard.work.reference
    if simulation.paired.alone:  # whose reference is this very runtime
        scale = Scale(scale.standard.with_cases(reference := {case: tried.outputs[case] for case in cases}), cases)
    loss, without = (scale.loss("", each.outputs) for each in (trial, tried))
    cost = "on generated inputs, " * (not cases[0].given) + f"{loss_text(loss)}; without it, {loss_text(without)}"
    finding = by_design(simulation, trial, ruling, cost)
    if cases[0].given and scale.exceeds(loss) and not scale.exceeds(without) and not simulation.paired.alone:
        return finding.but(severity=Severity.ERROR)
    before, after = (_distorted(each.outputs, reference, cases) for each in (tried, trial))
    return finding if _matters(before, after) else finding.but(severity=Severity.NOTE)


def _distorted(results: Mapping[Case, Tensors], reference: Mapping[Case, Tensors], cases: Sequence[Case]) -> float:
    return distortion([results[case] for case in cases], [reference[case] for case in cases])


def _layers(simulation: Simulation, harms: Mapping[str, float]) -> list[LayerLoss]:
    graph, source, total = simulation.paired.file.graph, simulation.paired.source, sum(harms.values()) or 1
    return [
        LayerLoss(
            node=node,
            layer=layer_near(source, graph, graph.by_name[node]) if node in graph.by_name else None,
            share=harm / total,
        )
        for node, harm in harms.items()
    ]


def _sources(
    simulation: Simulation, scale: Scale, costly: Finding | None, target: Target | None
) -> Iterator[tuple[list[LayerLoss], Finding | None]]:
    """Each result replaces the last."""
    scale.standard.session.progress("ranking the layers")
    bench = sensitivity.Bench(simulation, scale.cases)
    layers = _layers(simulation, harms := bench.ranking())
    yield layers, costly
    worst = sensitivity.worst_ranges(bench, ranges := sensitivity.ranges(simulation, scale.cases))
    if costly:
        yield from ((layers, each) for each in losses.explain(simulation, scale, costly, harms, ranges, worst, target))
    elif worst:
        yield layers, losses.of_ranges(simulation, worst)


def _unknown(outcome: Outcome, simulation: Simulation, scale: Scale) -> list[Finding]:
    if not outcome.unit:  # a source that was trained with these very grids loses nothing
        return [of_precision.cost_unknown(simulation.stripped.precision, False, False)] * outcome.alone
    gaps = (distortion(simulation.run([c]).values(), [outcome.standard.work.reference[c]]) for c in scale.cases)
    return [of_precision.cost_unknown(simulation.stripped.precision, True, all(gap > FAR for gap in gaps))]


def _too_costly(
    simulation: Simulation, scale: Scale, found: Sequence[Loss], findings: Sequence[Finding]
) -> Finding | None:
    """A runtime that is wrong, or that loses it by a switch, says nothing of the file."""
    explained = {target for finding in findings if finding.severity is Severity.ERROR for target in finding.targets}
    over = [loss for loss in found if loss.right and scale.exceeds(loss) and loss.target not in explained]
    if not over:
        return None
    least = min(over, key=lambda loss: loss.drop)
    finding = of_precision.too_costly(simulation.stripped.precision, loss_text(least), scale.limit, scale.assumed)
    return finding.but(targets=tuple(loss.target for loss in over if loss.target != EXACT))


def _scale(outcome: Outcome) -> Scale:
    work = outcome.standard.work
    if given := [case for case in work.cases if case.given]:
        return Scale(outcome.standard, given, work.labels)
    return Scale(outcome.standard, [case for case in work.cases if not case.extreme and not case.stretched])


def measure(
    outcome: Outcome, simulation: Simulation, rulings: Mapping[Trial, Ruling], is_source: bool
) -> tuple[Quantisation, Notes]:
    """`is_source` says that the stripped file is not known to be another model, whose loss would mean nothing."""
    scale = _scale(outcome)
    is_known = bool(outcome.unit and scale.cases and scale.cases[0].given)
    trials = [trial for trial in outcome.file_trials if is_known and trial.outputs.keys() >= set(scale.cases)]
    found = {trial: scale.loss(str(trial), trial.outputs).but(right=not trial.failing_case) for trial in trials}
    switches = {trial: ruling.switch for trial, ruling in rulings.items() if ruling.switch}
    findings = [_of_switch(simulation, scale, trial, rulings[trial]) for trial in switches]
    summary = Quantisation(precision=simulation.stripped.precision, losses=tuple(found.values()))
    if not scale.cases or not is_source:
        return summary, Notes(findings)
    findings += _saturation(outcome, simulation, scale, any(switch.saturates for switch in switches.values()))
    if not is_known:
        return summary, Notes(findings + _unknown(outcome, simulation, scale))
    return _on_users_rows(simulation, scale, summary, findings, _first_right(found))


def _first_right(losses: Mapping[Trial, Loss]) -> Target | None:
    return next((trial.target for trial, loss in losses.items() if loss.right), None)


def _on_users_rows(
    simulation: Simulation, scale: Scale, summary: Quantisation, findings: list[Finding], target: Target | None
) -> tuple[Quantisation, Notes]:
    session, found = scale.standard.session, list(summary.losses)
    if not any(loss.right for loss in found):
        found.append(scale.loss(EXACT, simulation.run(scale.cases)))
    costly = _too_costly(simulation, scale, found, findings)
    if not costly and 0 < found[0].decisions * scale.limit < 1:
        findings.append(of_precision.few_decisions(found[0].decisions, scale.limit))
    with session.clock.experimenting(session.options.diagnosis_time):
        results, notes = guarded(session, _sources(simulation, scale, costly, target))
    layers, last = results[-1] if results else ([], costly)
    accuracy = None if scale.labels is None else float(scale.hits(scale.standard.work.reference).mean())
    summary = summary.but(losses=found, limit=scale.limit, source_accuracy=accuracy, layers=layers)
    return summary, dataclasses.replace(notes, findings=[*filter(None, [last]), *findings])
