"""What to do next. Advice that xrt can try, such as exporting again, is tried first."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Iterator, Sequence

import onnx

from xrt.core.report import Culprit, Finding, Severity
from xrt.core.wording import listed
from xrt.formats.onnx import reexport
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.onnx.steps import retype
from xrt.formats.paired import Paired
from xrt.graphs.precision import narrowest_float
from xrt.judge.accounting.stage import FRESH
from xrt.judge.standard import Outcome
from xrt.judge.trials import Trial, run_trials
from xrt.sources.subject import Subject, TfModel
from xrt.workers.threads import begun

_REWRITE = "rewrite that layer with other ops, or cut it off with --from or --to"


def _tried(outcome: Outcome, paired: Paired) -> list[Trial]:
    trials = [Trial(trial.target, outcome.source, paired) for trial in outcome.file_trials]
    return run_trials(trials, [case for case in outcome.standard.work.cases if not case.extreme])


def _pass(outcome: Outcome, trials: Sequence[Trial]) -> bool:
    if any(trial.stops for trial in trials):
        return False
    return not any(each.failed for each in outcome.standard.oracle.judge([trial.outputs for trial in trials]))


@contextlib.contextmanager
def trying_fresh_export(outcome: Outcome) -> Iterator[Callable[[], bool | None]]:
    """Run every case of a fresh export on every ONNX target, which the block mostly leaves idle.

    What is yielded says whether all agree, and only then puts the export into the run folder.
    """
    session, fresh = outcome.session, outcome.account.counterpart if outcome.account else None
    applies = isinstance(outcome.source, TfModel) and (session.options.onnx or session.options.stock)
    if not (applies and fresh):
        yield lambda: False if applies else None
        return

    def passes() -> bool:
        session.progress("checking a fresh export")
        if passed := _pass(outcome, trials()):
            shutil.copytree(fresh.file.path.parent, session.staging, dirs_exist_ok=True)
        return passed

    # Such trials stop their workers when they are done, which the block may be using.
    later = outcome.is_heavy or fresh.file.is_heavy or any(trial.target.scanned for trial in outcome.file_trials)
    with begun(session.workers, lambda: _tried(outcome, fresh), now=not later) as trials:
        yield passes


def _was_right(trial: Trial) -> bool:
    return bool(trial.outputs) and not (trial.failing_case or trial.stops or trial.plugin)


def _leaving_out(outcome: Outcome, finding: Finding) -> str | None:
    """When one runtime objects, the others were right. For a file alone, the reference is right only by definition."""
    right = list(filter(_was_right, outcome.trials))
    blamed = [t for t in outcome.file_trials if str(t) in finding.targets and t.target.culprit == finding.culprit]
    if not blamed or not any(trial.paired for trial in right) or finding.severity is not Severity.ERROR:
        return None
    if any(trial.target.versions for trial in blamed):  # the user ships that runtime, and has advice on its releases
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
    if not isinstance(source, TfModel):
        return None
    if source.is_keras and narrowest_float(source.graph) == "bfloat16":
        return "the model computes in bfloat16; if it has a mixed policy, pass --float32"
    return None


def way_out(outcome: Outcome, finding: Finding) -> Finding:
    """For a runtime that refuses xrt's own export: another export that it runs, or else the limit that is its own."""
    source, options = outcome.source, outcome.session.options
    trials = [t for t in outcome.file_trials if str(t) in finding.targets and t.stopping_case and not t.target.versions]
    if not (trials and isinstance(source, TfModel)) or any((options.onnx, options.stock, finding.next, finding.why)):
        return finding
    title, ops, case = trials[0].target.runtime.title, listed(finding.ops[:1]) or "this graph", trials[0].stopping_case
    assert case
    if _has_float64(trials[0], finding):
        why = f"the model computes in float64, and {title} has no {ops} for that type"
        return finding.but(why=why, next="build the model in float32, and load the same weights into it")
    if older := reexport.older_opset(source, [trial.target for trial in outcome.file_trials], case):
        if _pass(outcome, _tried(outcome, older[1])):
            return finding.but(next=f"exported with --opset {older[0]}, it passes")
    opsets = listed([options.opset, *reexport.below(options.opset)])
    return finding.but(why=f"this is a limit of {title}, which takes no export of this {ops}, at opset {opsets}")


def _has_float64(trial: Trial, finding: Finding) -> bool:
    """Whether the refused node has a float64 weight, and is taken once the whole file is in float32."""
    assert trial.paired and trial.stopping_case
    file = trial.paired.file
    nodes = [file.graph.by_name[name] for name in finding.nodes if name in file.graph.by_name]
    if not any(port.dtype == "float64" for port in file.inputs) and not any(
        constant.dtype == "float64"
        for node in nodes
        for name in node.inputs
        if (constant := file.graph.constants.get(name))
    ):
        return False
    proto = file.model.standalone()
    retype(proto.graph, [onnx.TensorProto.DOUBLE], onnx.TensorProto.FLOAT)
    narrow = file.over(OnnxModel(proto, file.model.folder))
    return reexport.runs(Paired.of(trial.source, narrow, {}), trial.target, trial.stopping_case)


def advised(outcome: Outcome, finding: Finding, fresh: bool | None) -> Finding:
    """`fresh` says whether a fresh export passed, if one was tried."""
    on_the_file = not finding.targets or any(str(trial) in finding.targets for trial in outcome.file_trials)
    refused = on_the_file and any(trial.stops for trial in outcome.file_trials)
    if refused and (advice := of_precision(outcome.source)):
        return finding.but(next=advice)
    offered = fresh and on_the_file and finding.culprit is not Culprit.PLUGIN
    offer = f"a fresh export passes: {outcome.session.destination / FRESH}" if offered else None
    if finding.culprit is Culprit.EXPORT:
        return finding.but(next=offer or _of_export(outcome, finding, fresh))
    return _with_more(finding, offer, None if refused and finding.next else _leaving_out(outcome, finding))


def _with_more(finding: Finding, offer: str | None, leaving: str | None) -> Finding:
    advice = "; ".join(filter(None, [finding.next, offer, leaving]))
    if not advice and finding.culprit is Culprit.UNKNOWN:
        advice = "narrow it down with --from and --to, and compare the targets with --on all"
    return finding.but(next=advice or None)
