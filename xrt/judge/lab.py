"""Everything that one check has learnt so far."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from xrt.cases.casebook import Casework
from xrt.core.report import DepthPoint, Environment, Finding
from xrt.formats.onnx.exporting import Obtained
from xrt.formats.paired import Paired
from xrt.judge.invariants import Invariant
from xrt.judge.oracle import Oracle
from xrt.judge.trials import Trial
from xrt.judge.weights import WeightReport
from xrt.sources.subject import Bench, Subject


@dataclass
class Lab:
    bench: Bench
    source: Subject
    # The run folder, while it is being written.
    folder: Path
    environment: Environment
    obtained: Obtained
    work: Casework
    oracle: Oracle
    paired: Paired | None = None
    trials: list[Trial] = field(default_factory=list)
    # The type that the whole ONNX file was converted to, if the source was not: int8, float16 or bfloat16.
    unit: str | None = None
    invariants: list[Invariant] = field(default_factory=list)
    weights: WeightReport | None = None
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    properties: list[str] = field(default_factory=list)
    depth: list[DepthPoint] = field(default_factory=list)
    named_folder: Path | None = None
    _oracles: dict[str, Oracle] = field(default_factory=dict)

    @property
    def destination(self) -> Path:
        """The run folder as the user named it."""
        return self.named_folder or self.folder.parent

    @property
    def alone(self) -> bool:
        """An ONNX file with no other source, for which onnxruntime without its optimiser stands in."""
        return self.paired is not None and self.paired.file is self.source

    def oracle_in(self, unit: str | None) -> Oracle:
        if unit and unit not in self._oracles:
            self._oracles[unit] = self.oracle.in_unit(unit)
        return self._oracles[unit] if unit else self.oracle

    def oracle_for(self, trial: Trial) -> Oracle:
        return self.oracle_in(self.unit if trial.paired and not trial.plugin else None)
