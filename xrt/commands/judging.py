"""Run the targets and judge them. A check and a replay share this."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.environment import Plugin
from xrt.core.targets import Roster
from xrt.diagnose.run import diagnose
from xrt.judge import emptiness, outcomes, plugins, promises, weighing
from xrt.judge.lab import Lab
from xrt.judge.roster import build_trials
from xrt.judge.trials import run_trials
from xrt.sources.subject import TfModel


def run_and_judge(lab: Lab, roster: Roster, installed: Sequence[Plugin]) -> None:
    """Fill in the trials and findings of a lab that has its cases, reference and invariants."""
    lab.trials = build_trials(lab, roster, installed)
    if isinstance(lab.source, TfModel) and roster.explore:
        lab.trials += plugins.plugin_trials(lab, lab.source, installed, export=roster.needs_onnx)
    elif isinstance(lab.source, TfModel):
        unused = [p for p in installed if all(trial.plugin != p for trial in lab.trials)]
        lab.unchecked += [f"The plugin {plugin}, as --on replaces the default targets." for plugin in unused]
    lab.bench.progress("running the targets")
    run_trials(lab.trials, lab.work.cases, lambda done: outcomes.measure_noise_for(lab, done))
    outcomes.sort_out_stops(lab)
    lab.bench.progress("judging")
    outcomes.judge_trials(lab)
    plugins.drop_innocent_exports(lab)
    if lab.bench.options.onnx and lab.paired:
        weighing.compare_weights(lab)
    lab.findings += promises.source_findings(lab)
    wrong = [trial for trial in lab.trials if trial.failing_case and not trial.soft]
    if not wrong or lab.bench.options.accepted:  # an accepted fault must not leave an empty pass
        emptiness.check_signal(lab)
    agreed = not any(trial.paired is lab.paired for trial in wrong)
    weights = weighing.weight_findings(lab, agreed, has_signal=not any(f.inconclusive for f in lab.findings))
    lab.findings = diagnose(lab, weights) + lab.findings
    lab.findings += promises.invariant_findings(lab) + promises.check_properties(lab)
