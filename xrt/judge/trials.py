"""Run every case on every target."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any

from xrt.core.cases import Case
from xrt.core.environment import Plugin
from xrt.core.errors import Stopped, WorkerBug
from xrt.core.report import Placement
from xrt.core.targets import Target
from xrt.core.tensors import Array
from xrt.formats.paired import Paired
from xrt.judge.oracle import Judgement, plainest_first
from xrt.sources.subject import Subject
from xrt.workers.runner import Runner

# A runtime that dies twice will die again, and each restart costs a load.
MAX_CRASHES = 2


@dataclass(eq=False)
class Trial:
    """One target, and what it made of each case. ONNX targets run `paired`; TensorFlow's run the source."""

    target: Target
    source: Subject
    paired: Paired | None = None
    # Whether the user named it. One that xrt added and that does not apply is only listed as unchecked.
    asked: bool = True
    plugin: Plugin | None = None
    # For an export made under a plugin: the same export made without it.
    control: Trial | None = None
    outputs: dict[Case, dict[str, Array]] = field(default_factory=dict)
    stops: dict[Case, Stopped] = field(default_factory=dict)
    setup: str | None = None
    placement: Placement | None = None
    judgement: Judgement = field(default_factory=Judgement)
    # Why a difference was let pass, if it was.
    excuse: str | None = None
    # It differs only on extreme cases, which is a warning.
    soft: bool = False

    def __str__(self) -> str:
        if self.plugin is None or self.target.device:
            return str(self.target)
        return f"{'export' if self.paired else self.target}+{self.plugin.library}"

    @property
    def subject(self) -> Subject:
        return self.paired.file if self.paired else self.source

    @property
    def settings(self) -> dict[str, Any]:
        return {"plugins": (self.plugin.path,)} if self.plugin and not self.paired else {}

    @property
    def failing_case(self) -> Case | None:
        """The plainest case on which it is known to be wrong."""
        return next(iter(plainest_first(self.judgement.failed)), None) if not self.excuse else None

    @property
    def stopping_case(self) -> Case | None:
        """The plainest case that it refused or died on."""
        stopped = [case for case, stop in self.stops.items() if stop.status in ("cannot-run", "crashed")]
        return next(iter(plainest_first(stopped)), None)

    def runner(self, **options: Any) -> Runner:
        return self.subject.runner(self.target, **{**self.settings, **options})

    def run_case(self, runner: Runner, case: Case) -> dict[str, Array]:
        return (self.paired or self.source).run_case(runner, case)

    def rerun(self, case: Case, **options: Any) -> dict[str, Array] | None:
        """The outputs with something changed, or None if it then does not run."""
        with self.runner(**options) as runner, contextlib.suppress(Stopped):
            return self.run_case(runner, case)
        return None

    def run(self, cases: Sequence[Case], progress: Callable[[str], None]) -> None:
        cases = [case for case in cases if not self.paired or self.paired.accepts(case)] or cases[:1]
        with self.runner() as runner:
            for case in cases:
                progress(f"running {self}")
                try:
                    runner.load()
                except Stopped as stop:
                    self.stops[case] = stop
                    return
                try:
                    self.outputs[case] = self.run_case(runner, case)
                except Stopped as stop:
                    self.stops[case] = stop
                    crashes = sum(other.status == "crashed" for other in self.stops.values())
                    if stop.status not in ("cannot-run", "crashed") or crashes >= MAX_CRASHES:
                        break
                    if not self.outputs and len(self.stops) >= MAX_CRASHES + 1:
                        break
            if self.outputs and not self.stops:
                self._note_setup(runner)

    def _note_setup(self, runner: Runner) -> None:
        if self.target.runtime != "ort":
            self.setup = runner.ask("setup")
        if self.target.device and (placement := runner.ask("placement")) is not None:
            self.placement = Placement(**placement)


@contextlib.contextmanager
def loading_meanwhile(file: Subject, targets: Sequence[Target]) -> Iterator[None]:
    """Have the runtimes load the file while the block runs. One that cannot says so later, in its trial."""

    def load() -> None:
        for runner in runners:
            with contextlib.suppress(Stopped, OSError, WorkerBug):
                runner.ask("prepare")

    runners = [file.runner(target) for target in targets]
    file.bench.warm += runners
    (thread := threading.Thread(target=load, daemon=True)).start()
    yield
    thread.join()


def run_trials(
    trials: Sequence[Trial], cases: Sequence[Case], meanwhile: Callable[[Sequence[Trial]], None] = lambda _: None
) -> None:
    """Each worker takes its own trials in turn. `meanwhile` is given those that finish while others still run."""
    if not trials:
        return
    bench = trials[0].source.bench
    by_worker = defaultdict(list)
    for trial in trials:
        by_worker[trial.runner().worker].append(trial)

    def work(own: Sequence[Trial]) -> None:
        for trial in own:
            trial.run(cases, bench.progress)

    with ThreadPoolExecutor(len(by_worker)) as pool:
        try:
            running = {pool.submit(work, own): own for own in by_worker.values()}
            for future in as_completed(running):
                future.result()
                if not all(other.done() for other in running):
                    meanwhile(running[future])
        except KeyboardInterrupt:
            bench.workers.interrupt()  # or leaving the pool would wait for every worker's answer
            raise
