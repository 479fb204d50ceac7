"""Find the parts of a graph on which a target differs from plain kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from xrt.core.errors import Stopped
from xrt.core.extension import Switch
from xrt.core.findings import Notes
from xrt.core.report import DepthPoint
from xrt.core.targets import Target
from xrt.core.tensors import Array, Tensors
from xrt.core.wording import gist
from xrt.diagnose.reduce import Part, Reducer
from xrt.diagnose.switches import find_switch
from xrt.diagnose.taps import tap
from xrt.diagnose.trail import layer_of
from xrt.judge.standard import Standard
from xrt.judge.trials import Trial
from xrt.sources.subject import Subject, Tweak
from xrt.workers.adapters import Loaded
from xrt.workers.stepping import Engine

MAX_FAULTS = 3


class Suspect:
    """A target, and the subject that it is held against on plain kernels."""

    def __init__(self, standard: Standard, trial: Trial, subject: Subject, feeds: Tensors, engine: Engine) -> None:
        self.trial, self.subject, self.feeds, self.engine = trial, subject, feeds, engine
        self.target = trial.effective_target
        # TF32 would make every product look wrong, and hide the real fault among them.
        self.tf32 = not (trial.target.device or trial.plugin)
        self.taps = tap(subject, feeds, standard.oracle.in_unit(trial.target.traits.unit), engine)
        self.reducer = Reducer(self.taps, self._shows)
        self._crash: str | None = None
        self._depth: list[DepthPoint] = []

    def notes(self) -> Notes:
        """What the search saw beside the faults."""
        unchecked = [
            f"{self.trial} crashed on a part of the graph, so its fault may be smaller than shown: {self._crash}."
        ]
        return Notes(unchecked=unchecked * bool(self._crash), depth=self._depth, cut_short=bool(self._crash))

    def _result(self, feeds: Tensors, fetches: Sequence[str], target: Target, tweak: Tweak) -> dict[str, Array]:
        try:
            return self.subject.run_part(target, feeds, fetches, self.taps.values, tweak)
        except Stopped as stop:
            self._crash = gist(stop.message) if stop.status == "crashed" else self._crash
            return {}

    def result(self, feeds: Tensors, fetches: Sequence[str]) -> dict[str, Array]:
        return self._result(feeds, fetches, self.target, Tweak(self.tf32))

    def _shows(self, feeds: Tensors, fetch: str, expected: Array) -> bool:
        actual = self.result(feeds, [fetch]).get(fetch)
        return actual is not None and self.taps.score(fetch, actual, expected) > 1

    def is_right(self, part: Part, target: Target, tweak: Tweak) -> bool | None:
        """None if it does not run."""
        actual = self._result(part.feeds, [part.fetch], target, tweak).get(part.fetch)
        return None if actual is None else self.taps.score(part.fetch, actual, part.expected) <= 1

    def switch(self, part: Part, target: Target) -> Switch | None:
        def cured(switch: Switch) -> bool:
            return bool(self.is_right(part, target.in_mode(switch.mode), Tweak(self.tf32, switch.settings)))

        graph = self.taps.graph
        read = {name for node in graph.ancestors([part.fetch], stop=part.feeds.keys()) for name in node.inputs}
        return find_switch(target, {graph.constants[name].dtype for name in read & graph.constants.keys()}, cured)

    def fused(self, part: Part) -> list[str]:
        runner = self.subject.part(self.target, part.feeds, [part.fetch], self.taps.values, Tweak(self.tf32))
        with runner, contextlib.suppress(Stopped):
            return runner.ask(Loaded.fused, part.feeds)
        return []

    def right_value(self, feeds: Tensors, fetch: str) -> Array | None:
        with self.subject.steps(engine=self.engine) as steps, contextlib.suppress(Stopped):
            return steps.once(feeds, [fetch])[fetch]
        return None

    def _scores(self, names: Sequence[str], fixed: Tensors) -> dict[str, float]:
        values = self.taps.values
        names = [name for name in names if name in values and name not in fixed]
        results = self.result({**self.feeds, **fixed}, names) if names else {}
        return {name: self.taps.score(name, value) for name, value in results.items()}

    def _inner(self) -> list[str]:
        """Fetching all of these at once may hide a fault, but never invents one."""
        graph, values = self.taps.graph, self.taps.values
        names = [name for node in graph.nodes for name in node.outputs if name in graph.varying]
        return [name for name in names if name in values and values[name].dtype != object]

    def parts(self) -> Iterator[Part]:
        fixed: dict[str, Array] = {}
        graph = self.taps.graph
        for _ in range(MAX_FAULTS):
            if not (wrong := [name for name, score in self._scores(graph.outputs, fixed).items() if score > 1]):
                return
            scores = self._scores(self._inner(), fixed)
            leading = {name for node in graph.ancestors(wrong, stop=fixed.keys()) for name in node.outputs}
            hints = [name for name, score in scores.items() if score > 1 and name in leading]
            # Past the first fault, bisection from the inputs would only find that one again.
            part = (
                self.reducer.smallest((hints or wrong)[0], limit=12) if fixed else self.reducer.locate(wrong[0], hints)
            )
            if part is None:
                return
            self._depth = self._depth or self._chart(scores, part)
            fixed[part.fetch] = part.expected
            yield part

    def _chart(self, scores: dict[str, float], part: Part) -> list[DepthPoint]:
        source = self.trial.source
        layers = {layer_of(source, self.taps.graph.producer[name]): score for name, score in scores.items()}
        faulty = layer_of(source, part.working[-1])
        return [
            DepthPoint(layer=layer, score=score, faulty=layer == faulty) for layer, score in layers.items() if layer
        ]
