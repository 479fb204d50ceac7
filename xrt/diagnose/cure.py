"""Put a cure to the whole model, on every case and on new ones, before anything is said to restore agreement."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from xrt.core import targets
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.findings import with_evidence
from xrt.core.report import Finding
from xrt.core.tensors import Array, dtype_name, is_float
from xrt.formats.paired import Paired
from xrt.judge.oracle import Oracle, Outputs, plainest_first
from xrt.judge.standard import Standard
from xrt.judge.trials import Trial
from xrt.sources.subject import AS_IS, Tweak
from xrt.workers.runner import Runner
from xrt.workers.stepping import Engine

NEW_CASES = 2


@dataclass(frozen=True)
class Cure:
    """`fails_on` names a case on which the model still differs, or stops."""

    fails_on: str | None
    # The mended file, in the run folder.
    file: str | None = None

    @property
    def whole(self) -> bool:
        return self.fails_on is None

    def stated(self, finding: Finding, remedy: str) -> Finding:
        """`remedy` was seen to mend the finding's nodes, on the case that shows it."""
        partly = f"{remedy} mends these nodes on one case, but the whole model still differs on case {self.fails_on}"
        why = f"{remedy} restores agreement" if self.whole else partly
        return with_evidence(finding, cure={"whole": self.whole, "file": self.file}).but(why=why)


def _new_cases(standard: Standard, cases: list[Case]) -> Iterator[tuple[Case, dict[str, Array]]]:
    """The largest and smallest case with their values shuffled, if the source accepts them."""
    rng, source = np.random.default_rng(standard.session.options.seed), standard.source
    by_size = sorted(cases, key=lambda case: case.size)
    for case in [by_size[-1], by_size[0]][:NEW_CASES]:
        calls = [
            {n: rng.permutation(np.ravel(a)).reshape(np.shape(a)) for n, a in feeds.items()} for feeds in case.calls
        ]
        new = Case(f"{case.name}, shuffled", tuple(calls))
        with contextlib.suppress(Stopped), source.reference() as runner:
            outputs = source.run_case(runner, new)
            if all(np.isfinite(array).all() for array in outputs.values() if is_float(dtype_name(array))):
                yield new, outputs


def _first_failure(oracle: Oracle, cases: list[Case], run: Callable[[Case], Outputs]) -> str | None:
    results = {}
    for case in cases:
        try:
            results[case] = run(case)
        except Stopped:
            return case.name
    return next((case.name for case in oracle.judge([results])[0].failed), None)


def verify(standard: Standard, trial: Trial, shown_by: Case, run: Callable[[Case], Outputs]) -> Cure:
    """`run` gives the outputs of the trial's model with the cure made."""
    standard.session.progress("testing the cure on every case")
    oracle = standard.oracle_for(trial)
    cases = [c for c in plainest_first(oracle.reference) if c is shown_by or not c.extreme]
    cases = [case for case in cases if not trial.paired or trial.paired.accepts(case)]
    if failure := _first_failure(oracle, cases, run):
        return Cure(failure)
    new: Mapping[Case, Outputs] = dict(_new_cases(standard, cases))
    return Cure(_first_failure(Oracle(standard.source, new, oracle.unit, oracle.random), list(new), run))


def by_loading(standard: Standard, trial: Trial, shown_by: Case, mode: str | None, tweak: Tweak = AS_IS) -> Cure:
    """The cure is a way of loading the same model."""
    with trial.subject.runner(trial.target.in_mode(mode), tweak) as runner:
        return verify(standard, trial, shown_by, lambda case: trial.run_case(runner, case))


def plain_runner(paired: Paired, engine: Engine) -> Runner:
    return paired.file.reference() if engine == "plain" else paired.file.steps(engine=engine)


def by_editing(standard: Standard, edited: Paired, shown_by: Case, engine: Engine) -> Cure:
    """The cure is another file, or another pairing, on plain kernels."""
    trial = Trial(targets.stand_in(), standard.source, edited)
    with plain_runner(edited, engine) as runner:
        return verify(standard, trial, shown_by, lambda case: edited.run_case(runner, case))
