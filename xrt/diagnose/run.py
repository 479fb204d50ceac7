"""Diagnose every failing target within a time budget.

Each failure starts as a plain finding that already fixes the verdict. A diagnosis replaces it with findings of
the same severity, so one that goes wrong or runs out of time can lose detail and nothing else.
"""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.targets import ORT_NOOPT, TF_GRAPH, TRACT
from xrt.core.wording import listed
from xrt.diagnose import exports, fresh, repro
from xrt.diagnose.refusals import explain_refusal
from xrt.diagnose.runtimes import runtime_faults
from xrt.judge import outcomes
from xrt.judge.lab import Lab
from xrt.judge.oracle import Outputs
from xrt.judge.trials import Trial
from xrt.sources.subject import TfModel
from xrt.workers.runner import OutOfTime


@dataclass
class _Failure:
    trial: Trial
    case: Case
    plain: Finding
    findings: list[Finding] = field(default_factory=list)

    def add(self, finding: Finding) -> None:
        """Keep what the plain finding established: its severity, target, case and cost."""
        extreme = " This shows only on extreme inputs." if self.trial.soft and self.case in self.trial.outputs else ""
        kept = {key: getattr(self.plain, key) for key in ("severity", "targets", "case", "effect")}
        self.findings.append(
            finding.model_copy(update={**kept, "message": finding.message.removesuffix(extreme) + extreme})
        )


class _Diagnosis:
    def __init__(self, lab: Lab, weights: list[Finding]) -> None:
        self.lab, self.weights = lab, weights
        self.failures: list[_Failure] = []
        for trial in lab.trials:
            if case := trial.failing_case:
                self.failures.append(_Failure(trial, case, outcomes.mismatch_finding(lab, trial, case)))
            if case := trial.stopping_case:
                self.failures.append(_Failure(trial, case, outcomes.stop_finding(trial, case)))
        # A file's own faults are the same for every target that runs it.
        self._of_file: dict[int, list[Finding]] = {}
        self.fresh = False

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        lab = self.lab
        try:
            yield
        except OutOfTime:
            seconds = lab.bench.options.diagnosis_time
            lab.unchecked.append(f"The diagnosis stopped after {seconds:g} s; --diagnosis-time gives it longer.")
        except Exception as error:  # whatever goes wrong here must not cost the verdict
            (lab.folder / "logs").mkdir(exist_ok=True)
            with (lab.folder / "logs" / "diagnosis.log").open("a", encoding="utf-8") as log:
                traceback.print_exc(file=log)
            if not isinstance(error, Stopped):
                lab.unchecked.append("Part of the diagnosis failed; see logs/diagnosis.log.")

    def run(self) -> None:
        # TensorFlow's own faults first: the export inherits those of its optimiser.
        for failure in sorted(self.failures, key=lambda f: (f.trial.paired is not None, f.trial.plugin is not None)):
            with self._guarded():
                self._explain(failure)
        of_the_file = any(
            f.trial.paired and not f.trial.plugin and f.plain.severity is Severity.ERROR for f in self.failures
        )
        if of_the_file or any(finding.severity is Severity.ERROR for finding in self.weights):
            with self._guarded():
                self.fresh = fresh.fresh_export_passes(self.lab)

    def _explain(self, failure: _Failure) -> None:
        lab, trial, case = self.lab, failure.trial, failure.case
        if case not in trial.outputs:
            failure.add(explain_refusal(lab, trial, case, failure.plain))
        elif not trial.paired:
            self._explain_runtime(failure)
        else:
            self._explain_onnx(failure)

    def _explain_runtime(self, failure: _Failure, **engine: str) -> None:
        lab, trial, case = self.lab, failure.trial, failure.case
        # Two targets that are wrong in the same way have one fault, which needs finding only once.
        for other in self.failures:
            same_kind = other.trial.target.runtime == trial.target.runtime and other.trial.plugin == trial.plugin
            if (
                other.findings
                and same_kind
                and "xla" not in (other.trial.target.mode, trial.target.mode)
                and self._alike(failure, other)
            ):
                for finding in other.findings:
                    failure.add(finding)
                return
        for finding in runtime_faults(lab, trial, case, **engine):
            failure.add(finding)
        if not failure.findings and not lab.alone:
            failure.add(self._unlocated(failure))

    def _alike(self, failure: _Failure, other: _Failure) -> bool:
        case = failure.case
        return (
            other is not failure
            and case in other.trial.outputs
            and self.lab.oracle.alike(case, failure.trial.outputs[case], other.trial.outputs[case])
        )

    def _unlocated(self, failure: _Failure) -> Finding:
        """Plain kernels are right on this graph and the target is not, though no part of it shows why."""
        trial, plain = failure.trial, failure.plain
        if trial.plugin:
            clean = Trial(trial.target, trial.source).rerun(failure.case) if not trial.target.device else None
            if clean is None or self.lab.oracle.agrees(failure.case, clean):
                message = f"The plugin {trial.plugin} corrupts TensorFlow's own answer. {plain.message}"
                return plain.model_copy(
                    update={
                        "culprit": Culprit.PLUGIN,
                        "message": message,
                        "next": f"turn it off: {trial.plugin.switch}",
                    }
                )
        if (
            trial.target.mode in ("eager", "predict")
            and isinstance(trial.source, TfModel)
            and trial.source.is_keras
            and not trial.target.device
        ):
            # These two run the model's Python, which may well do something else when it is not traced.
            return plain
        return plain.model_copy(update={"culprit": trial.target.culprit})

    def _on_plain_kernels(self, failure: _Failure) -> tuple[Outputs, dict[str, str]]:
        trial, case = failure.trial, failure.case
        assert trial.paired is not None
        engine = "exact"
        if self.lab.unit != "int8":
            if (outputs := Trial(ORT_NOOPT, trial.source, trial.paired).rerun(case)) is not None:
                return outputs, {}
            engine = "reference"
        with trial.subject.steps(engine=engine) as steps:
            return trial.paired.run_case(steps, case), {"engine": engine}

    def _explain_onnx(self, failure: _Failure) -> None:
        lab, trial, case = self.lab, failure.trial, failure.case
        oracle, (plain, engine) = lab.oracle_for(trial), self._on_plain_kernels(failure)
        if oracle.agrees(case, plain):
            self._explain_runtime(failure, **engine)
            return
        if of_others := self._from_tensorflow(case, plain) or self._from_kernels(failure):
            for finding in of_others:
                failure.add(finding)
            return
        known = self._of_file.get(id(trial.paired))
        if known is None:
            found: list[Finding] = []
            self._of_file[id(trial.paired)] = found
            try:
                found += self._file_faults(failure, plain, engine, found)
            finally:
                for finding in found:
                    failure.add(finding)
        else:
            for finding in known:
                failure.add(finding)
        if not oracle.alike(case, trial.outputs[case], plain) and not lab.unit:
            graph = trial.subject.graph
            faulty = [
                graph.by_name[name] for known in failure.findings for name in known.nodes if name in graph.by_name
            ]
            spoilt = {node.name for node in faulty + graph.descendants(name for n in faulty for name in n.outputs)}
            for finding in runtime_faults(lab, trial, case) if faulty else ():
                # Past a fault of the file, values are ones that no right model has, so a runtime answers for
                # them only if it has a pass to turn off.
                if finding.culprit is trial.target.culprit and (finding.next or spoilt.isdisjoint(finding.nodes)):
                    failure.add(finding)

    def _from_tensorflow(self, case: Case, plain: Outputs) -> list[Finding]:
        """The converter runs Grappler too, so an export that is wrong just as tf:graph is has TensorFlow's fault."""
        lab = self.lab
        if not isinstance(lab.source, TfModel):
            return []
        trial = next((t for t in lab.trials if t.target == TF_GRAPH and not t.plugin), None) or Trial(
            TF_GRAPH, lab.source
        )
        outputs = trial.outputs.get(case) or trial.rerun(case)
        if outputs is None or lab.oracle.agrees(case, outputs) or not lab.oracle.alike(case, plain, outputs):
            return []
        known = [finding for failure in self.failures if failure.trial is trial for finding in failure.findings]
        return known or list(runtime_faults(lab, trial, case))

    def _from_kernels(self, failure: _Failure) -> list[Finding]:
        """A file that two other implementations run rightly is not to blame for onnxruntime's plain kernels."""
        lab, trial, case = self.lab, failure.trial, failure.case
        if trial.target.runtime != "ort" or trial.paired is None or trial.plugin:
            return []
        oracle = lab.oracle_for(trial)
        outputs = self._in_tract(failure)
        if outputs is None or not oracle.agrees(case, outputs):
            return []
        with trial.subject.steps(engine="reference") as steps, contextlib.suppress(Stopped):
            if oracle.agrees(case, trial.paired.run_case(steps, case)):
                return list(runtime_faults(lab, trial, case, engine="reference"))
        return []

    def _file_faults(
        self, failure: _Failure, plain: Outputs, engine: dict[str, str], found: list[Finding]
    ) -> list[Finding]:
        """Adds to `found` as it goes, so that running out of time keeps what is known. Returns the rest."""
        lab, trial, case = self.lab, failure.trial, failure.case
        assert trial.paired is not None
        whole = exports.state_fault(lab, case, plain) if not trial.plugin else None
        if not whole and not trial.plugin and lab.weights and lab.weights.stale:
            whole = self.weights.pop(0)
        whole = whole or exports.swapped_ports(lab, trial.paired, case, plain, **engine)
        if whole:
            found.append(whole)
            found[-1] = whole.model_copy(update={"repro": repro.for_calls(lab, trial.paired, case, whole)})
            return []
        try:
            for finding in exports.export_faults(lab, trial.paired, case, **engine):
                found.append(_blame_plugin(finding, trial) if trial.plugin else finding)
        except Stopped:
            if found or not self._runtimes_concur(failure, plain):
                raise
        if not found and self._runtimes_concur(failure, plain):
            why = "two independent runtimes agree with each other, and not with the source"
            finding = failure.plain.model_copy(update={"culprit": Culprit.EXPORT, "why": why})
            return [_blame_plugin(finding, trial) if trial.plugin else finding]
        return []

    def _in_tract(self, failure: _Failure) -> Outputs | None:
        """tract's outputs for the same file and case, from its own trial if that has them."""
        trial, case = failure.trial, failure.case
        known = (t.outputs.get(case) for t in self.lab.trials if t.target == TRACT and t.paired is trial.paired)
        return next(known, None) or Trial(TRACT, trial.source, trial.paired).rerun(case)

    def _runtimes_concur(self, failure: _Failure, plain: Outputs) -> bool:
        outputs = self._in_tract(failure)
        return outputs is not None and self.lab.oracle.alike(failure.case, outputs, plain)

    def findings(self) -> list[Finding]:
        merged: dict[tuple[object, ...], Finding] = {}
        for failure in self.failures:
            for finding in failure.findings or [failure.plain]:
                key = (
                    finding.kind,
                    finding.culprit,
                    finding.nodes,
                    finding.message.removesuffix(" This shows only on extreme inputs."),
                )
                if earlier := merged.get(key):
                    targets = tuple(dict.fromkeys(earlier.targets + finding.targets))
                    finding = (finding if earlier.severity is Severity.WARNING else earlier).model_copy(
                        update={"targets": targets}
                    )
                merged[key] = finding
        found = _with_weights(list(merged.values()), self.weights)
        # What is known comes before what is not, and a wrong file before the runtimes that trip over it.
        found.sort(key=lambda f: (f.culprit is Culprit.UNKNOWN, f.culprit is not Culprit.EXPORT))
        return [self._advised(finding) for finding in found]

    def _advised(self, finding: Finding) -> Finding:
        lab, advice = self.lab, [finding.next] if finding.next else []
        on_the_file = not finding.targets or any(
            str(t) in finding.targets and t.paired and not t.plugin for t in lab.trials
        )
        if self.fresh and on_the_file and finding.culprit is not Culprit.PLUGIN:
            offer = f"a fresh export passes: {lab.destination / fresh.NAME}"
            advice = [offer] if finding.culprit is Culprit.EXPORT else [*advice, offer]
        elif finding.culprit is Culprit.EXPORT and not advice:
            advice = [
                "export it again"
                if lab.bench.options.onnx
                else "rewrite that layer with other ops, or cut it off with --from or --to"
            ]
        right = [t for t in lab.trials if t.outputs and not t.failing_case and not t.stops and not t.plugin]
        if (
            finding.culprit in (Culprit.TRACT, Culprit.ONNXRUNTIME)
            and any(t.paired for t in right)
            # For a file alone, onnxruntime is the reference, and agrees with itself even when it is wrong.
            and not (lab.alone and finding.culprit is Culprit.ONNXRUNTIME and str(TRACT) in finding.targets)
            and finding.severity is Severity.ERROR
        ):
            flags = " ".join(f"--on {trial}" for trial in right)
            were = "were" if len(right) > 1 else "was"
            advice.append(f"{listed(right)} {were} right; to leave {listed(finding.targets)} out, pass {flags}")
        return finding.model_copy(update={"next": "; ".join(advice) or None})


def _blame_plugin(finding: Finding, trial: Trial) -> Finding:
    assert trial.plugin is not None
    why = "the same export is right in a process without the plugin" + (f"; {finding.why}" if finding.why else "")
    message = f"The plugin {trial.plugin} corrupts the export. {finding.message}"
    advice = f"xrt's own export was made without it; for your own, turn it off: {trial.plugin.switch}"
    return finding.model_copy(update={"culprit": Culprit.PLUGIN, "message": message, "why": why, "next": advice})


def _with_weights(findings: list[Finding], weights: Sequence[Finding]) -> list[Finding]:
    """A weight that differs at a located node is that fault's cause, not a second fault."""
    for weight in weights:
        index = next(
            (
                i
                for i, f in enumerate(findings)
                if f.culprit is Culprit.EXPORT and f.targets and set(f.nodes) & set(weight.nodes)
            ),
            None,
        )
        if index is None or (findings[index].why and findings[index].kind is not Kind.WEIGHTS):
            findings.append(weight)
            continue
        severity = Severity.ERROR if Severity.ERROR in (weight.severity, findings[index].severity) else weight.severity
        update = {"kind": Kind.WEIGHTS, "message": weight.message, "nodes": weight.nodes, "severity": severity}
        findings[index] = findings[index].model_copy(update={**update, "layer": weight.layer or findings[index].layer})
    return findings


def diagnose(lab: Lab, weights: list[Finding]) -> list[Finding]:
    """The findings for every failing trial, merged with `weights`, which the weight comparison gave."""
    diagnosis, clock = _Diagnosis(lab, weights), lab.bench.clock
    clock.deadline = time.monotonic() + lab.bench.options.diagnosis_time
    try:
        diagnosis.run()
    finally:
        clock.deadline = None
    return diagnosis.findings()
