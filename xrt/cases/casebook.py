"""The cases of a check, and the running of each on the reference as it is added."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xrt.cases import generate
from xrt.cases.coverage import Coverage
from xrt.cases.domains import Domain
from xrt.cases.generate import Generator, Sizes, Style
from xrt.cases.twins import Twin
from xrt.core import spill
from xrt.core.cases import Case, shape_text
from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors, dtype_name, is_finite, is_float, is_inexact
from xrt.core.wording import gist
from xrt.sources.subject import Subject
from xrt.workers import memory
from xrt.workers.observe import STEP_WORK
from xrt.workers.requests import call
from xrt.workers.stepping import Stepper

# Judging an output element costs about this many multiply-adds.
OUTPUT_WORK = 4000
STATE_CALLS = 3
# A guessed input can send a loop round for ever. It is given up on long before --timeout.
GUESS_SECONDS = 60.0


@dataclass
class Casework:
    """`companions` ran on the reference alone, to show that the outputs depend on the inputs."""

    coverage: Coverage
    domains: dict[str, Domain] = field(default_factory=dict)
    reference: dict[Case, dict[str, Array]] = field(default_factory=dict)
    companions: list[dict[str, Array]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    twins: list[Twin] = field(default_factory=list)
    rejection: str | None = None
    # A generated case was dropped for a time-out or a kill.
    cut_short: bool = False
    # From --labels, for the rows of the user's cases.
    labels: Array | None = None

    @property
    def cases(self) -> list[Case]:
        return list(self.reference)


class Casebook:
    """Adds cases to `work`, and learns from them what one row costs."""

    def __init__(self, source: Subject, work: Casework, first_number: int) -> None:
        self._source, self.work = source, work
        self.generator = Generator(source.inputs, work.domains, source.session.options.seed)
        self.reference, self._steps = source.reference(), source.steps()
        self.calls = STATE_CALLS if source.states or source.session.options.state else 1
        self.numbers = itertools.count(first_number)
        self.row_work = self.fixed_work = self.spent = 0.0
        # Above 1 where the first axis is no batch but, say, a signal that must be long enough.
        self.least_batch = 1
        self.most_rows = sys.maxsize

    def limit_rows(self, most: int) -> None:
        self.most_rows = most
        if most == 1 and self._batched():
            self.work.notes.append("Generated batches were kept to one row, so that they fit in this machine's memory.")

    def close(self) -> None:
        self._steps.close()
        self._steps.worker.notify(call(memory.give_back))

    def look(self, feeds: Tensors) -> dict[str, Any] | None:
        """What each op sees on these inputs, if the source can be stepped through."""
        try:
            return self._steps.ask(Stepper.survey, feeds, [port.name for port in self._source.outputs])
        except Stopped:
            return None

    def tensors(self, feeds: Tensors, names: Sequence[str]) -> dict[str, Array]:
        return self._steps.once(feeds, names)

    def survey(self, case: Case) -> None:
        if survey := self.look(case.feeds):  # without one, coverage is lower than the truth, which is safe
            self.record(case, survey)

    def record(self, case: Case, survey: Mapping[str, Any]) -> None:
        self.work.coverage.add(survey)
        rows = max([array.shape[0] for array in case.feeds.values() if array.ndim] + [1]) if self._batched() else 1
        compared = sum(np.size(output) for output in survey["outputs"].values())
        self.row_work = (sum(survey["work"].values()) + OUTPUT_WORK * compared) * self.calls / rows
        self.fixed_work = STEP_WORK * sum(survey["steps"].values()) * self.calls
        self.spent += self.fixed_work + rows * self.row_work

    def _batched(self) -> bool:
        return any(port.shape is None or port.shape[:1] == (None,) for port in self._source.inputs)

    def draw(
        self, sizes: Sizes, batch: int, style: Style, extreme: bool = False, lead: Case | None = None
    ) -> Case | None:
        """Add one generated case, unless the source rejects it. Its first row is that of `lead`, if given."""
        shapes = generate.with_batch(sizes, min(batch, self.most_rows) + self.least_batch - 1)
        calls = tuple(self.generator.draw(shapes, style) for _ in range(self.calls))
        for feeds, leading in zip(calls, lead.calls) if lead else ():
            for name, array in leading.items():
                if sizes[name][:1] == (None,):
                    feeds[name][:1] = array[:1]
                else:
                    feeds[name] = array
        calls = tuple({name: spill.kept(array) for name, array in feeds.items()} for feeds in calls)
        free = [p for p in self._source.inputs if is_inexact(p.dtype) and not self.work.domains[p.name].known]
        label = style.name if free or style.special else "random values in range"
        sized = shape_text(max(shapes.values(), key=math.prod, default=()))
        stretched = style.stretched and any(not domain.known for domain in self.work.domains.values())
        return self.add(
            Case(f"{next(self.numbers)}: {label}, shape {sized}", calls, extreme=extreme, stretched=stretched)
        )

    def explore(self, sizes: Sizes, batch: int, style: Style) -> Case | None:
        """Draw a case, and count what it reaches."""
        if case := self.draw(sizes, batch, style):
            self.survey(case)
        return case

    def answer(self, case: Case) -> dict[str, Array] | None:
        """The reference's outputs, unless it rejects the case."""
        try:
            return self._source.run_case(self.reference, case, GUESS_SECONDS)
        except Stopped as stop:
            self.work.cut_short |= stop.blameless
            if stop.status == "timeout" and (
                self._source.session.options.timeout <= GUESS_SECONDS or self.work.rejection == "timeout"
            ):
                raise
            self.work.rejection = "timeout" if stop.status == "timeout" else self.work.rejection or gist(stop.message)
            return None

    def add(self, case: Case) -> Case | None:
        if (outputs := self.answer(case)) is None:
            return None
        if self._left_the_domain(case, float_outputs(outputs)):
            case = dataclasses.replace(case, extreme=True)
        self.work.reference[case] = outputs
        return case

    def _left_the_domain(self, case: Case, floats: list[Array]) -> bool:
        """NaN says so. Minus infinity is an ordinary masked logit, unless only a guessed scale brings it on."""
        floats = [array for array in floats if not is_finite(array)]
        if any(np.isnan(array).any() or np.isposinf(array).any() for array in floats):
            return True
        if not case.stretched or not any(np.isneginf(array).any() for array in floats):
            return False
        first = next(iter(self.work.reference.values()), {})
        return not any(np.isneginf(array).any() for array in float_outputs(first))


def float_outputs(outputs: Mapping[str, Array]) -> list[Array]:
    return [array for array in outputs.values() if is_float(dtype_name(array))]
