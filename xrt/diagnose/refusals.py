"""Explain a target that refuses a model or dies on it: at which node, and what to do."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

import numpy as np

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.extension import Switch
from xrt.core.findings import of_run
from xrt.core.report import Culprit, Finding, Kind
from xrt.core.tensors import Array, Tensors
from xrt.core.wording import gist
from xrt.diagnose import repro
from xrt.diagnose.excerpt import Excerpt
from xrt.diagnose.reduce import Part, Reducer
from xrt.diagnose.switches import find_switch
from xrt.diagnose.taps import tap
from xrt.diagnose.trail import locate
from xrt.diagnose.witnesses import runtimes_beside
from xrt.formats.onnx.cut import cut
from xrt.graphs.align import Taps
from xrt.graphs.graph import Graph, Node
from xrt.graphs.precision import is_quantised
from xrt.judge.oracle import Outputs
from xrt.judge.outcomes import stop_finding
from xrt.judge.standard import Outcome, Standard
from xrt.judge.trials import Trial
from xrt.sources.subject import Tweak
from xrt.workers.stepping import Engine

# What every supported runtime can read.
_OLD_IR, _OLD_OPSET = 8, 18
_ENGINES: tuple[Engine, ...] = ("plain", "reference")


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
    for engine in _ENGINES if trial.paired else _ENGINES[:1]:
        try:
            return tap(trial.subject, feeds, None, engine), errors
        except Stopped as stop:
            errors.append(stop.message)
    return None, errors


def _stop(trial: Trial, taps: Taps, feeds: Tensors, fetch: str, switch: Switch | None = None) -> Stopped | None:
    target = trial.effective_target.in_mode(switch.mode if switch else None)
    try:
        trial.subject.run_part(target, feeds, [fetch], taps.values, Tweak(settings=switch.settings if switch else {}))
    except Stopped as stop:
        return stop
    return None


def _smallest_part(trial: Trial, stop: Stopped, given: Tensors, taps: Taps, named: Sequence[Node]) -> Part | None:
    quoted = named_nodes(taps.graph, stop.message)[:1]

    def shows(feeds: Tensors, fetch: str, _: Array) -> bool:
        again = _stop(trial, taps, feeds, fetch)
        if again is None or (again.status == "crashed") != (stop.status == "crashed"):
            return False
        # A cut can be refused for a reason of its own, or at another node, which must not be taken for the fault.
        if quoted and quoted[0] not in named_nodes(taps.graph, again.message):
            return False
        words = [set(re.findall(r"[A-Za-z]{3,}", gist(text))) for text in (again.message, stop.message)]
        return len(words[0] & words[1]) >= 0.6 * min(map(len, words))

    outputs = [name for name in trial.subject.graph.outputs if name in taps.values]
    output = next((name for name in outputs if shows(given, name, taps.values[name])), None)
    return (
        Reducer(taps, shows).locate(output, [name for node in named for name in node.outputs[:1]]) if output else None
    )


def _at_nodes(trial: Trial, case: Case, nodes: Sequence[Node], named: Sequence[Node]) -> Finding:
    stop = trial.stops[case]
    inner = [node for node in named if any(node in body.walk() for top in nodes for body in top.bodies.values())]
    nodes = [*inner[:1], *nodes]
    quoted = named_nodes(trial.subject.graph, stop.message)[:1]
    # A part lists only nodes that data flows through, and the runtime may name one that computes a shape.
    place = locate(trial, trial.subject.graph, nodes if {*quoted} <= {*nodes} else quoted)
    finding = of_run.refuses_nodes(trial.label, stop.status == "crashed", gist(stop.message), place.text)
    return place.of(finding).but(where=None)


def _with_switch(trial: Trial, case: Case, finding: Finding, taps: Taps, part: Part) -> Finding:
    switch = find_switch(trial.effective_target, (), lambda s: _stop(trial, taps, part.feeds, part.fetch, s) is None)
    if (
        switch is None
        or trial.on(trial.target.in_mode(switch.mode)).rerun(case, Tweak(settings=switch.settings)) is None
    ):
        return finding
    return finding.but(why=f"it runs with {switch.what} turned off", next=switch.advice)


def explain_refusal(outcome: Outcome, trial: Trial, case: Case, plain: Finding) -> Finding:
    """`plain` is the finding as it stands without a diagnosis."""
    outcome.session.progress(f"finding the node that stops {trial}")
    standard, stop = outcome.standard, trial.stops[case]
    if finding := _too_new(trial, case):
        return finding.but(culprit=trial.target.culprit, repro=_repro(standard, trial, case, finding, None))
    taps, errors = _taps(trial, trial.feeds(case))
    named = named_nodes(trial.subject.graph, "\n".join([stop.message, *errors]))
    part = _smallest_part(trial, stop, trial.feeds(case), taps, named) if taps else None
    nodes = part.working if part else named[:1]
    finding = _at_nodes(trial, case, nodes, named) if nodes else plain
    finding = finding.but(
        culprit=Culprit.EXPORT if _is_invalid(outcome, trial, finding) else _culprit(outcome, trial, case)
    )
    if trial.plugin and finding.culprit is Culprit.PLUGIN:
        finding = of_run.plugin_breaks_run(trial.plugin, trial.paired is not None, finding)
    elif taps and part:
        finding = _with_switch(trial, case, finding, taps, part)
    return finding.but(repro=_repro(standard, trial, case, finding, part))


def explain_unloadable(trial: Trial, case: Case, invalid: bool) -> Finding:
    """The stand-in refuses a file that has no source. With no run to cut up, only its message can say where."""
    finding = stop_finding(trial, case).but(culprit=Culprit.EXPORT if invalid else trial.target.culprit)
    nodes = named_nodes(trial.subject.graph, trial.stops[case].message)[:1]
    return locate(trial, trial.subject.graph, nodes).of(finding).but(where=None) if nodes else finding


def _stepped(trial: Trial, case: Case) -> Outputs | None:
    for engine in _ENGINES:
        with trial.subject.steps(engine=engine) as steps, contextlib.suppress(Stopped):
            return trial.run_case(steps, case)
    return None


def _is_invalid(outcome: Outcome, trial: Trial, refusal: Finding) -> bool:
    """Whether the checker rejects the same node. That a laxer runtime runs it does not make the refusal a fault."""
    rejected = {node for f in outcome.export.findings if f.kind is Kind.INVALID_GRAPH for node in f.nodes}
    return trial in outcome.file_trials and not rejected.isdisjoint(refusal.nodes)


def _culprit(outcome: Outcome, trial: Trial, case: Case) -> Culprit:
    """A file is sound if anything gives the source's values from it."""
    own, oracle = trial.target.culprit, outcome.standard.oracle_for(trial)
    if trial.plugin:
        return Culprit.PLUGIN if (trial.control or trial.on(trial.target.on_cpu())).rerun(case) is not None else own

    def right(outputs: Outputs | None) -> bool:
        unjudged = case not in oracle.reference or is_quantised(trial.subject.graph)  # whose values are judged apart
        return outputs is not None and (unjudged or oracle.agrees(case, outputs))

    invalid = any(finding.culprit is Culprit.EXPORT for finding in outcome.export.findings)
    others = [t for t in (trial.target.plain(), *runtimes_beside(outcome, trial.target)) if t != trial.target]
    if not trial.paired or any(right(trial.on(target).rerun(case)) for target in others):
        return own
    stepped = _stepped(trial, case)
    if stepped is None or invalid:
        return Culprit.EXPORT  # nothing at all can run it, or the checker rejects it too
    # If the file is wrong as well, the refusal may be of its own cause or of that one.
    return own if right(stepped) else Culprit.UNKNOWN


def _too_new(trial: Trial, case: Case) -> Finding | None:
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
            # The light model is the control: it has its sparse weights expanded, which may be all that it takes.
            runs = (Trial(trial.target, trial.source, trial.paired.over(m)).rerun(case) for m in (older, model))
            if next(runs) is not None and next(runs) is None:
                return of_run.too_new(trial.label, what, now, old, trial.target.family)
    return None


def _repro(standard: Standard, trial: Trial, case: Case, finding: Finding, part: Part | None) -> str | None:
    target, paired = trial.effective_target, trial.paired
    if part is None:
        return repro.for_calls(standard, paired, case, finding, target) if paired else None
    # The fault is that it does not run, so any result will do.
    anything = np.full(part.expected.shape, np.inf)
    if paired is None:
        return repro.for_source(standard.source, finding, target, part, anything)
    small = Excerpt(cut(paired.file.model, part.feeds, [part.fetch], {part.fetch: part.expected}), part.feeds)
    return repro.for_onnx(standard, finding, target, small, part.expected, anything, paired, case)
