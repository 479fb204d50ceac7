"""The cases of a check, and the running of each on the reference as it is added."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from xrt.cases import generate
from xrt.cases.coverage import Coverage
from xrt.cases.domains import Domain
from xrt.cases.generate import Generator, Sizes, Style
from xrt.cases.twins import Twin
from xrt.core.cases import Case, shape_text
from xrt.core.errors import Stopped
from xrt.core.tensors import Array, dtype_name, is_float, is_inexact
from xrt.core.wording import gist
from xrt.sources.subject import Subject
from xrt.workers.stepping import Stepper

# Work is counted, not timed, so that the same model always gets the same cases. The unit is one multiply-add;
# touching an element, judging an output element and starting an op cost about this many.
ELEMENT_WORK, OUTPUT_WORK, STEP_WORK = 40, 4000, 300_000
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
        self.row_work = self.fixed_work = 0.0
        # Above 1 where the first axis is no batch but, say, a signal that must be long enough.
        self.least_batch = 1

    def close(self) -> None:
        self._steps.close()

    def survey(self, case: Case) -> None:
        try:
            survey = self._steps.ask(Stepper.survey, case.feeds, [port.name for port in self._source.outputs])
        except Stopped:
            return  # coverage is then lower than the truth, which is safe
        self.work.coverage.add(survey)
        rows = max([array.shape[0] for array in case.feeds.values() if array.ndim] + [1]) if self._batched() else 1
        compared = sum(np.size(output) for output in survey["outputs"].values())
        work = survey["work"] + ELEMENT_WORK * survey["elements"] + OUTPUT_WORK * compared
        self.row_work = work * self.calls / rows
        self.fixed_work = STEP_WORK * survey["steps"] * self.calls

    def _batched(self) -> bool:
        return any(port.shape is None or port.shape[:1] == (None,) for port in self._source.inputs)

    def draw(
        self, sizes: Sizes, batch: int, style: Style, extreme: bool = False, lead: Case | None = None
    ) -> Case | None:
        """Add one generated case, unless the source rejects it. Its first row is that of `lead`, if given."""
        shapes = generate.with_batch(sizes, batch + self.least_batch - 1)
        calls = tuple(self.generator.draw(shapes, style) for _ in range(self.calls))
        for feeds, leading in zip(calls, lead.calls) if lead else ():
            for name, array in leading.items():
                if sizes[name][:1] == (None,):
                    feeds[name][:1] = array[:1]
                else:
                    feeds[name] = array
        free = [p for p in self._source.inputs if is_inexact(p.dtype) and not self.work.domains[p.name].known]
        label = style.name if free or style.special else "in range"
        sized = shape_text(max(shapes.values(), key=math.prod, default=()))
        stretched = style.stretched and any(not domain.known for domain in self.work.domains.values())
        return self.add(Case(f"{next(self.numbers)}: {label} {sized}", calls, extreme=extreme, stretched=stretched))

    def explore(self, sizes: Sizes, batch: int, style: Style) -> Case | None:
        """Draw a case, and count what it reaches."""
        if case := self.draw(sizes, batch, style):
            self.survey(case)
        return case

    def add(self, case: Case) -> Case | None:
        try:
            outputs = self._source.run_case(self.reference, case, GUESS_SECONDS)
        except Stopped as stop:
            self.work.cut_short |= stop.blameless
            if stop.status == "timeout" and (
                self._source.session.options.timeout <= GUESS_SECONDS or self.work.rejection == "timeout"
            ):
                raise
            self.work.rejection = "timeout" if stop.status == "timeout" else self.work.rejection or gist(stop.message)
            return None
        if self._left_the_domain(case, float_outputs(outputs)):
            case = dataclasses.replace(case, extreme=True)
        self.work.reference[case] = outputs
        return case

    def _left_the_domain(self, case: Case, floats: list[Array]) -> bool:
        """NaN says so. Minus infinity is an ordinary masked logit, unless only a guessed scale brings it on."""
        if any(np.isnan(array).any() or np.isposinf(array).any() for array in floats):
            return True
        if not case.stretched or not any(np.isneginf(array).any() for array in floats):
            return False
        first = next(iter(self.work.reference.values()), {})
        return not any(np.isneginf(array).any() for array in float_outputs(first))


def float_outputs(outputs: Mapping[str, Array]) -> list[Array]:
    return [array for array in outputs.values() if is_float(dtype_name(array))]
