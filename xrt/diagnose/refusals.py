"""Explain a target that refuses a model or dies on it: at which node, and what to do."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.report import Culprit, Finding
from xrt.core.targets import ORT_NOOPT, TRACT, Target
from xrt.core.tensors import Array, Tensors
from xrt.core.wording import gist, listed
from xrt.diagnose import repro
from xrt.diagnose.cause import Excerpt
from xrt.diagnose.reduce import Part, Reducer
from xrt.diagnose.runtimes import effective_target, located
from xrt.diagnose.switches import grappler_switch, ort_switch
from xrt.diagnose.taps import tap
from xrt.diagnose.trail import place
from xrt.formats.onnx.cut import cut
from xrt.graphs.align import Taps
from xrt.graphs.graph import Graph, Node
from xrt.judge.acquit import subject_feeds
from xrt.judge.lab import Lab
from xrt.judge.outcomes import stop_finding
from xrt.judge.trials import Trial
from xrt.sources.subject import OnnxFile

# What every supported onnxruntime and tract can read.
_OLD_IR, _OLD_OPSET = 8, 18


def named_nodes(graph: Graph, message: str) -> list[Node]:
    """The nodes that an error message names, longest name first, as short names occur by chance."""
    quoted = [
        node
        for node in graph.walk()
        if re.search(rf"(?:['\"(]|node |^){re.escape(node.name)}(?:['\"):}}.]|$)", message, re.M)
    ]
    return sorted(quoted, key=lambda node: -len(node.name))


def _taps(trial: Trial, feeds: Tensors) -> tuple[Taps | None, list[str]]:
    """A run on other kernels, or the errors that those gave too."""
    errors: list[str] = []
    for engine in ({}, {"engine": "reference"}) if trial.paired else ({},):
        try:
            return tap(trial.subject, feeds, None, **engine), errors
        except Stopped as stop:
            errors.append(stop.message)
    return None, errors


def _runs_somewhere(lab: Lab, trial: Trial, case: Case) -> str | None:
    """Another runtime that gives the source's values from the same file, which shows that the file is sound."""
    for target in (ORT_NOOPT, TRACT):
        outputs = Trial(target, lab.source, trial.paired).rerun(case) if target != trial.target else None
        if outputs is not None and (case not in lab.oracle.reference or lab.oracle_for(trial).agrees(case, outputs)):
            return str(target)
    return None


def explain_refusal(lab: Lab, trial: Trial, case: Case, plain: Finding) -> Finding:
    """`plain` is the finding as it stands without a diagnosis."""
    lab.bench.progress(f"finding the node that stops {trial}")
    stop, subject, feeds = trial.stops[case], trial.subject, subject_feeds(trial, case)
    target = effective_target(trial)
    taps, errors = _taps(trial, feeds)
    named = named_nodes(subject.graph, "\n".join([stop.message, *errors]))
    update: dict[str, Any] = {"culprit": _culprit(lab, trial, case, taps is not None)}

    def stopped(feeds: Tensors, fetch: str, **options: Any) -> Stopped | None:
        try:
            subject.run_part(target, feeds, [fetch], taps.values if taps else {}, **trial.settings, **options)
        except Stopped as again:
            return again
        return None

    def shows(feeds: Tensors, fetch: str, _: Array) -> bool:
        again = stopped(feeds, fetch)
        return (
            again is not None and again.status in (stop.status, "unsupported") and _alike(again.message, stop.message)
        )

    part = None
    if version := _too_new(lab, trial, case):
        update.update(version, culprit=trial.target.culprit)
    elif taps:
        outputs = [
            name for name in subject.graph.outputs if name in taps.values and shows(feeds, name, taps.values[name])
        ]
        hints = [name for node in named for name in node.outputs[:1]]
        part = Reducer(taps, shows).locate(outputs[0], hints) if outputs else None
    nodes: Sequence[Node] = part.working if part else named[:1]
    if nodes:
        inner = [node for node in named if any(node in body.walk() for top in nodes for body in top.bodies.values())]
        update.update(located(lab, trial, taps or Taps(subject.graph, {}), [*inner[:1], *nodes]))
        verb = "crashes on" if stop.status == "crashed" else "refuses"
        what = f"{listed((node.op for node in nodes), 4)} in {place(update['layer'], nodes)}"
        update["message"] = f"{trial} {verb} {what}: {gist(stop.message)}."
        update["where"] = None
    if part and target.mode in ("", "graph") and target.runtime != "tract" and not trial.plugin:
        search = ort_switch if target.runtime == "ort" else grappler_switch
        if switch := search(lambda options: stopped(part.feeds, part.fetch, **options) is None):
            update.update(why=f"it runs with {switch.what} turned off", next=f"set {switch.setting}")
    if trial.plugin and update["culprit"] is Culprit.PLUGIN:
        side = "the export" if trial.paired else "TensorFlow's own run"
        update["message"] = f"The plugin {trial.plugin} breaks {side}. {update.get('message', plain.message)}"
        update["next"] = f"turn it off: {trial.plugin.switch}"
    finding = plain.model_copy(update=update)
    return finding.model_copy(update={"repro": _repro(lab, trial, target, case, finding, part)})


def explain_unloadable(lab: Lab, trial: Trial, case: Case) -> Finding:
    """onnxruntime refuses a file that has no source. With no run to cut up, only its message can say where."""
    graph = trial.subject.graph
    update: dict[str, Any] = {"culprit": Culprit.EXPORT if lab.obtained.findings else Culprit.ONNXRUNTIME}
    if nodes := named_nodes(graph, trial.stops[case].message)[:1]:
        update.update(located(lab, trial, Taps(graph, {}), nodes), where=None)
    return stop_finding(trial, case).model_copy(update=update)


def _alike(first: str, second: str) -> bool:
    """A cut can be refused for a reason of its own, which must not be taken for the fault."""
    words = [set(re.findall(r"[A-Za-z]{3,}", gist(text))) for text in (first, second)]
    return len(words[0] & words[1]) >= 0.6 * min(map(len, words))


def _culprit(lab: Lab, trial: Trial, case: Case, steps_run: bool) -> Culprit:
    if "SIGKILL" in trial.stops[case].message:
        return Culprit.UNKNOWN  # something outside killed it
    if trial.plugin:
        clean = trial.control or Trial(Target("tf", trial.target.mode), lab.source)
        return Culprit.PLUGIN if clean.rerun(case) is not None else trial.target.culprit
    if not trial.paired or _runs_somewhere(lab, trial, case):
        return trial.target.culprit
    if any(finding.culprit is Culprit.EXPORT for finding in lab.obtained.findings) or not steps_run:
        return Culprit.EXPORT  # the checker rejects it too, or nothing at all can run it
    return _by_reference(lab, trial, case)


def _by_reference(lab: Lab, trial: Trial, case: Case) -> Culprit:
    """Neither runtime is right on the file, so ONNX's own implementation says whether it is sound."""
    assert trial.paired is not None
    for engine in ({}, {"engine": "reference"}):
        with trial.subject.steps(**engine) as steps, contextlib.suppress(Stopped):
            outputs = trial.paired.run_case(steps, case)
            sound = case not in lab.oracle.reference or lab.oracle_for(trial).agrees(case, outputs)
            # If the file is wrong as well, the refusal may be of its own cause or of that one.
            return trial.target.culprit if sound else Culprit.UNKNOWN
    return Culprit.UNKNOWN


def _too_new(lab: Lab, trial: Trial, case: Case) -> dict[str, str] | None:
    """Whether the file's IR version or opset is all that the runtime objects to."""
    if not trial.paired or trial.outputs:
        return None
    model = trial.paired.file.model
    for what, now, old in (("IR version", model.proto.ir_version, _OLD_IR), ("opset", model.opset, _OLD_OPSET)):
        if now > old:
            older = model.edited()
            older.proto.ir_version = min(older.proto.ir_version, _OLD_IR)
            for entry in older.proto.opset_import if what == "opset" else ():
                entry.version = old if entry.domain in ("", "ai.onnx") else entry.version
            if Trial(trial.target, lab.source, trial.paired.over(older)).rerun(case) is not None:
                return {
                    "message": f"{trial} does not support the file's {what}, {now}.",
                    "why": f"the same graph runs when it is marked as {what} {old}",
                    "next": f"export it with {what} {old}, or upgrade {trial.target.culprit}",
                }
    return None


def _repro(lab: Lab, trial: Trial, target: Target, case: Case, finding: Finding, part: Part | None) -> str | None:
    if part is None:
        return repro.for_calls(lab, trial.paired, case, finding, target) if trial.paired else None
    # The fault is that it does not run, so any result will do.
    anything = np.full(part.expected.shape, np.inf)
    if isinstance(trial.subject, OnnxFile):
        small = Excerpt(cut(trial.subject.model, part.feeds, [part.fetch], {part.fetch: part.expected}), part.feeds)
        return repro.for_onnx(lab, finding, target, small, part.expected, anything, trial.paired, case)
    return repro.for_tensorflow(lab, finding, target, trial.plugin, part, anything)
