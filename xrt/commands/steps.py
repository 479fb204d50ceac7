"""The steps that check, replay and op share."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from xrt.core import environment
from xrt.core.cases import Case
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


def _first_states(standard: Standard, paired: Paired, first: Case) -> Tensors:
    """The file's state inputs as they start, and its state outputs as the source has them after one call."""
    source, own = (
        standard.source,
        {state["input"].removesuffix(":0"): state["output"] for state in standard.source.states},
    )
    names = {state.output: own[state.variable] for state in paired.state if state.variable in own}
    with source.steps() as steps, contextlib.suppress(Stopped):
        after = steps.once(source.first_feeds(first), [*names.values()])
        return {**paired.initial, **{output: after[name] for output, name in names.items()}}
    return paired.initial


def write_first_case(standard: Standard, paired: Paired | None = None) -> None:
    first, outputs = next(iter(standard.work.reference.items()))
    state = _first_states(standard, paired, first) if paired and paired.state else {}
    own = {port.name: outputs[port.name] for port in standard.source.outputs}
    write_npz(standard.session.staging / "io.npz", {**first.feeds, **own, **state})


def _plugin_trials(standard: Standard, roster: Roster, trials: list[Trial]) -> tuple[list[Trial], Notes]:
    source, installed = standard.source, standard.session.plugins
    if not isinstance(source, TfModel):
        return [], Notes()
    if roster.explore:
        return plugins.plugin_trials(standard, source, installed, export=roster.needs_onnx)
    unused = [plugin for plugin in installed if all(trial.plugin != plugin for trial in trials)]
    return [], Notes(unchecked=[f"The plugin {plugin}, as --on replaces the default targets." for plugin in unused])


def run_targets(
    standard: Standard, paired: Paired | None, roster: Roster, unjudged: Paired | None = None
) -> tuple[list[Trial], Notes]:
    """Run every case on every target, and judge each result but those of the file `unjudged`."""

    def ordinary(trials: Sequence[Trial]) -> list[Trial]:
        return [trial for trial in trials if not unjudged or trial.paired is not unjudged]

    session = standard.session
    trials, present = build_trials(standard.source, paired, roster, session.plugins)
    more, loaded = _plugin_trials(standard, roster, trials)
    session.progress("running the targets")
    trials = run_trials(
        trials + more, standard.work.cases, lambda done: outcomes.measure_noise_for(standard, ordinary(done))
    )
    trials = [trial.timed_alone() for trial in trials] if session.options.cost else trials
    trials, stopped = outcomes.sort_out_stops(trials)
    session.progress.begin("judging")
    judged, excused = outcomes.judge_trials(standard, ordinary(trials))
    done = dict(zip(ordinary(trials), judged))
    trials, innocent = plugins.drop_innocent_exports(standard, [done.get(trial, trial) for trial in trials])
    return trials, present + loaded + stopped + excused + innocent


def diagnosed(outcome: Outcome, notes: Notes) -> Notes:
    """`notes`, with every fault diagnosed before them."""
    agreed = not {*outcome.wrong} & {*outcome.file_trials}
    has_signal = not any(finding.inconclusive for finding in notes.findings)
    paired, report = outcome.paired, outcome.weights
    return (
        diagnose(outcome, weighing.weight_findings(paired, report, agreed, has_signal) if paired and report else [])
        + notes
    )


def explain(outcome: Outcome, notes: Notes) -> Notes:
    """The same, with what a pass would not prove, and the promises that were broken."""
    notes += promises.source_findings(outcome.standard)
    if not outcome.wrong or outcome.session.options.accepted:  # an accepted fault must not leave an empty pass
        notes += Notes([*emptiness.check_signal(outcome)])
    notes = diagnosed(outcome, notes + outcomes.replanning(outcome))
    notes += promises.check_invariants(outcome, notes.findings)
    return notes + promises.check_properties(outcome, notes.findings)
