"""Run every case on every target."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field

from xrt.core.cases import Case
from xrt.core.errors import Stopped, WorkerBug
from xrt.core.extension import Placed, Setup, Timing
from xrt.core.installation import Plugin
from xrt.core.targets import Target
from xrt.core.tensors import Array
from xrt.formats.paired import Paired
from xrt.judge.compare import Deviation
from xrt.judge.oracle import Judgement, plainest_first
from xrt.sources.subject import AS_IS, Subject, Tweak
from xrt.workers import memory
from xrt.workers.adapters import Loaded
from xrt.workers.launch import Worker
from xrt.workers.requests import call
from xrt.workers.runner import Runner
from xrt.workers.threads import threads

# A runtime that dies twice will die again, and each restart costs a load.
MAX_CRASHES = 2
TIMED_SECONDS = 1.0
# More runtimes at once than cores would only hold more memory. With two, one that hangs stops no other.
AT_ONCE = max(2, os.cpu_count() or 1)
REFUSALS = ("cannot-run", "crashed")


@dataclass(frozen=True, eq=False)
class Trial:
    """One target, and what it made of each case. ONNX targets run `paired`; TensorFlow's run the source."""

    target: Target
    source: Subject
    paired: Paired | None = None
    # Whether the user named it. One that xrt added and that does not apply is only listed as unchecked.
    asked: bool = True
    # For an export made under a plugin: the plugin, and the same export made without it.
    exported_under: Plugin | None = None
    control: Trial | None = None
    outputs: Mapping[Case, dict[str, Array]] = field(default_factory=dict)
    stops: Mapping[Case, Stopped] = field(default_factory=dict)
    setup: Setup = field(default_factory=Setup)
    placement: Placed | None = None
    judgement: Judgement = field(default_factory=Judgement)
    # Its differences were let pass as rounding.
    excused: bool = False
    # It differs only on extreme cases, which is a warning.
    soft: bool = False
    seconds: float = 0.0
    timing: Timing | None = None
    # The name in the run folder of the file that its mode made.
    file: str | None = None

    def __str__(self) -> str:
        if self.plugin is None or self.target.device:
            return str(self.target)
        return f"{'export' if self.paired else self.target}+{self.plugin.library}"

    @property
    def label(self) -> str:
        """Its name without a version, for a sentence that may hold for several."""
        return self.target.label if self.target.versions else str(self)

    @property
    def unit(self) -> str | None:
        """The coarser type that it is judged in."""
        return self.target.traits.unit or (self.paired.unit if self.paired else None)

    @property
    def plugin(self) -> Plugin | None:
        return self.exported_under or next(iter(self.target.env.plugins), None)

    @property
    def subject(self) -> Subject:
        return self.paired.file if self.paired else self.source

    @property
    def effective_target(self) -> Target:
        """What its mode came down to, so that parts of the graph can be run the same way."""
        return self.target.in_mode(self.setup.mode)

    @property
    def failing_case(self) -> Case | None:
        """The plainest case on which it is known to be wrong."""
        return next(iter(plainest_first(self.judgement.failed)), None) if not self.excused else None

    @property
    def stopping_case(self) -> Case | None:
        """The plainest case that it refused or died on."""
        return next(iter(plainest_first(case for case, stop in self.stops.items() if stop.status in REFUSALS)), None)

    def worst(self, case: Case) -> tuple[str, Deviation]:
        return max(self.judgement.deviations[case].items(), key=lambda item: item[1].score)

    def feeds(self, case: Case) -> dict[str, Array]:
        """The first call's inputs, as its own graph names them."""
        return self.paired.feeds(case.feeds) if self.paired else self.source.first_feeds(case)

    def on(self, target: Target) -> Trial:
        """The same graph on another target, not yet run."""
        return Trial(target, self.source, self.paired)

    def run_case(self, runner: Runner, case: Case) -> dict[str, Array]:
        return (self.paired or self.source).run_case(runner, case)

    def rerun(self, case: Case, tweak: Tweak = AS_IS) -> dict[str, Array] | None:
        """The outputs with something changed, or None if it then does not run."""
        with self.subject.runner(self.target, tweak) as runner, contextlib.suppress(Stopped):
            return self.run_case(runner, case)
        return None

    def run(self, cases: Sequence[Case], tweak: Tweak = AS_IS) -> Trial:
        cases = [case for case in cases if not self.paired or self.paired.accepts(case)] or cases[:1]
        if self.target.missing:
            return dataclasses.replace(self, stops={cases[0]: Stopped("absent", self.target.missing)})
        self.source.session.progress(f"running {self}")
        with self.subject.runner(self.target, tweak) as runner:
            began = time.monotonic()
            outputs, stops = self._run_each(runner, cases)
            done = dataclasses.replace(self, outputs=outputs, stops=stops, seconds=time.monotonic() - began)
            if not outputs or any(stop.status != "empty" for stop in stops.values()):
                return done
            placement = runner.ask(Loaded.placement) if self.target.device else None
            done = dataclasses.replace(done, setup=runner.ask(Loaded.setup), placement=placement)
            return done._kept(runner)._timed(runner, 0) if self.paired else done

    def _kept(self, runner: Runner) -> Trial:
        """One that is planned for each shape keeps the file for the first case's."""
        suffix, staging = self.target.traits.file, self.source.session.staging
        if not suffix or self.target.scanned or not self.paired or self.paired.file.path.parent != staging:
            return self
        name = "-".join(filter(None, ["model", self.target.version])) + suffix
        if self.setup.fixed_shapes:
            self.run_case(runner, next(iter(self.outputs)))
        runner.ask(Loaded.keep, str(staging / name))
        return dataclasses.replace(self, file=name)

    def _timed(self, runner: Runner, seconds: float) -> Trial:
        return dataclasses.replace(
            self, timing=runner.ask(Loaded.timing, self.feeds(next(iter(self.outputs))), seconds)
        )

    def timed_alone(self) -> Trial:
        """Loaded anew, as the warm one may have shared the machine."""
        if not self.timing:
            return self
        with self.subject.runner(self.target) as runner:
            runner.close()
            return self._timed(runner, TIMED_SECONDS)

    def _run_each(
        self, runner: Runner, cases: Sequence[Case]
    ) -> tuple[dict[Case, dict[str, Array]], dict[Case, Stopped]]:
        outputs: dict[Case, dict[str, Array]] = {}
        stops: dict[Case, Stopped] = {}
        for case in cases:
            try:
                runner.load()
            except Stopped as stop:
                return outputs, {**stops, case: stop}
            try:
                outputs[case] = self.run_case(runner, case)
            except Stopped as stop:
                stops[case] = stop
                statuses = [each.status for each in stops.values() if each.status != "empty"]
                hopeless = statuses.count("crashed") >= MAX_CRASHES or (not outputs and len(statuses) > MAX_CRASHES)
                if hopeless or stop.status not in (*REFUSALS, "empty"):
                    break
        return outputs, stops


@contextlib.contextmanager
def loading_meanwhile(file: Subject, targets: Sequence[Target]) -> Iterator[None]:
    """Have the runtimes load the file while the block runs. One that cannot says so later, in its trial."""

    def load() -> None:
        for runner in runners:
            with contextlib.suppress(Stopped, OSError, WorkerBug):
                runner.ask(Loaded.prepare)
                runner.worker.notify(call(memory.give_back))

    runners = [file.runner(target) for target in targets[: AT_ONCE - 1]]  # TensorFlow is at work too
    for runner in runners:
        file.session.runners.keep_warm(runner)
    (thread := threading.Thread(target=load, daemon=True)).start()
    yield
    thread.join()


def _in_turn(worker: Worker, trials: Sequence[Trial], cases: Sequence[Case], heavy: bool) -> dict[Trial, Trial]:
    if heavy and trials[0].paired:
        trials[0].source.set_aside()
    done = {trial: trial.run(cases) for trial in trials}
    if trials[0].target.scanned or (heavy and trials[0].paired):  # they must not all hold the model
        worker.stop()
    worker.notify(call(memory.give_back))
    return done


def is_heavy(files: Sequence[Paired], cases: Sequence[Case]) -> bool:
    """Whether work on these must take turns, to fit in memory."""
    large = any(case.size > memory.HEAVY_CASE_ELEMENTS for case in cases)
    return large or any(paired.file.is_heavy for paired in files)


def run_trials(
    trials: Sequence[Trial], cases: Sequence[Case], meanwhile: Callable[[Sequence[Trial]], None] = lambda _: None
) -> list[Trial]:
    """Each worker takes its own trials in turn. `meanwhile` is given those that finish while others still run."""
    if not trials:
        return []
    by_worker, done = defaultdict(list), {}
    for trial in trials:
        by_worker[trial.subject.runner(trial.target).worker].append(trial)
    heavy = is_heavy([trial.paired for trial in trials if trial.paired], cases)
    with threads(trials[0].source.session.workers, 1 if heavy else AT_ONCE) as pool:
        running = [pool.submit(_in_turn, worker, own, cases, heavy) for worker, own in by_worker.items()]
        for future in as_completed(running):
            done.update(future.result())
            if not heavy and not all(other.done() for other in running):
                meanwhile(list(future.result().values()))
    return [done[trial] for trial in trials]
