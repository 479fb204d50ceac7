"""A stand-in for the source, which a replay knows only from the record."""

from __future__ import annotations

from typing import Any, NoReturn

from xrt.cases.coverage import Coverage
from xrt.commands.replay.recording import Recording
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.report import CoverageSummary
from xrt.core.tensors import Array
from xrt.formats.paired import Paired
from xrt.graphs.layers import Layers
from xrt.sources.subject import Subject
from xrt.workers.runner import Runner
from xrt.workers.session import Session
from xrt.workers.stepping import StepOptions


def _unavailable(*_: Any, **__: Any) -> NoReturn:
    raise Stopped("absent", "the source is not available in a replay")


class RecordedSource(Subject):
    """It has the source's interface and structure, and cannot be run."""

    def __init__(self, session: Session, recording: Recording) -> None:
        self.session, self.inputs, self.outputs, self.graph = (
            session,
            recording.inputs,
            recording.outputs,
            recording.graph,
        )
        self.states, self.carry, self.ordered = recording.states, dict(recording.carry), recording.ordered
        self.layers = Layers(recording.layers, (node.name for node in self.graph.nodes if node.op != "Identity"))
        # The recorded file, if the check proved it. It then speaks for the source in float64, and for its weights.
        self.proved: Paired | None = None

    runner = reference = part = weights = _unavailable

    def _stepper(self, options: StepOptions) -> Runner:
        return (
            self.proved.file.steps(options.probe, float64=True) if self.proved and options.float64 else _unavailable()
        )

    def run_case(self, runner: Runner, case: Case, limit: float | None = None) -> dict[str, Array]:
        return self.proved.run_case(runner, case) if self.proved else _unavailable()


class RecordedCoverage(Coverage):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.graph)
        self._summary = recording.coverage

    def summary(self, layers: Layers) -> CoverageSummary:
        return self._summary
