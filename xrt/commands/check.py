"""The stages of one check, in order: load, export, validate, choose cases, run, judge, diagnose."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

from xrt.cases.casebook import Casework
from xrt.cases.coverage import Coverage
from xrt.cases.planner import Planner
from xrt.commands import summary
from xrt.commands.judging import run_and_judge
from xrt.commands.replay import record
from xrt.core import environment
from xrt.core.cases import Case, match_port
from xrt.core.errors import Stopped, UsageError
from xrt.core.options import Options
from xrt.core.report import Culprit, Environment, Finding, Kind, Report, Run, Severity, Status
from xrt.core.targets import ORT_NOOPT, Roster
from xrt.core.wording import gist
from xrt.diagnose.refusals import explain_unloadable
from xrt.formats.onnx import exporting
from xrt.formats.onnx.exporting import Obtained
from xrt.formats.onnx.model import Unreadable
from xrt.formats.onnx.source import open_source
from xrt.formats.paired import Paired
from xrt.graphs.precision import narrowest_float, storage_unit
from xrt.judge import invariants, promises, randomness, seek
from xrt.judge.lab import Lab
from xrt.judge.oracle import Oracle
from xrt.judge.trials import Trial, loading_meanwhile
from xrt.sources.forms import Form
from xrt.sources.subject import Bench, OnnxFile, Subject, TfModel
from xrt.storage.folder import RunFolder, write_npz
from xrt.workers.launch import START_SECONDS, Workers
from xrt.workers.runner import Clock

EXPORT = "model.onnx"


class Stages:
    def __init__(
        self,
        form: Form,
        options: Options,
        roster: Roster,
        workers: Workers,
        scratch: Path,
        folder: RunFolder,
        progress: Callable[[str], None],
    ) -> None:
        self._form, self._options, self._roster, self._folder = form, options, roster, folder
        self._bench = Bench(options, workers, scratch, progress, Clock(options.timeout))
        self._path = folder.staging / EXPORT
        self._obtained = Obtained()
        self._environment = Environment()
        self._plugins: list[environment.Plugin] = []
        self._lab: Lab | None = None
        self._step = "loading the model"

    def report(self, run: bool) -> Report:
        stopped = []
        try:
            self._check(run)
        except Stopped as stop:
            # Nothing can be judged without the reference, so this is inconclusive whatever stopped it.
            status = Status.TIMEOUT if stop.status == "timeout" else Status.ABSENT
            stopped = [Run(target="the reference", status=status, detail=f"while {self._step}, {gist(stop.message)}")]
            if self._lab:
                self._lab.trials.clear()
        finally:
            self._bench.release()
        mended = [
            Finding(severity=Severity.NOTE, kind=Kind.MENDED, culprit=Culprit.EXPORT, message=mending["reason"])
            for mending in self._obtained.mendings
        ]
        return summary.build(
            self._form.name,
            str(self._form.path) + (f":{self._form.function}" if self._form.function else ""),
            str(self._folder.path),
            [*self._obtained.findings, *(self._lab.findings if self._lab else ()), *mended],
            self._environment,
            self._options.strict,
            export=EXPORT if self._path.exists() else None,
            mendings=[mending["name"] for mending in self._obtained.mendings],
            lab=self._lab,
            runs=stopped,
        )

    def _begin(self, step: str) -> None:
        self._step = step
        self._bench.progress(step)

    def _check(self, run: bool) -> None:
        self._begin("loading the model")
        self._start_workers(run)
        try:
            source = self._open_source()
        except Unreadable as reason:
            message = f"{self._form.path} {reason}."
            raise UsageError(message, "Export or copy it again.") from reason
        self._start_runtimes(run)  # only now, or they would slow TensorFlow's import, which everything waits for
        planner = Planner(source) if run else None
        expected = promises.expectations(source)
        if not run or self._roster.needs_onnx or self._options.onnx:
            self._obtain(source)
        file = self._obtained.file
        paired = Paired(source, file, self._obtained.states) if file else None
        work = Casework(Coverage(source.graph))
        lab = self._lab = Lab(
            self._bench,
            source,
            self._folder.staging,
            self._environment,
            self._obtained,
            work,
            Oracle(source, {}),
            paired,
        )
        lab.named_folder = self._folder.path
        if file and file is not source and storage_unit(source.graph) is None:
            unit = storage_unit(file.graph)
            lab.unit = unit if self._options.onnx and unit != narrowest_float(source.graph) else None
        if planner and not (source is not file and isinstance(source, OnnxFile) and not self._options.onnx):
            self._choose_cases(lab, planner)
        if paired:
            lab.findings += paired.findings(lab.unit, planner.shapes if planner else {})
        if lab.work.cases:
            lab.invariants = expected + invariants.derive(
                source.graph, source.inputs, source.outputs, lab.work.coverage.ranked
            )
            self._begin("judging")
            seek.add_violating_cases(lab)
            randomness.find_randomness(lab)
            run_and_judge(lab, self._roster, self._plugins)
            record.write(lab)

    def _start_workers(self, run: bool) -> None:
        workers, options = self._bench.workers, self._options
        if options.python and not options.onnx and (self._roster.needs_onnx or not run):
            workers.tensorflow().start()
        own = other = workers.get("onnx").request("workers.installed.describe", START_SECONDS)
        workers.get("onnx").notify("formats.onnx.checker.about")
        if options.python:
            try:
                other = workers.get("probe", options.interpreter).request("workers.installed.describe", START_SECONDS)
            except (Stopped, OSError, ValueError) as error:
                hint = "Give a Python 3.9 or later that has NumPy and TensorFlow 2.8 or later."
                raise UsageError(f"--python {options.python} cannot run xrt's worker.", hint) from error
        self._plugins = environment.plugins_of(other)
        self._environment = environment.record(own, other if options.python else None)

    def _start_runtimes(self, run: bool) -> None:
        for target in self._roster.onnx_on_cpu if run else ():
            name = "tract" if target.runtime == "tract" else "onnxruntime"
            self._bench.workers.get(name).start().notify(f"runtimes.{name}.adapter.about")

    def _open_source(self) -> Subject:
        options = self._options
        source: Subject
        if self._form.kind == "onnx":
            source = open_source(self._bench, self._form.path, None if options.onnx else self._path)
        else:
            source = TfModel(self._bench, self._form)
            about = self._bench.clock.request(source.worker, "sources.tensorflow.start.about")
            if about["onednn"] is not None:
                flags = {**self._environment.flags, "oneDNN": "on" if about["onednn"] else "off"}
                self._environment = self._environment.model_copy(update={"flags": flags})
        for output, input_ in options.state.items():
            if (ours := match_port(output, source.outputs)) and (theirs := match_port(input_, source.inputs)):
                source.carry[ours.name] = theirs.name
        return source

    def _obtain(self, source: Subject) -> None:
        if self._options.onnx:
            self._begin("validating the ONNX file")
            exporting.validate(self._obtained, source, self._bench, Path(self._options.onnx), copy_to=self._path)
            return
        if isinstance(source, TfModel):
            self._begin("exporting")
            self._obtained = exporting.run_export(source, self._path, self._options.stock)
        self._begin("validating the ONNX file")
        exporting.validate(self._obtained, source, self._bench, self._path)

    def _stands_in(self, lab: Lab) -> bool:
        """For an ONNX source, onnxruntime without its optimiser is the reference, and may refuse the file."""
        trial = Trial(ORT_NOOPT, lab.source, lab.paired)
        try:
            with lab.source.reference() as runner:
                runner.load()
        except Stopped as stop:
            if stop.status not in ("cannot-run", "crashed"):
                raise
            if not lab.alone:
                message = f"{self._form.path} cannot be the source, as onnxruntime refuses it: {gist(stop.message)}."
                raise UsageError(message, "Check it alone first.") from stop
            if not any(target.runtime == "ort" for target in self._roster.targets):
                raise
            case = Case("loading", ({},))
            trial.stops[case] = stop
            lab.trials.append(trial)
            lab.unchecked.append("Every other target, as there is no reference to hold it against.")
            lab.findings.append(explain_unloadable(lab, trial, case))
            return False
        if lab.alone and self._roster.targets == (ORT_NOOPT,):
            raise UsageError(
                "--on ort:noopt would compare the file with itself, as that is its reference.", "Add ort or tract."
            )
        return True

    def _head_start(self, lab: Lab) -> contextlib.AbstractContextManager[None]:
        """The ONNX runtimes are idle while TensorFlow works through the cases."""
        if not (isinstance(lab.source, TfModel) and lab.paired and lab.paired.runnable):
            return contextlib.nullcontext()
        return loading_meanwhile(lab.paired.file, self._roster.onnx_on_cpu)

    def _choose_cases(self, lab: Lab, planner: Planner) -> None:
        self._begin("running the reference")
        if isinstance(lab.source, OnnxFile) and not self._stands_in(lab):
            return
        with self._head_start(lab):
            lab.work = planner.run(lab.paired.pinned_sizes() if lab.paired else {})
        lab.oracle = Oracle(lab.source, lab.work.reference)
        lab.findings += [
            Finding(severity=Severity.NOTE, kind=Kind.PRECONDITION, culprit=Culprit.UNKNOWN, message=note)
            for note in lab.work.notes
        ]
        if not lab.work.cases:
            reason = "it did not finish" if lab.work.rejection == "timeout" else lab.work.rejection
            lab.findings.append(
                Finding(
                    severity=Severity.WARNING,
                    kind=Kind.PRECONDITION,
                    culprit=Culprit.UNKNOWN,
                    inconclusive=True,
                    message=f"Nothing was run, as the model rejects every input that xrt made up: {reason}.",
                    next=lab.source.remedy(reason)
                    or "give it real data with --inputs, or describe its inputs with --shape, --range and --value",
                )
            )
            return
        first, outputs = next(iter(lab.work.reference.items()))
        write_npz(
            lab.folder / "io.npz", {**first.feeds, **{port.name: outputs[port.name] for port in lab.source.outputs}}
        )
        if lab.paired:
            telling = max(lab.work.cases[:3], key=lambda case: case.size)
            lab.paired.settle(telling, lab.work.reference[telling])
