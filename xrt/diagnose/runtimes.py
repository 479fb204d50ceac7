"""Explain a target that differs from plain kernels running the same graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from xrt.core import targets
from xrt.core.cases import Case
from xrt.core.extension import Switch
from xrt.core.findings import Notes, of_file, of_run
from xrt.core.report import Culprit, Finding, Kind
from xrt.core.targets import Target
from xrt.core.tensors import largest
from xrt.diagnose import cure, repro
from xrt.diagnose.excerpt import Excerpt
from xrt.diagnose.reduce import Part
from xrt.diagnose.suspect import Suspect
from xrt.diagnose.taps import opened
from xrt.diagnose.trail import Place, locate
from xrt.diagnose.witnesses import REFERENCE, Hearing, Ruling, name_of
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.unroll import origin
from xrt.judge.standard import Outcome, Standard
from xrt.judge.trials import Trial
from xrt.sources.subject import AS_IS, OnnxFile, Tweak
from xrt.workers.stepping import Engine


def runtime_faults(outcome: Outcome, trial: Trial, case: Case, engine: Engine = "plain") -> Iterator[Notes]:
    """`engine` names other kernels, for when the plain ones are the suspect's own."""
    outcome.session.progress(f"locating the fault in {trial}")
    standard, subject, feeds = outcome.standard, trial.subject, trial.feeds(case)
    suspect = Suspect(standard, trial, subject, feeds, engine)
    parts = list(suspect.parts())
    if isinstance(subject, OnnxFile) and any(node.bodies for part in parts for node in part.nodes):
        inner = Suspect(standard, trial, opened(subject, feeds), feeds, engine)
        if inside := list(inner.parts()):
            suspect, parts = inner, inside
    seen = set()
    for part in parts:
        # A value that a narrower type cannot hold spoils each node of a layer that it passes through.
        layer = trial.target.traits.unit and locate(trial, suspect.taps.graph, part.working).layer
        if (key := layer or tuple(origin(node.name) for node in part.nodes)) not in seen:
            seen.add(key)
            part = suspect.reducer.shrink(part, suspect.right_value)
            yield Notes([(_of_onnx if trial.paired else _of_source)(outcome, suspect, part, case)])
    yield suspect.notes()


def _by_switch(
    standard: Standard, suspect: Suspect, finding: Finding, switch: Switch, target: Target, case: Case
) -> Finding:
    trial = suspect.trial.on(target)
    found = cure.by_loading(standard, trial, case, switch.mode, Tweak(suspect.tf32, switch.settings))
    return found.stated(finding, f"turning off {switch.what}").but(next=switch.advice)


def _beyond(suspect: Suspect, part: Part, unit: str) -> float | None:
    """A value that overflows in the narrower type, or a lone constant, such as an epsilon, that vanishes in it."""
    graph, least, most = suspect.taps.graph, float(np.finfo(unit).smallest_subnormal), float(np.finfo(unit).max)
    names = [name for node in part.nodes for name in (*node.inputs, *node.outputs)]
    values = [suspect.taps.values.get(name, graph.value(name)) for name in names]
    sizes = [(largest(value), value.size) for value in values if value is not None and value.dtype.kind == "f"]
    beyond = [top for top, size in sizes if top > most or (size == 1 and 0 < top < least)]
    return next(iter(beyond), None)


def _by_itself(standard: Standard, suspect: Suspect, part: Part, place: Place, case: Case) -> Finding | None:
    """A runtime that is right on the same nodes once one thing is changed has convicted itself."""
    target, runtime = suspect.target, suspect.target.runtime
    if suspect.trial.plugin and not suspect.trial.paired and suspect.is_right(part, target.on_cpu(), AS_IS):
        return place.of(of_run.plugin_corrupts_nodes(suspect.trial.plugin, place.text), suspect.fused(part))
    if (unit := target.traits.unit) and (value := _beyond(suspect, part, unit)) is not None:
        return place.of(of_run.out_of_range(target.label, place.text, unit, value))
    if switch := suspect.switch(part, target):
        fused = suspect.fused(part)
        named = fused if suspect.trial.paired else []
        finding = of_run.wrong_optimisation(switch.what, place.text, target.culprit, named, switch.says)
        finding = finding.but(kind=Kind.PRECISION) if switch.lossy else finding
        return place.of(_by_switch(standard, suspect, finding, switch, target, case), fused)
    if target != target.plain() and suspect.is_right(part, target.plain(), AS_IS):
        if target.reads_onnx:
            finding = of_run.wrong_kernel(target.label, place.text, target.culprit)
        else:
            finding = of_run.wrong_kernel(runtime.title, place.text, target.culprit, target.device)
        how = "with no optimiser" if target.traits.implied else f"in plain {runtime.name}"
        why = f"the same nodes are right {'on the CPU' if target.device else how}"
        return place.of(finding.but(why=why), suspect.fused(part))
    return None


def _of_source(outcome: Outcome, suspect: Suspect, part: Part, case: Case) -> Finding:
    target, place = suspect.target, locate(suspect.trial, suspect.taps.graph, part.working)
    # Only TensorFlow has been near these nodes, and with a plugin it is unknown which of the two is wrong.
    culprit = Culprit.UNKNOWN if suspect.trial.plugin else target.culprit
    finding = _by_itself(outcome.standard, suspect, part, place, case) or place.of(
        of_run.wrong_kernel(target.runtime.title, place.text, culprit, target.device)
    )
    allowed = suspect.taps.allowed(part.fetch, part.expected)
    return finding.but(repro=repro.for_source(outcome.source, finding, target, part, allowed))


def _of_onnx(outcome: Outcome, suspect: Suspect, part: Part, case: Case) -> Finding:
    file, paired, shown = suspect.subject, suspect.trial.paired, suspect.target
    assert isinstance(file, OnnxFile) and paired
    place = locate(suspect.trial, suspect.taps.graph, part.working)
    small = Excerpt(cut(file.model, part.feeds, [part.fetch], {part.fetch: part.expected}), part.feeds)
    finding = _by_itself(outcome.standard, suspect, part, place, case)
    if finding is None:
        hearing = Hearing(
            outcome, file.over(small.model), part.feeds, lambda a, b: suspect.taps.score(part.fetch, a, b) <= 1
        )
        holder = (
            REFERENCE if suspect.engine != "plain" and shown.family == targets.stand_in().family else targets.stand_in()
        )
        ruling = hearing.rule(shown, holder, sourced=not outcome.alone)
        finding = place.of(_ruled(outcome, ruling, shown, holder, place))
        if holder and ruling.wrong == holder and (right := hearing.result(shown)) is not None:
            shown, part = holder, dataclasses.replace(part, expected=right)
            if switch := suspect.switch(part, holder):
                finding = finding.but(why=f"turning off {switch.what} mends these nodes", next=switch.advice)
    allowed = suspect.taps.allowed(part.fetch, part.expected)
    return finding.but(
        repro=repro.for_onnx(outcome.standard, finding, shown, small, part.expected, allowed, paired, case)
    )


def _ruled(outcome: Outcome, ruling: Ruling, suspect: Target, holder: Target | None, place: Place) -> Finding:
    if ruling.wrong:
        name = name_of(ruling.wrong) if ruling.wrong == holder else suspect.label
        return of_run.wrong_kernel(name, place.text, ruling.culprit).but(why=ruling.why)
    if ruling.culprit is Culprit.EXPORT:
        return of_file.hidden_by_runtime(place.text, name_of(holder)).but(why=ruling.why)
    if holder and holder.family == suspect.family:  # one of the two is wrong, and they have one maker
        versions = outcome.session.environment.versions
        installed = next((versions[name] for name in holder.runtime.packages if name in versions), "here")
        return of_run.releases_differ(name_of(suspect), installed, place.text, suspect.culprit)
    return of_run.runtimes_differ(name_of(suspect), name_of(holder), place.text).but(why=ruling.why)
