"""The steps that check, replay and op share."""

from __future__ import annotations

import dataclasses

from xrt.core import environment
from xrt.core.errors import Stopped, UsageError
from xrt.core.findings import Notes
from xrt.core.targets import Roster
from xrt.core.tensors import Tensors
from xrt.core.wording import gist
from xrt.diagnose.run import diagnose
from xrt.formats.paired import Paired
from xrt.judge import emptiness, outcomes, plugins, promises, weighing
from xrt.judge.roster import build_trials
from xrt.judge.standard import Outcome, Standard
from xrt.judge.trials import Trial, run_trials
from xrt.sources.subject import TfModel
from xrt.sources.tensorflow import start
from xrt.sources.workers import installed_in, tensorflow_worker
from xrt.storage.folder import write_npz
from xrt.workers.requests import call
from xrt.workers.session import Session


def _onednn(session: Session) -> dict[str, str]:
    try:
        on = tensorflow_worker(session.workers, session.options.interpreter).request(call(start.about))["onednn"]
    except Stopped as stop:
        if stop.blameless:
            raise
        where = f"--python {session.options.python}" if session.options.python else "This environment"
        hint = "Run `xrt doctor` to see what is wrong."
        raise UsageError(f"{where} cannot import TensorFlow: {gist(stop.message)}.", hint) from stop
    return {} if on is None else {"oneDNN": "on" if on else "off"}


def with_environment(session: Session, tensorflow: bool) -> Session:
    """The session, knowing what is installed. With `tensorflow`, this waits for it to be imported."""
    own = installed_in(session.workers)
    other = installed_in(session.workers, session.options.interpreter) if session.options.python else None
    found = environment.record(own, other)
    found = found.but(flags=found.flags | _onednn(session)) if tensorflow else found
    return dataclasses.replace(session, environment=found, plugins=(other or own).plugins)


def write_first_case(standard: Standard, state: Tensors | None = None) -> None:
    """`state` is what the file's state inputs start from."""
    first, outputs = next(iter(standard.work.reference.items()))
    own = {port.name: outputs[port.name] for port in standard.source.outputs}
    write_npz(standard.session.staging / "io.npz", {**(state or {}), **first.feeds, **own})


def _plugin_trials(standard: Standard, roster: Roster, trials: list[Trial]) -> tuple[list[Trial], Notes]:
    source, installed = standard.source, standard.session.plugins
    if not isinstance(source, TfModel):
        return [], Notes()
    if roster.explore:
        return plugins.plugin_trials(standard, source, installed, export=roster.needs_onnx)
    unused = [plugin for plugin in installed if all(trial.plugin != plugin for trial in trials)]
    return [], Notes(unchecked=[f"The plugin {plugin}, as --on replaces the default targets." for plugin in unused])


def run_targets(standard: Standard, paired: Paired | None, roster: Roster) -> tuple[list[Trial], Notes]:
    """Run every case on every target, and judge each result."""
    session = standard.session
    trials, present = build_trials(standard.source, paired, roster, session.plugins)
    more, loaded = _plugin_trials(standard, roster, trials)
    session.progress("running the targets")
    trials = run_trials(trials + more, standard.work.cases, lambda done: outcomes.measure_noise_for(standard, done))
    trials, stopped = outcomes.sort_out_stops(trials)
    session.progress.begin("judging")
    trials, excused = outcomes.judge_trials(standard, trials)
    trials, innocent = plugins.drop_innocent_exports(standard, trials)
    return trials, present + loaded + stopped + excused + innocent


def explain(outcome: Outcome, notes: Notes) -> Notes:
    """`notes`, with every fault diagnosed before them, and what a pass would not prove."""
    notes += promises.source_findings(outcome.standard)
    if not outcome.wrong or outcome.session.options.accepted:  # an accepted fault must not leave an empty pass
        notes += Notes([*emptiness.check_signal(outcome)])
    agreed = not {*outcome.wrong} & {*outcome.file_trials}
    has_signal = not any(finding.inconclusive for finding in notes.findings)
    paired, report = outcome.paired, outcome.weights
    notes = (
        diagnose(outcome, weighing.weight_findings(paired, report, agreed, has_signal) if paired and report else [])
        + notes
    )
    return (
        notes + promises.check_invariants(outcome, notes.findings) + promises.check_properties(outcome, notes.findings)
    )
