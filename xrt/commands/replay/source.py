"""A stand-in for the source, which a replay knows only from the record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from xrt.cases.coverage import Coverage
from xrt.commands.replay.recording import Recording
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.report import CoverageSummary
from xrt.core.tensors import Array
from xrt.formats.paired import Paired
from xrt.graphs.layers import Layers
from xrt.sources.subject import Bench, Subject
from xrt.workers.runner import Runner


def _unavailable(*_: Any, **__: Any) -> NoReturn:
    raise Stopped("absent", "the source is not available in a replay")


class RecordedSource(Subject):
    """It has the source's interface and structure, and cannot be run."""

    def __init__(self, bench: Bench, recording: Recording) -> None:
        super().__init__(bench)
        self.inputs, self.outputs, self.graph = recording.inputs, recording.outputs, recording.graph
        self.states, self.carry = recording.states, dict(recording.carry)
        self.layers = Layers(recording.layers, (node.name for node in self.graph.nodes if node.op != "Identity"))
        # The recorded file, if the check proved it. It then speaks for the source in float64.
        self.proved: Paired | None = None

    runner = reference = run_part = _unavailable

    def steps(self, **options: Any) -> Runner:
        return self.proved.file.steps(**options) if self.proved and options.get("float64") else _unavailable()

    def run_case(self, runner: Runner, case: Case, limit: float | None = None) -> dict[str, Array]:
        return self.proved.run_case(runner, case) if self.proved else _unavailable()

    def weights(self, names: Sequence[str]) -> dict[str, Array]:
        _unavailable()


class RecordedCoverage(Coverage):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.graph)
        self._summary = recording.coverage

    def summary(self, layers: Layers) -> CoverageSummary:
        return self._summary
