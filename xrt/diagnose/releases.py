"""Say in which releases of a runtime a fault shows, and which is the nearest that is right."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from packaging.version import Version

from xrt.core import spans
from xrt.core.findings import of_run
from xrt.core.report import Finding
from xrt.core.targets import Target
from xrt.core.wording import listed
from xrt.judge.standard import Outcome
from xrt.judge.trials import Trial


def _is_right(trial: Trial) -> bool:
    return bool(trial.outputs) and not trial.failing_case and not trial.stops


def _nearest(wrong: list[str], right: list[str], every: list[str]) -> list[str]:
    """For each span, the first release after it that is right, or else the last before it."""
    later = ([v for v in right if Version(v) > Version(run[-1])] or right[-1:] for run in spans.runs_of(wrong, every))
    return [versions[0] for versions in later]


def _unscanned(outcome: Outcome, trial: Trial) -> str:
    target = trial.target
    own = trial.on(Target.of(target.runtime, target.mode, target.device))
    case, versions = trial.failing_case or trial.stopping_case, outcome.session.environment.versions
    outputs = own.rerun(case) if case else None
    installed = next((versions[name] for name in target.runtime.packages if name in versions), None)
    newer = dataclasses.replace(target, versions=f">{target.version}")
    if case and outputs and installed and outcome.standard.oracle_for(trial).agrees(case, outputs):
        return f"{target.runtime.title} {installed} is right on this case; --on '{newer}' finds the nearest that is"
    return f"look for a release that is right with --on '{dataclasses.replace(target, versions='>0')}'"


def _versions(trials: Iterable[Trial]) -> list[str]:
    return [trial.target.version or "" for trial in trials]


def _places(wrong: Sequence[str], kin: Sequence[Trial]) -> str:
    scanned = _versions(trial for trial in kin if trial.target.scanned)
    return listed([*(version for version in wrong if version not in scanned), *spans.named(wrong, scanned)])


def with_releases(outcome: Outcome, finding: Finding) -> Finding:
    pinned = [trial for trial in outcome.file_trials if trial.target.version]
    if not (blamed := [t for t in pinned if str(t) in finding.targets and t.target.culprit == finding.culprit]):
        return finding
    kin = sorted((t for t in pinned if t.label == blamed[0].label), key=lambda trial: Version(_versions([trial])[0]))
    every, wrong, right = _versions(kin), _versions(filter(blamed.__contains__, kin)), _versions(filter(_is_right, kin))
    if right:
        near, title = dict.fromkeys(_nearest(wrong, right, every)), blamed[0].target.runtime.title
        advice = f"use {title} {' or '.join(near)}, the nearest of those tried that is right"
    else:
        advice = _unscanned(outcome, blamed[-1]) if len(kin) == 1 else "none of the releases that were tried is right"
    finding = of_run.in_releases(finding, wrong, right, _places(wrong, kin))
    return finding.but(next="; or ".join(filter(None, [advice, finding.next])))
