"""Diagnose every failing target within a time budget.

Each failure starts as a plain finding that already fixes the verdict. A diagnosis replaces it with findings of
the same severity, so one that goes wrong or runs out of time can lose detail and nothing else.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from xrt.core.errors import Stopped
from xrt.core.findings import Notes, of_file, of_run
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.wording import gist
from xrt.diagnose.advice import advised, trying_fresh_export, way_out
from xrt.diagnose.diagram import drawn
from xrt.diagnose.explain import Failure, Known, explain_mismatch
from xrt.diagnose.refusals import explain_refusal
from xrt.diagnose.releases import with_releases
from xrt.judge import outcomes
from xrt.judge.standard import Outcome
from xrt.workers.runner import Interrupted, OutOfTime
from xrt.workers.session import Session

T = TypeVar("T")
# With this variable set, as it is under test, a bug in a diagnosis is raised instead of logged.
RAISE_BUGS = "XRT_RAISE_BUGS"


def _failures(outcome: Outcome) -> list[Failure]:
    found = []
    for trial in outcome.trials:
        if case := trial.failing_case:
            found.append(Failure(trial, case, outcomes.mismatch_finding(outcome.standard, trial, case)))
        if case := trial.stopping_case:
            found.append(Failure(trial, case, outcomes.stop_finding(trial, case)))
    return found


def guarded(session: Session, steps: Iterable[T]) -> tuple[list[T], Notes]:
    """What `steps` give before they end, and why they ended early."""
    done = []
    try:
        for step in steps:
            done.append(step)
        return done, Notes()
    except OutOfTime:
        text = f"The diagnosis stopped after {session.options.diagnosis_time:g} s; --diagnosis-time gives it longer."
    except (Interrupted, Stopped) as stop:
        text = f"Part of the diagnosis could not run: {gist(str(stop))}."
    except Exception:  # a bug here must not cost the verdict
        if os.environ.get(RAISE_BUGS):
            raise
        (session.staging / "logs").mkdir(exist_ok=True)
        with (session.staging / "logs" / "diagnosis.log").open("a", encoding="utf-8") as log:
            traceback.print_exc(file=log)
        text = "Part of the diagnosis failed; see logs/diagnosis.log."
    return done, Notes(unchecked=[text], cut_short=True)


def _same_refusal(one: Failure, other: Failure) -> bool:
    """Two releases that stop with the same words, but for their numbers."""
    stops = [failure.trial.stops.get(one.case) for failure in (one, other)]
    words = {re.sub(r"\d+", "", gist(stop.message)) if stop else None for stop in stops}
    return one.trial.label == other.trial.label and len(words) == 1


def _explain(outcome: Outcome, failure: Failure, known: Known, stale: Finding | None) -> Iterator[Notes]:
    if failure.case in failure.trial.outputs:
        yield from explain_mismatch(outcome, failure, known, stale)
    elif same := next((found for other, found in known.items() if found and _same_refusal(failure, other)), None):
        yield Notes(same)
    else:
        found = explain_refusal(outcome, failure.trial, failure.case, failure.plain)
        if found.culprit == failure.trial.target.culprit:
            tried, _ = guarded(outcome.session, map(way_out, [outcome], [found.but(targets=failure.plain.targets)]))
            found = next(iter(tried), found)
        yield Notes([found])


def _merged(failures: Sequence[Failure], known: Known) -> list[Finding]:
    """One finding for each fault, with what the plain findings established: severity, targets, case and cost."""
    merged: dict[tuple[object, ...], tuple[Finding, bool]] = {}
    for failure in failures:
        kept = {key: getattr(failure.plain, key) for key in ("severity", "targets", "case", "effect")}
        for finding in known[failure] or [failure.plain]:
            # Releases word one fault in many ways.
            detail = failure.trial.label if failure.trial.target.versions and finding.nodes else repr(finding.evidence)
            key = finding.code, finding.culprit, finding.nodes, detail
            # A fault that accounting located has a case of its own.
            own = {"case": finding.case} if "difference" in finding.evidence else {}
            new = finding.but(**kept | own), failure.trial.soft and failure.case in failure.trial.outputs
            first = merged.setdefault(key, new)
            finding, soft = new if first[0].severity is Severity.WARNING else first
            merged[key] = finding.but(targets=(*dict.fromkeys(first[0].targets + new[0].targets),)), soft
    return [of_run.only_on_extremes(finding) if soft else finding for finding, soft in merged.values()]


def _with_weights(findings: list[Finding], weights: Sequence[Finding]) -> list[Finding]:
    for weight in weights:
        same = [
            i
            for i, f in enumerate(findings)
            if f.culprit is Culprit.EXPORT and f.targets and {*f.nodes} & {*weight.nodes}
        ]
        cured = same and findings[same[0]].why and findings[same[0]].kind is not Kind.WEIGHTS
        if same and not cured:
            findings[same[0]] = of_file.as_weight(findings[same[0]], weight)
        else:
            findings.append(weight)
    return findings


def diagnose(outcome: Outcome, weights: Sequence[Finding]) -> Notes:
    """The findings for every failing trial, merged with `weights`, which the weight comparison gave."""
    session, failures, notes = outcome.session, _failures(outcome), Notes()
    stale = weights[0] if weights and outcome.weights and outcome.weights.stale else None
    known: dict[Failure, Sequence[Finding]] = {}
    of_the_file = [*weights, *(failure.plain for failure in failures if failure.trial in outcome.file_trials)]
    wrong = any(finding.severity is Severity.ERROR for finding in of_the_file)
    trying = trying_fresh_export(outcome) if wrong else contextlib.nullcontext(lambda: None)
    with session.clock.experimenting(session.options.diagnosis_time), trying as passes:
        # TensorFlow's own faults first: the export inherits those of its optimiser.
        for failure in sorted(failures, key=lambda f: (f.trial.paired is not None, f.trial.plugin is not None)):
            found, stopped = guarded(session, _explain(outcome, failure, known, stale))
            known[failure], notes = sum(found, Notes()).findings, sum(found, notes) + stopped
        tried, stopped = guarded(session, map(operator.call, [passes]))
        fresh, notes = next(iter(tried), None), notes + stopped
    findings = [with_releases(outcome, finding) for finding in _with_weights(_merged(failures, known), weights)]
    # What is known comes before what is not, and a wrong file before the runtimes that trip over it.
    findings.sort(key=lambda f: (f.culprit is Culprit.UNKNOWN, f.culprit is not Culprit.EXPORT))
    return dataclasses.replace(notes, findings=[drawn(outcome, advised(outcome, f, fresh)) for f in findings])
