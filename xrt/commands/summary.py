"""Assemble one model's report."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.report import (
    Culprit,
    Environment,
    Finding,
    InvariantSummary,
    Kind,
    ModelSummary,
    PortSummary,
    Report,
    Run,
    Severity,
    Status,
    Verdict,
    encodable,
    exit_code_of,
    verdict_of,
)
from xrt.core.wording import counted, listed
from xrt.judge import invariants
from xrt.judge.lab import Lab
from xrt.judge.outcomes import run_record
from xrt.judge.promises import breaches
from xrt.judge.seek import onnx_ranges

_BLAME = {
    Culprit.EXPORT: "the export is wrong",
    Culprit.ONNXRUNTIME: "onnxruntime is at fault",
    Culprit.TRACT: "tract is at fault",
    Culprit.TENSORFLOW: "TensorFlow is at fault",
    Culprit.PLUGIN: "a plugin is at fault",
    Culprit.MODEL: "the model is at fault",
    Culprit.UNKNOWN: "the culprit is unknown",
}
_LATER = (Kind.INVARIANT, Kind.NONDETERMINISTIC, Kind.PRECISION, Kind.MENDED)


def root_cause_first(findings: Sequence[Finding]) -> list[Finding]:
    severities = list(Severity)
    return sorted(findings, key=lambda f: (severities.index(f.severity), not f.inconclusive, f.kind in _LATER))


def headline(verdict: Verdict, findings: Sequence[Finding], runs: Sequence[Run], cases: int) -> str:
    if verdict is Verdict.FAIL:
        culprit, message = findings[0].culprit, findings[0].message
        return message if message.lower().removeprefix("the ").startswith(culprit) else f"{_BLAME[culprit]}. {message}"
    if verdict is Verdict.INCONCLUSIVE:
        if stopped := [run for run in runs if run.status in (Status.ABSENT, Status.TIMEOUT)]:
            how = "is absent" if stopped[0].status is Status.ABSENT else "timed out"
            return f"{stopped[0].target} {how}: {stopped[0].detail}."
        return next(finding.message for finding in findings if finding.inconclusive)
    if not runs:
        return "the export is valid. It has not been run: use `xrt check` for that."
    agree = "agree" if len(runs) > 1 else "agrees"
    differing = [run.target for run in runs if run.agrees is False]
    but = f", except where {listed(differing)} {'differ' if differing[1:] else 'differs'}" if differing else ""
    return f"{listed(run.target for run in runs)} {agree} with the reference on {counted(cases, 'case')}{but}."


def build(
    name: str,
    path: str,
    folder: str,
    findings: Sequence[Finding],
    environment: Environment,
    strict: bool,
    export: str | None = None,
    mendings: Sequence[str] = (),
    lab: Lab | None = None,
    runs: Sequence[Run] = (),
) -> Report:
    name = encodable(name)
    runs = [*runs, *(run_record(lab, trial) for trial in lab.trials)] if lab else list(runs)
    findings = [finding.model_copy(update={"model": name}) for finding in root_cause_first(findings)]
    verdict = verdict_of(findings, runs, strict)
    summary = ModelSummary(
        name=name,
        path=path,
        folder=folder,
        verdict=verdict,
        exit_code=exit_code_of(verdict),
        headline=headline(verdict, findings, runs, len(lab.work.cases) if lab else 0),
        export=export,
    )
    return Report(
        verdict=verdict,
        export=export,
        mendings=tuple(mendings),
        findings=tuple(findings),
        runs=tuple(run.model_copy(update={"model": name}) for run in runs),
        unchecked=tuple(dict.fromkeys(lab.unchecked)) if lab else (),
        models=(summary.model_copy(update=_details(lab)) if lab else summary,),
        environment=environment,
    )


def _details(lab: Lab) -> dict[str, object]:
    links = lab.paired.inputs.links + lab.paired.outputs.links if lab.paired else []
    theirs = {link.source.name: link.onnx.name for link in links}
    inputs, outputs = (
        tuple(
            PortSummary(
                name=port.name,
                dtype=port.dtype,
                shape=port.shape,
                onnx=theirs.get(port.name),
                domain=str(lab.work.domains[port.name]) if is_input and port.name in lab.work.domains else None,
            )
            for port in ports
        )
        for ports, is_input in ((lab.source.inputs, True), (lab.source.outputs, False))
    )
    return {
        "inputs": inputs,
        "outputs": outputs,
        "state": tuple(lab.paired.state) if lab.paired else (),
        "cases": tuple(case.name for case in lab.work.cases),
        "invariants": tuple(_standings(lab, theirs)),
        "properties": tuple(lab.properties),
        "coverage": lab.work.coverage.summary(lab.source.layers) if lab.work.cases else None,
        "depth": tuple(lab.depth),
    }


def _standings(lab: Lab, theirs: dict[str, str]) -> list[InvariantSummary]:
    ranges = onnx_ranges(lab) if lab.paired else {}
    found = []
    for invariant in lab.invariants:
        standing = "tested"
        if any(next(breaches(lab, invariant, trial.outputs), None) for trial in lab.trials):
            standing = "violated"
        elif lab.paired and invariant.output in theirs:
            if invariants.is_proved(invariant, lab.paired.file.graph, theirs[invariant.output], ranges):
                standing = "proved"
        bounds = {"low": invariant.low, "high": invariant.high} if invariant.kind == "range" else {}
        found.append(InvariantSummary(output=invariant.output, text=str(invariant), standing=standing, **bounds))
    return found
