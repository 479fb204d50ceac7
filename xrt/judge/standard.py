"""What targets are held to, and what they made of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from xrt.cases.casebook import Casework
from xrt.core.cases import Case
from xrt.core.report import Quantisation
from xrt.core.tensors import Array
from xrt.formats.onnx.exporting import Export
from xrt.formats.paired import Paired
from xrt.judge.accounting.account import Account
from xrt.judge.invariants import Invariant, derive, scaled
from xrt.judge.oracle import Oracle
from xrt.judge.trials import Trial, is_heavy
from xrt.judge.weights import WeightReport
from xrt.sources.subject import Subject
from xrt.workers.session import Session


@dataclass(frozen=True)
class Standard:
    """The cases, the source's outputs on them, how far those may be off, and what holds for any input."""

    source: Subject
    work: Casework
    oracle: Oracle
    invariants: Sequence[Invariant] = ()

    @classmethod
    def of(cls, source: Subject, work: Casework, invariants: Sequence[Invariant] = ()) -> Standard:
        return cls(source, work, Oracle(source, work.reference), invariants)

    @property
    def session(self) -> Session:
        return self.source.session

    def with_cases(self, reference: Mapping[Case, dict[str, Array]]) -> Standard:
        if not reference:
            return self
        work = dataclasses.replace(self.work, reference={**self.work.reference, **reference})
        return dataclasses.replace(
            self, work=work, oracle=Oracle(self.source, work.reference, random=self.oracle.random)
        )

    def with_invariants(self) -> Standard:
        """With those that the source's graph gives, beside any that the user expects."""
        source = self.source
        derived = derive(source.graph, source.inputs, source.outputs, self.work.coverage.ranked)
        return dataclasses.replace(self, invariants=[*(scaled(each, derived) for each in self.invariants), *derived])

    def without(self, random: Collection[str]) -> Standard:
        """With these outputs left out of every comparison."""
        return dataclasses.replace(self, oracle=Oracle(self.source, self.work.reference, random=random))

    def oracle_for(self, trial: Trial) -> Oracle:
        return self.oracle.in_unit(trial.unit)


@dataclass(frozen=True)
class Outcome:
    """Every target's judged results, before they are explained."""

    standard: Standard
    export: Export
    paired: Paired | None = None
    trials: Sequence[Trial] = ()
    weights: WeightReport | None = None
    account: Account | None = None
    quantisation: Quantisation | None = None

    @property
    def source(self) -> Subject:
        return self.standard.source

    @property
    def session(self) -> Session:
        return self.standard.session

    @property
    def unit(self) -> str | None:
        return self.paired.unit if self.paired else None

    @property
    def alone(self) -> bool:
        return self.paired is not None and self.paired.alone

    @property
    def is_heavy(self) -> bool:
        return is_heavy([self.paired] if self.paired else [], self.standard.work.cases)

    @property
    def file_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.paired and trial.paired is self.paired]

    @property
    def wrong(self) -> list[Trial]:
        """Those that differ on an ordinary case."""
        return [trial for trial in self.trials if trial.failing_case and not trial.soft]
