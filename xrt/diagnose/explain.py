"""Decide where to look for a wrong value: in the runtime, in TensorFlow's optimiser, or in the file."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from xrt.core import targets
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.findings import Notes, of_run
from xrt.core.report import Culprit, Finding
from xrt.core.targets import Target
from xrt.diagnose import differences, exports, repro, whole
from xrt.diagnose.runtimes import runtime_faults
from xrt.diagnose.witnesses import runtimes_beside
from xrt.formats.paired import Paired
from xrt.judge.oracle import Outputs
from xrt.judge.standard import Outcome
from xrt.judge.trials import Trial
from xrt.sources.subject import TfModel
from xrt.workers.stepping import Engine


@dataclass(frozen=True, eq=False)
class Failure:
    """`plain` is the finding as it stands with no diagnosis."""

    trial: Trial
    case: Case
    plain: Finding


# The failures that are explained so far.
Known = Mapping[Failure, Sequence[Finding]]


def _outputs(outcome: Outcome, failure: Failure, target: Target) -> Outputs | None:
    """Another target's outputs for the same model and case, from its own trial if that has them."""
    trial = failure.trial.on(target) if target.reads_onnx else Trial(target, outcome.source)
    done = (t.outputs.get(failure.case) for t in outcome.trials if t.target == target and t.paired is trial.paired)
    return next(done, None) or trial.rerun(failure.case)


def _alike(outcome: Outcome, failure: Failure, outputs: Outputs | None) -> bool:
    return outputs is not None and outcome.standard.oracle.alike(
        failure.case, failure.trial.outputs[failure.case], outputs
    )


def explain_mismatch(outcome: Outcome, failure: Failure, known: Known, stale: Finding | None) -> Iterator[Notes]:
    """`stale` is the weights' finding, if the file is of another training."""
    trial, case = failure.trial, failure.case
    if trial.paired is None:
        yield from _of_runtime(outcome, failure, known, "plain")
        return
    oracle, (plain, engine) = outcome.standard.oracle_for(trial), _on_plain_kernels(outcome, failure, trial.paired)
    if oracle.agrees(case, plain):
        yield from _of_runtime(outcome, failure, known, engine)
        return
    notes = sum(_of_others(outcome, failure, known, plain), Notes())
    yield notes
    if notes.findings:
        return
    own, found = _alike(outcome, failure, plain), list[Finding]()
    for notes in _of_file(outcome, failure, known, trial.paired, plain, engine, stale):
        # The plain kernels' faults are nothing to a runtime of another family.
        kept = [f for f in notes.findings if own or f.culprit in (Culprit.EXPORT, Culprit.PLUGIN, trial.target.culprit)]
        found += kept
        yield dataclasses.replace(notes, findings=kept)
    if not own and not trial.paired.unit:
        yield from _beside_the_file(outcome, failure, found)


def _on_plain_kernels(outcome: Outcome, failure: Failure, paired: Paired) -> tuple[Outputs, Engine]:
    if (outputs := _outputs(outcome, failure, targets.stand_in())) is not None:
        return outputs, "plain"
    with paired.file.steps(engine="reference") as steps:
        return paired.run_case(steps, failure.case), "reference"


def _of_runtime(outcome: Outcome, failure: Failure, known: Known, engine: Engine) -> Iterator[Notes]:
    """Plain kernels are right on this graph, and the target is not."""
    trial, found = failure.trial, False
    for other, findings in known.items():
        # Two targets that are wrong in the same way have one fault, which needs finding only once.
        kin = (other.trial.target.name, other.trial.plugin) == (trial.target.name, trial.plugin)
        # A switch that cures one mode may not exist in another.
        shared = other.trial.effective_target.mode == trial.effective_target.mode or not any(
            "cure" in f.evidence for f in findings
        )
        if (
            findings
            and kin
            and shared
            and other.trial.unit == trial.unit
            and _alike(outcome, failure, other.trial.outputs.get(failure.case))
        ):
            yield Notes(findings)
            return
    for notes in runtime_faults(outcome, trial, failure.case, engine):
        found |= bool(notes.findings)
        yield notes
    if not found and not outcome.alone:
        yield Notes([_unlocated(outcome, failure)])


def _unlocated(outcome: Outcome, failure: Failure) -> Finding:
    trial, plain, target = failure.trial, failure.plain, failure.trial.target
    if trial.plugin:
        clean = _outputs(outcome, failure, target.on_cpu())
        if clean is None or outcome.standard.oracle.agrees(failure.case, clean):
            return of_run.plugin_corrupts_answer(trial.plugin, plain) if clean else plain
    keras = isinstance(trial.source, TfModel) and trial.source.is_keras
    if keras and target.runtime.mode(target.mode).runs_python and not target.device:
        return plain
    return plain.but(culprit=target.culprit, why="plain kernels give the source's values from the same graph")


def _of_others(outcome: Outcome, failure: Failure, known: Known, plain: Outputs) -> Iterator[Notes]:
    """Plain kernels are wrong on the file too, which may still be no fault of the export."""
    oracle, trial, case = outcome.standard.oracle_for(failure.trial), failure.trial, failure.case
    # The converter runs TensorFlow's optimiser, so an export that is wrong just as its graph mode is has that fault.
    graph = _outputs(outcome, failure, targets.of_source()) if isinstance(outcome.source, TfModel) else None
    if graph is not None and not oracle.agrees(case, graph) and oracle.alike(case, plain, graph):
        earlier = [f for other, found in known.items() if other.trial.target == targets.of_source() for f in found]
        yield from (
            [Notes(earlier)] if earlier else runtime_faults(outcome, Trial(targets.of_source(), outcome.source), case)
        )
    elif trial.target.family == targets.stand_in().family and not trial.plugin:
        yield from runtime_faults(outcome, trial, case, "reference") if _vouched_for(outcome, failure, plain) else ()


def _vouched_for(outcome: Outcome, failure: Failure, plain: Outputs) -> bool:
    """Another runtime and ONNX's reference implementation both give the source's values from the file."""
    oracle, trial, case = outcome.standard.oracle_for(failure.trial), failure.trial, failure.case
    beside = runtimes_beside(outcome, trial.target)
    ran = [t.outputs[case] for t in outcome.file_trials if t.target.plain() in beside and case in t.outputs]
    if ran and all(oracle.alike(case, outputs, plain) and not oracle.agrees(case, outputs) for outputs in ran):
        return False  # the other witnesses are heard on the few nodes that differ, without loading the whole file
    others = (_outputs(outcome, failure, target) for target in beside)
    if any(outputs is not None and oracle.agrees(case, outputs) for outputs in others):
        with trial.subject.steps(engine="reference") as steps, contextlib.suppress(Stopped):
            return oracle.agrees(case, trial.run_case(steps, case))
    return False


def _of_file(
    outcome: Outcome,
    failure: Failure,
    known: Known,
    paired: Paired,
    plain: Outputs,
    engine: Engine,
    stale: Finding | None,
) -> Iterator[Notes]:
    """A file's own faults are the same for every target that runs it, so they are looked for once."""
    earlier = [f for other, found in known.items() if other.trial.paired is paired for f in found]
    if earlier := [finding for finding in earlier if finding.culprit in (Culprit.EXPORT, Culprit.PLUGIN)]:
        yield Notes(earlier)
        return
    plugin = failure.trial.plugin
    for notes in _file_faults(outcome, failure, paired, plain, engine, stale):
        findings = [of_run.plugin_corrupts_export(plugin, f) for f in notes.findings] if plugin else notes.findings
        yield dataclasses.replace(notes, findings=findings)


def _file_faults(
    outcome: Outcome, failure: Failure, paired: Paired, plain: Outputs, engine: Engine, stale: Finding | None
) -> Iterator[Notes]:
    standard, case, found = outcome.standard, failure.case, False
    fault = (None if failure.trial.plugin else stale) or whole.swapped_ports(standard, paired, case, plain, engine)
    for notes in () if fault else differences.accounted_faults(outcome, paired, case):
        found = True
        yield notes
    if found:
        return
    if fault := fault or (None if failure.trial.plugin else whole.state_fault(standard, paired, case, plain)):
        yield Notes([fault.but(repro=repro.for_calls(standard, paired, case, fault, targets.stand_in()))])
        return
    with contextlib.suppress(Stopped):  # some op cannot be stepped
        for notes in exports.export_faults(outcome, paired, case, engine):
            found |= bool(notes.findings)
            yield notes
    others = (_outputs(outcome, failure, target) for target in runtimes_beside(outcome, targets.stand_in()))
    if not found and any(outputs is not None and standard.oracle.alike(case, outputs, plain) for outputs in others):
        why = "two independent runtimes agree with each other, and not with the source"
        yield Notes([failure.plain.but(culprit=Culprit.EXPORT, why=why)])


def _beside_the_file(outcome: Outcome, failure: Failure, of_file: Sequence[Finding]) -> Iterator[Notes]:
    """Past a fault of the file, values are ones that no right model has, so a runtime answers for them only if it has
    a pass to turn off."""
    trial, graph = failure.trial, failure.trial.subject.graph
    faulty = [graph.by_name[name] for finding in of_file for name in finding.nodes if name in graph.by_name]
    spoilt = {node.name for node in faulty + graph.descendants(name for node in faulty for name in node.outputs)}
    for notes in runtime_faults(outcome, trial, failure.case) if faulty else ():
        own = [f for f in notes.findings if f.culprit == trial.target.culprit]
        yield dataclasses.replace(
            notes, findings=[f for f in own if "cure" in f.evidence or spoilt.isdisjoint(f.nodes)]
        )
