"""What to do next. Advice that xrt can try, such as exporting again, is tried first."""

from __future__ import annotations

import shutil

from xrt.core.report import Culprit, Finding, Severity
from xrt.core.wording import listed
from xrt.formats.paired import Paired
from xrt.graphs.precision import narrowest_float
from xrt.judge.accounting.stage import FRESH
from xrt.judge.standard import Outcome
from xrt.judge.trials import Trial, run_trials
from xrt.sources.subject import Subject, TfModel

_REWRITE = "rewrite that layer with other ops, or cut it off with --from or --to"


def _passes(outcome: Outcome, paired: Paired) -> bool:
    source, standard = outcome.source, outcome.standard
    trials = [Trial(trial.target, source, paired) for trial in outcome.file_trials]
    trials = run_trials(trials, [case for case in standard.work.cases if not case.extreme])
    if any(trial.stops for trial in trials):
        return False
    return not any(judgement.failed for judgement in standard.oracle.judge([trial.outputs for trial in trials]))


def fresh_export_passes(outcome: Outcome) -> bool | None:
    """Run every case of a fresh export on every ONNX target. It goes into the run folder only if all agree."""
    session = outcome.session
    if not isinstance(outcome.source, TfModel) or not (session.options.onnx or session.options.stock):
        return None
    session.progress("checking a fresh export")
    fresh = outcome.account.counterpart if outcome.account else None
    if fresh is None or not _passes(outcome, fresh):
        return False
    shutil.copytree(fresh.file.path.parent, session.staging, dirs_exist_ok=True)
    return True


def _leaving_out(outcome: Outcome, finding: Finding) -> str | None:
    """When one runtime objects, the others were right. For a file alone, the reference is right only by definition."""
    right = [t for t in outcome.trials if t.outputs and not t.failing_case and not t.stops and not t.plugin]
    blamed = [t for t in outcome.file_trials if str(t) in finding.targets and t.target.culprit == finding.culprit]
    if not blamed or not any(trial.paired for trial in right) or finding.severity is not Severity.ERROR:
        return None
    flags, were = " ".join(f"--on {trial}" for trial in right), "were" if len(right) > 1 else "was"
    return f"{listed(right)} {were} right; to leave {listed(finding.targets)} out, pass {flags}"


def _of_export(outcome: Outcome, finding: Finding, fresh: bool | None) -> str:
    if fresh is False:
        flag = "--onnx" if outcome.session.options.onnx else "--stock"
        return f"xrt's own export does not pass on these targets either: run without {flag} to see why"
    return finding.next or ("export it again" if outcome.session.options.onnx else _REWRITE)


def of_precision(source: Subject) -> str | None:
    """The way out for a model whose file is invalid or refused."""
    mixed = isinstance(source, TfModel) and source.is_keras and narrowest_float(source.graph) == "bfloat16"
    return "the model computes in bfloat16; if it has a mixed policy, pass --float32" if mixed else None


def advised(outcome: Outcome, finding: Finding, fresh: bool | None) -> Finding:
    """`fresh` says whether a fresh export passed, if one was tried."""
    on_the_file = not finding.targets or any(str(trial) in finding.targets for trial in outcome.file_trials)
    refused = on_the_file and any(trial.stops for trial in outcome.file_trials)
    if refused and (way_out := of_precision(outcome.source)):
        return finding.but(next=way_out)
    offered = fresh and on_the_file and finding.culprit is not Culprit.PLUGIN
    offer = f"a fresh export passes: {outcome.session.destination / FRESH}" if offered else None
    if finding.culprit is Culprit.EXPORT:
        return finding.but(next=offer or _of_export(outcome, finding, fresh))
    advice = "; ".join(filter(None, [finding.next, offer, _leaving_out(outcome, finding)]))
    if not advice and finding.culprit is Culprit.UNKNOWN:
        advice = "narrow it down with --from and --to, and compare the targets with --on all"
    return finding.but(next=advice or None)
