"""Correct a replay's diagnosis, which had no source to question, by what the check knew."""

from __future__ import annotations

from xrt.commands.replay.recording import RecordedFile
from xrt.core.report import Culprit, Finding, Kind
from xrt.judge.lab import Lab

_OF_RUNNING = (Kind.MISMATCH, Kind.INVARIANT, Kind.CANNOT_RUN, Kind.CRASH)
_LOCATE = "to find the layer at fault, run `xrt check MODEL --onnx FILE` where TensorFlow is installed"


def _not_the_file(lab: Lab, finding: Finding) -> Finding:
    """A file that agreed with the reference, and has not changed, is not what is wrong now."""
    if finding.kind not in _OF_RUNNING or finding.culprit not in (Culprit.EXPORT, Culprit.UNKNOWN):
        return finding
    culprits = {trial.target.culprit for trial in lab.trials if str(trial) in finding.targets}
    if not culprits:
        return finding
    why = "this same file agreed with the reference when it was checked"
    culprit = culprits.pop() if len(culprits) == 1 else Culprit.UNKNOWN
    return finding.model_copy(update={"culprit": culprit, "why": why, "next": None})


def with_hindsight(lab: Lab, recorded: RecordedFile | None) -> list[Finding]:
    """`recorded` is given only if the file being run is the recorded one."""
    if recorded and recorded.proved:
        return [_not_the_file(lab, finding) for finding in lab.findings]
    unexplained = [f for f in lab.findings if f.targets and f.culprit in (Culprit.EXPORT, Culprit.UNKNOWN)]
    wrong = [finding for finding in unexplained if finding.kind in (Kind.MISMATCH, Kind.STATE)]
    if not (recorded and recorded.diagnosis and wrong):
        return [f.model_copy(update={"next": _LOCATE}) if f in wrong and not f.nodes else f for f in lab.findings]
    # The check's repro and its fresh export are in the recorded folder, not in this run's.
    targets = tuple(dict.fromkeys(target for finding in wrong for target in finding.targets))
    known = [f.model_copy(update={"targets": targets, "repro": None, "next": None}) for f in recorded.diagnosis]
    said = {finding.message for finding in known}
    rest = [finding for finding in lab.findings if finding not in wrong and finding.message not in said]
    followers = [finding for finding in unexplained if finding.kind is Kind.INVARIANT]
    return known + [f.model_copy(update={"culprit": known[0].culprit}) if f in followers else f for f in rest]
