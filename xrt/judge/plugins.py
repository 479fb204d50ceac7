"""Test each TensorFlow plugin alone: on TensorFlow's own answers, and on an export made while it is loaded."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.environment import Plugin
from xrt.core.errors import Stopped
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.targets import ORT_NOOPT, Target
from xrt.core.wording import gist, listed
from xrt.formats.onnx import exporting
from xrt.formats.onnx.model import Unreadable
from xrt.formats.onnx.validity import unknown_ops
from xrt.formats.paired import Paired
from xrt.judge.lab import Lab
from xrt.judge.trials import Trial
from xrt.sources.subject import TfModel

# A wrong kernel can be fused away in graph mode, and a wrong optimiser never runs in eager mode.
MODES = ("eager", "graph", "noopt")


def _finding(kind: Kind, message: str, plugins: Sequence[Plugin], **details: object) -> Finding:
    switch = f"turn it off: {listed(plugin.switch for plugin in plugins)}"
    fields = {"severity": Severity.ERROR, "kind": kind, "culprit": Culprit.PLUGIN, "message": message, "next": switch}
    return Finding.model_validate({**fields, **details})


def _loads(lab: Lab, plugins: Sequence[Plugin]) -> bool:
    try:
        lab.bench.workers.tensorflow(lab.bench.python, tuple(plugin.path for plugin in plugins)).ready()
    except Stopped as stop:
        who = f"The plugin {plugins[0]} stops" if len(plugins) == 1 else f"Loaded together, {listed(plugins)} stop"
        kind = Kind.CRASH if stop.status == "crashed" else Kind.CANNOT_RUN
        message = f"{who} TensorFlow from importing: {gist(stop.message)}. The check ran without it."
        lab.findings.append(_finding(kind, message, plugins))
        return False
    return True


def plugin_trials(lab: Lab, source: TfModel, plugins: Sequence[Plugin], export: bool) -> list[Trial]:
    trials, working = [], []
    for plugin in plugins:
        lab.bench.progress(f"loading the plugin {plugin.library}")
        if not _loads(lab, [plugin]):
            continue
        working.append(plugin)
        trials += [Trial(Target("tf", mode), source, asked=False, plugin=plugin) for mode in MODES]
        if export and (trial := _export_trial(lab, source, plugin)):
            trials.append(trial)
    if len(working) > 1:
        _loads(lab, working)
    return trials


def export_under(lab: Lab, source: TfModel, plugin: Plugin | None) -> Paired:
    """Raises `Stopped` or `Unreadable`. Only the stock route keeps the placements that let a vendor's optimiser in."""
    bench = lab.bench
    path = bench.scratch / f"export-with-{plugin.library if plugin else 'no-plugin'}.onnx"
    worker = bench.workers.tensorflow(None, (plugin.path,)) if plugin else None
    result = exporting.convert(source, path, stock=source.placed or bench.options.stock, worker=worker)
    paired = Paired(source, exporting.open_file(bench, path), result["states"])
    for case, reference in list(lab.work.reference.items())[:1]:
        paired.settle(case, reference)
    return paired


def _export_trial(lab: Lab, source: TfModel, plugin: Plugin) -> Trial | None:
    if lab.bench.python:
        lab.unchecked.append(f"Exports under {plugin.library}: the plugin belongs to the --python environment.")
        return None
    lab.bench.progress(f"exporting under the plugin {plugin.library}")
    outcomes: list[Paired | Exception] = []
    for loaded in (plugin, None):
        try:
            outcomes.append(export_under(lab, source, loaded))
        except (Stopped, Unreadable) as error:
            outcomes.append(error)
    suspect, control = outcomes
    if isinstance(control, Exception):
        lab.unchecked.append(f"Exports under {plugin.library}: the model does not export without it either.")
        return None
    if isinstance(suspect, Exception):
        message = (
            f"The plugin {plugin} corrupts the export: with it loaded, the converter fails ({gist(str(suspect))})."
        )
        lab.findings.append(_finding(Kind.INVALID_GRAPH, message, [plugin]))
        return None
    usual = {blocker.op for blocker in unknown_ops(control.file.model)}
    if foreign := [blocker for blocker in unknown_ops(suspect.file.model) if blocker.op not in usual]:
        ops = tuple(dict.fromkeys(blocker.op for blocker in foreign))
        message = f"The plugin {plugin} corrupts the export: it leaves its own ops in the file ({listed(ops)})."
        nodes = tuple(blocker.node for blocker in foreign)
        lab.findings.append(
            _finding(Kind.INVALID_GRAPH, message, [plugin], ops=ops, nodes=nodes, layer=source.layers.of(nodes[0]))
        )
        return None
    if usual or not suspect.runnable:
        lab.unchecked.append(f"Exports under {plugin.library}: the export is invalid without it too.")
        return None
    trial = Trial(ORT_NOOPT, source, suspect, asked=False, plugin=plugin)
    trial.control = Trial(ORT_NOOPT, source, control)
    return trial


def drop_innocent_exports(lab: Lab) -> None:
    """A fault that an export has with or without the plugin is not the plugin's, and is not in the delivered file."""
    for trial in [trial for trial in lab.trials if trial.control]:
        assert trial.control is not None
        case = trial.failing_case or trial.stopping_case
        if case is None:
            continue
        control = trial.control.rerun(case)
        if control is None or (case in trial.outputs and lab.oracle.alike(case, trial.outputs[case], control)):
            lab.trials.remove(trial)
            lab.unchecked.append(f"Exports under {trial.plugin}: the same export is faulty without it.")
