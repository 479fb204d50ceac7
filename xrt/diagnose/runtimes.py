"""Explain a target that differs from plain kernels running the same graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.report import Culprit, DepthPoint, Finding, Kind, Severity
from xrt.core.targets import ORT_NOOPT, TRACT, Target
from xrt.core.tensors import Array, Tensors
from xrt.core.wording import listed
from xrt.diagnose import repro
from xrt.diagnose.cause import Excerpt
from xrt.diagnose.reduce import Part, Reducer
from xrt.diagnose.switches import Switch, grappler_switch, int8_switch, ort_switch
from xrt.diagnose.taps import opened, tap
from xrt.diagnose.trail import layer_near, layer_of, place, trail
from xrt.diagnose.witnesses import REFERENCE, Hearing
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.unroll import origin
from xrt.formats.onnx.walk import all_nodes
from xrt.graphs.align import Taps
from xrt.graphs.graph import Node
from xrt.judge.acquit import subject_feeds
from xrt.judge.lab import Lab
from xrt.judge.trials import Trial
from xrt.sources.subject import OnnxFile, Subject, TfModel

MAX_FAULTS = 3
_WITNESSED = "tract and ONNX's reference implementation both give the source's values from the same file"


def effective_target(trial: Trial) -> Target:
    """What `predict` comes down to, so that parts of the graph can be run the same way."""
    if trial.target.mode != "predict":
        return trial.target
    return Target("tf", "xla" if trial.setup == "predict used XLA" else "graph", trial.target.device)


class Suspect:
    """A target, and the subject that it is held against on plain kernels."""

    def __init__(self, lab: Lab, trial: Trial, subject: Subject, feeds: Tensors, **engine: str) -> None:
        self.lab, self.trial, self.subject, self.feeds, self.engine = lab, trial, subject, feeds, engine
        self.target = effective_target(trial)
        # TF32 would make every product look wrong, and hide the real fault among them.
        self.settings = {**trial.settings, **({"tf32": False} if trial.target.device or trial.plugin else {})}
        self.taps: Taps = tap(subject, feeds, lab.oracle_in(None), **engine)
        self.reducer = Reducer(self.taps, self.shows)

    def result(self, feeds: Tensors, fetches: Sequence[str], **options: Any) -> dict[str, Array]:
        with contextlib.suppress(Stopped):
            return self.subject.run_part(self.target, feeds, fetches, self.taps.values, **self.settings, **options)
        return {}

    def shows(self, feeds: Tensors, fetch: str, expected: Array) -> bool:
        actual = self.result(feeds, [fetch]).get(fetch)
        return actual is not None and self.taps.score(fetch, actual, expected) > 1

    def cured(self, part: Part, options: dict[str, Any]) -> bool:
        return (
            self.taps.score(part.fetch, self.result(part.feeds, [part.fetch], **options).get(part.fetch), part.expected)
            <= 1
        )

    def right_value(self, feeds: Tensors, fetch: str) -> Array | None:
        with self.subject.steps(**self.engine) as steps, contextlib.suppress(Stopped):
            return steps.once(feeds, [fetch])[fetch]
        return None

    def scores(self, fixed: Tensors) -> dict[str, float]:
        """Each tensor's error when all are fetched at once, which may hide a fault but never invents one."""
        graph = self.taps.graph
        names = [
            n
            for node in graph.nodes
            for n in node.outputs
            if n in graph.varying and n in self.taps.values and n not in fixed
        ]
        tapped = self.result(
            {**self.feeds, **fixed}, [name for name in names if self.taps.values[name].dtype != object]
        )
        return {name: self.taps.score(name, value) for name, value in tapped.items()}

    def parts(self) -> Iterator[Part]:
        fixed: dict[str, Array] = {}
        graph = self.taps.graph
        for _ in range(MAX_FAULTS):
            outputs = [name for name in graph.outputs if name not in fixed and name in self.taps.values]
            results = self.result({**self.feeds, **fixed}, outputs) if outputs else {}
            wrong = [name for name, value in results.items() if self.taps.score(name, value) > 1]
            if not wrong:
                return
            scores = self.scores(fixed)
            leading = {name for node in graph.ancestors(wrong, stop=fixed.keys()) for name in node.outputs}
            hints = [name for name, score in scores.items() if score > 1 and name in leading]
            # Past the first fault, bisection from the inputs would only find that one again.
            part = (
                self.reducer.locate(wrong[0], hints)
                if not fixed
                else self.reducer.smallest((hints or wrong)[0], limit=12)
            )
            if part is None:
                return
            if not fixed and not self.lab.depth:
                self._chart(scores, part)
            fixed[part.fetch] = part.expected
            yield part

    def _chart(self, scores: dict[str, float], part: Part) -> None:
        layers = {layer_of(self.lab.source, self.taps.graph.producer[name]): score for name, score in scores.items()}
        faulty = layer_of(self.lab.source, part.working[-1])
        self.lab.depth = [
            DepthPoint(layer=layer, score=score, faulty=layer == faulty) for layer, score in layers.items() if layer
        ]


def source_ops(lab: Lab, nodes: Sequence[Node]) -> list[str]:
    """The source's ops that go by the same names as these ONNX nodes."""
    names = [origin(node.name).split("PartitionedCall/")[-1].split("__")[0] for node in nodes]
    return [lab.source.graph.by_name[name].op for name in names if name in lab.source.graph.by_name]


def located(lab: Lab, trial: Trial, taps: Taps, nodes: Sequence[Node]) -> dict[str, Any]:
    """The fields of a finding that say where these nodes are."""
    layer = layer_near(lab.source, taps.graph, nodes[-1]) if trial.paired else layer_of(lab.source, nodes[-1])
    return {
        "layer": layer,
        "nodes": tuple(dict.fromkeys(origin(node.name) for node in nodes)),
        "ops": tuple(dict.fromkeys([node.op for node in nodes] + (source_ops(lab, nodes) if trial.paired else []))),
        "where": trail(lab.source, taps.graph, nodes[0], layer),
    }


def fused_ops(suspect_target: Target, file: OnnxFile, part: Excerpt) -> list[str]:
    """The ops that onnxruntime's optimiser turned these nodes into."""
    path = file.model.folder / "optimised.onnx"
    with (
        contextlib.suppress(Stopped),
        OnnxFile(file.bench, part.model).runner(suspect_target, save=str(path)) as runner,
    ):
        runner.load()
        before = {node.op for node in part.model.graph.walk()}
        return sorted({node.op_type for node in all_nodes(onnx.load(path, load_external_data=False).graph)} - before)
    return []


def runtime_faults(lab: Lab, trial: Trial, case: Case, **engine: str) -> Iterator[Finding]:
    """`engine` names other plain kernels, for when onnxruntime's own are the suspect."""
    lab.bench.progress(f"locating the fault in {trial}")
    feeds = subject_feeds(trial, case)
    suspect = Suspect(lab, trial, trial.subject, feeds, **engine)
    parts = list(suspect.parts())
    if isinstance(trial.subject, OnnxFile) and any(node.bodies for part in parts for node in part.nodes):
        inner = Suspect(lab, trial, opened(trial.subject, feeds), feeds, **engine)
        if inside := list(inner.parts()):
            suspect, parts = inner, inside
    seen = set()
    for part in parts:
        if (key := tuple(origin(node.name) for node in part.nodes)) not in seen:
            seen.add(key)
            part = suspect.reducer.shrink(part, suspect.right_value)
            if finding := _onnx_finding(suspect, part, case) if trial.paired else _tensorflow_finding(suspect, part):
                yield finding


def _base(suspect: Suspect, part: Part, culprit: Culprit, message: str, **details: Any) -> Finding:
    fields = {**located(suspect.lab, suspect.trial, suspect.taps, part.working), **details}
    return Finding(severity=Severity.ERROR, kind=Kind.MISMATCH, culprit=culprit, message=message, **fields)


def _what(suspect: Suspect, part: Part) -> str:
    layer = located(suspect.lab, suspect.trial, suspect.taps, part.working)["layer"]
    return f"{listed((node.op for node in part.working), 5)} in {place(layer, part.working)}"


def _by_switch(switch: Switch) -> dict[str, str]:
    return {"why": f"turning off {switch.what} restores agreement", "next": f"set {switch.setting}"}


def _tensorflow_finding(suspect: Suspect, part: Part) -> Finding:
    lab, trial, target, what = suspect.lab, suspect.trial, suspect.target, _what(suspect, part)
    assert isinstance(suspect.subject, TfModel)
    fused = _executed_ops(suspect, part)
    clean = None
    if trial.plugin:  # the one thing to change is the plugin
        with contextlib.suppress(Stopped):
            clean = suspect.subject.run_part(Target("tf", target.mode), part.feeds, [part.fetch], {})[part.fetch]
    if trial.plugin and (clean is None or suspect.taps.score(part.fetch, clean, part.expected) <= 1):
        message = f"The plugin {trial.plugin} corrupts TensorFlow's own answer, at {what}."
        why = "the same nodes are right in a process without the plugin" if clean is not None else None
        finding = _base(suspect, part, Culprit.PLUGIN, message, why=why, next=f"turn it off: {trial.plugin.switch}")
    elif target.mode == "xla":
        details = {
            "why": "the same nodes are right without XLA",
            "next": "set jit_compile=False, in model.compile() too",
        }
        finding = _base(suspect, part, Culprit.TENSORFLOW, f"XLA computes {what} wrongly.", **details)
    elif target.mode == "graph" and (switch := grappler_switch(lambda options: suspect.cured(part, options))):
        finding = _base(
            suspect, part, Culprit.TENSORFLOW, f"{switch.what} changes the result of {what}.", **_by_switch(switch)
        )
    else:
        device = f" on {target.device}" if target.device else ""
        why = "the same nodes are right on the CPU" if target.device else None
        finding = _base(suspect, part, Culprit.TENSORFLOW, f"TensorFlow computes {what} wrongly{device}.", why=why)
    finding = finding.model_copy(update={"ops": tuple(dict.fromkeys([*finding.ops, *fused]))})
    allowed = suspect.taps.allowed(part.fetch, part.expected)
    return finding.model_copy(update={"repro": repro.for_tensorflow(lab, finding, target, trial.plugin, part, allowed)})


def _executed_ops(suspect: Suspect, part: Part) -> list[str]:
    if suspect.target.mode != "graph":
        return []
    with suspect.trial.runner(part=True, mode="graph") as runner, contextlib.suppress(Stopped):
        return [op for op in runner.ask("executed_ops", feeds=part.feeds, fetches=[part.fetch]) if "Fused" in op]
    return []


def _saturates(suspect: Suspect, part: Part, small: Excerpt, right: Array) -> Switch | None:
    if suspect.target.device or not any(constant.dtype == "int8" for constant in small.model.graph.constants.values()):
        return None

    def cured(options: dict[str, Any]) -> bool:
        with contextlib.suppress(Stopped):
            results = suspect.subject.run_part(ORT_NOOPT, part.feeds, [part.fetch], suspect.taps.values, **options)
            return suspect.taps.score(part.fetch, results[part.fetch], right) <= 1
        return False

    return int8_switch(cured)


def _onnx_finding(suspect: Suspect, part: Part, case: Case) -> Finding | None:
    lab, target, file, what = suspect.lab, suspect.target, suspect.subject, _what(suspect, part)
    assert isinstance(file, OnnxFile)
    small = Excerpt(cut(file.model, part.feeds, [part.fetch], {part.fetch: part.expected}), part.feeds)
    hearing = Hearing(file, small.model, part.feeds, lambda a, b: suspect.taps.score(part.fetch, a, b) <= 1)
    expected, shown = part.expected, target
    if target.runtime == "ort":
        witnessed = suspect.engine.get("engine") == "reference"
        if witnessed and (hearing.ignored_attribute(TRACT) or not hearing.same(hearing.result(TRACT), expected)):
            return None  # the witnesses against onnxruntime do not hold up on these nodes
        if switch := _saturates(suspect, part, small, expected):
            message = f"onnxruntime computes {what} wrongly on this CPU."
            finding = _base(suspect, part, Culprit.ONNXRUNTIME, message, **_by_switch(switch))
        elif target.mode != "noopt" and (switch := ort_switch(lambda options: suspect.cured(part, options))):
            fused = fused_ops(target, file, small)
            into = f", which it fuses into {listed(fused)}" if fused else ""
            finding = _base(
                suspect,
                part,
                Culprit.ONNXRUNTIME,
                f"onnxruntime's{switch.what[3:]} changes the result of {what}{into}.",
                **_by_switch(switch),
            )
            finding = finding.model_copy(update={"ops": tuple(dict.fromkeys([*fused, *finding.ops]))})
        else:
            why = "the same nodes are right on the CPU provider" if target.device else None
            if witnessed:
                ignored = hearing.ignored_attribute(ORT_NOOPT)
                why = f"it ignores {ignored}" if ignored else _WITNESSED
            finding = _base(suspect, part, Culprit.ONNXRUNTIME, f"{target} computes {what} wrongly.", why=why)
    else:
        culprit, why = _between_runtimes(lab, hearing, part)
        message = (
            f"{culprit} computes {what} wrongly."
            if culprit is not Culprit.UNKNOWN
            else f"tract and onnxruntime differ on {what}."
        )
        if culprit is Culprit.EXPORT:
            message = f"{what} does not compute what the source does, though onnxruntime hides it."
        finding = _base(suspect, part, culprit, message, why=why)
        if culprit is Culprit.ONNXRUNTIME and (right := hearing.result(TRACT)) is not None:
            expected, shown = right, ORT_NOOPT
            if switch := _saturates(suspect, part, small, right):
                finding = finding.model_copy(update=_by_switch(switch))
    allowed = suspect.taps.allowed(part.fetch, expected)
    return finding.model_copy(
        update={"repro": repro.for_onnx(lab, finding, shown, small, expected, allowed, suspect.trial.paired, case)}
    )


def _between_runtimes(lab: Lab, hearing: Hearing, part: Part) -> tuple[Culprit, str | None]:
    """tract differs from onnxruntime's plain kernels. Unless the file is alone, the source sides with onnxruntime."""
    if ignored := hearing.ignored_attribute(TRACT):
        return Culprit.TRACT, f"it ignores {ignored}: deleting that makes onnxruntime give tract's values"
    if ignored := hearing.ignored_attribute(ORT_NOOPT):
        why = f"onnxruntime ignores {ignored}: deleting that makes tract give onnxruntime's values"
        return (Culprit.ONNXRUNTIME if lab.alone else Culprit.EXPORT), why
    third, theirs = hearing.result(REFERENCE), hearing.result(TRACT)
    if hearing.same(third, part.expected):
        return (
            Culprit.TRACT,
            "onnxruntime and ONNX's reference implementation agree on these nodes, given the same operands",
        )
    if theirs is not None and hearing.same(third, theirs):
        why = "ONNX's reference implementation gives tract's values for these nodes"
        return (Culprit.ONNXRUNTIME if lab.alone else Culprit.UNKNOWN), why
    return (
        (Culprit.UNKNOWN, None)
        if lab.alone
        else (Culprit.TRACT, "onnxruntime gives the source's values from the same file")
    )
