"""Correct a replay's diagnosis, which had no source to question, by what the check knew."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.commands.replay.recording import RecordedFile
from xrt.core.report import Culprit, Finding, Kind
from xrt.judge.trials import Trial

_OF_RUNNING = (Kind.MISMATCH, Kind.INVARIANT, Kind.CANNOT_RUN, Kind.CRASH)
_LOCATE = "to find the layer at fault, run `xrt check MODEL --onnx FILE` where TensorFlow is installed"


def _not_the_file(trials: Sequence[Trial], finding: Finding) -> Finding:
    """A file that agreed with the reference, and has not changed, is not what is wrong now."""
    if (
        finding.kind not in _OF_RUNNING
        or finding.culprit not in (Culprit.EXPORT, Culprit.UNKNOWN)
        or finding.inconclusive
    ):
        return finding
    culprits = {trial.target.culprit for trial in trials if str(trial) in finding.targets}
    if not culprits:
        return finding
    why = "this same file agreed with the reference when it was checked"
    culprit = culprits.pop() if len(culprits) == 1 else Culprit.UNKNOWN
    return finding.but(culprit=culprit, why=why, next=None)


def _as_recorded(findings: Sequence[Finding], wrong: Sequence[Finding], diagnosis: Sequence[Finding]) -> list[Finding]:
    """The check's repro, its cure and its fresh export are in the recorded folder, not in this run's."""
    targets = tuple(dict.fromkeys(target for finding in wrong for target in finding.targets))
    known = [f.but(targets=targets, repro=None, next=None, evidence=f.evidence | {"cure": None}) for f in diagnosis]
    rest = [f for f in findings if f not in wrong and all((f.kind, f.nodes) != (k.kind, k.nodes) for k in known)]
    return known + [
        f.but(culprit=known[0].culprit) if f.kind is Kind.INVARIANT and _unexplained(f) else f for f in rest
    ]


def _unexplained(finding: Finding) -> bool:
    return bool(finding.targets) and finding.culprit in (Culprit.EXPORT, Culprit.UNKNOWN)


def with_hindsight(
    findings: Sequence[Finding], trials: Sequence[Trial], recorded: RecordedFile | None
) -> list[Finding]:
    """`recorded` is given only if the file being run is the recorded one."""
    if recorded and recorded.proved:
        return [_not_the_file(trials, finding) for finding in findings]
    wrong = [finding for finding in findings if _unexplained(finding) and finding.kind in (Kind.MISMATCH, Kind.STATE)]
    if recorded and recorded.diagnosis and wrong:
        return _as_recorded(findings, wrong, recorded.diagnosis)
    return [finding.but(next=_LOCATE) if finding in wrong and not finding.nodes else finding for finding in findings]
