"""Test each TensorFlow plugin alone: on TensorFlow's own answers, and on an export made while it is loaded."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core import targets
from xrt.core.errors import Stopped
from xrt.core.findings import Notes, of_run
from xrt.core.installation import Plugin
from xrt.core.report import Finding
from xrt.core.wording import gist
from xrt.formats.onnx import exporting
from xrt.formats.onnx.model import Unreadable
from xrt.formats.onnx.validity import unknown_ops
from xrt.formats.paired import Paired
from xrt.judge.standard import Standard
from xrt.judge.trials import Trial
from xrt.runtimes.tensorflow import PLUGIN_MODES
from xrt.sources.subject import TfModel
from xrt.sources.workers import tensorflow_worker


def _import_fault(source: TfModel, plugins: Sequence[Plugin]) -> list[Finding]:
    try:
        tensorflow_worker(source.session.workers, source.session.options.interpreter, plugins).ready()
    except Stopped as stop:
        if stop.blameless:
            return [of_run.killed(f"TensorFlow with {plugins[0]}", gist(stop.message))]
        return [of_run.plugin_stops_import(plugins, stop.status == "crashed", gist(stop.message))]
    return []


def plugin_trials(
    standard: Standard, source: TfModel, plugins: Sequence[Plugin], export: bool
) -> tuple[list[Trial], Notes]:
    trials, working, notes = [], [], Notes()
    for plugin in plugins:
        source.session.progress(f"loading the plugin {plugin.library}")
        if faults := _import_fault(source, [plugin]):
            notes += Notes(faults, cut_short=True)
            continue
        working.append(plugin)
        trials += [Trial(targets.of_source(mode).under(plugin), source, asked=False) for mode in PLUGIN_MODES]
        found = _export_trial(standard, source, plugin) if export else Notes()
        if isinstance(found, Trial):
            trials.append(found)
        else:
            notes += found
    return trials, notes + Notes(_import_fault(source, working) if len(working) > 1 else ())


def _export_under(standard: Standard, source: TfModel, *plugins: Plugin) -> Paired | Stopped | Unreadable:
    """Only the stock route keeps the placements that let a vendor's optimiser in."""
    session = source.session
    path = session.scratch / f"export-with-{plugins[0].library if plugins else 'no-plugin'}.onnx"
    states: dict[str, str] = {}
    try:
        if session.options.python:
            exporting.convert_there(source, path, plugins)
        else:
            states = exporting.convert(source, path, source.placed or session.options.stock, plugins)["states"]
        return Paired.of(source, exporting.open_file(session, path), states).settled(standard.work.reference)
    except (Stopped, Unreadable) as error:
        return error


def _export_trial(standard: Standard, source: TfModel, plugin: Plugin) -> Trial | Notes:
    def unchecked(reason: str) -> Notes:
        return Notes(unchecked=[f"Exports under {plugin.library}: {reason}."])

    source.session.progress(f"exporting under the plugin {plugin.library}")
    suspect, control = _export_under(standard, source, plugin), _export_under(standard, source)
    if isinstance(control, Exception):
        return unchecked("the same export fails without it too")
    if isinstance(suspect, Stopped) and suspect.blameless:
        return Notes([of_run.killed(f"The export under {plugin}", gist(suspect.message))], cut_short=True)
    if isinstance(suspect, Exception):
        return Notes([of_run.plugin_stops_converter(plugin, gist(str(suspect)))])
    usual = {blocker.op for blocker in unknown_ops(control.file.model)}
    if foreign := {b.node: b.op for b in unknown_ops(suspect.file.model) if b.op not in usual}:
        finding = of_run.plugin_leaves_ops(plugin, [*dict.fromkeys(foreign.values())])
        return Notes([finding.but(nodes=(*foreign,), layer=source.layers.of(next(iter(foreign))))])
    if usual or not suspect.runnable:
        return unchecked("the export is invalid without it too")
    target = targets.stand_in()
    return Trial(target, source, suspect, False, exported_under=plugin, control=Trial(target, source, control))


def _is_innocent(standard: Standard, trial: Trial) -> bool:
    case = trial.failing_case or trial.stopping_case
    if trial.control is None or case is None:
        return False
    control = trial.control.rerun(case)
    return control is None or (case in trial.outputs and standard.oracle.alike(case, trial.outputs[case], control))


def drop_innocent_exports(standard: Standard, trials: Sequence[Trial]) -> tuple[list[Trial], Notes]:
    """A fault that an export has with or without the plugin is not the plugin's, and is not in the delivered file."""
    innocent = [trial for trial in trials if _is_innocent(standard, trial)]
    unchecked = [f"Exports under {trial.plugin}: the same export is faulty without it." for trial in innocent]
    return [trial for trial in trials if trial not in innocent], Notes(unchecked=unchecked)
