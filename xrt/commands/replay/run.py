"""Judge an ONNX file on this machine against a recorded check, through the code that judged it then."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from xrt.cases.casebook import Casework
from xrt.commands import summary
from xrt.commands.judging import run_and_judge
from xrt.commands.replay import blame, changes, files
from xrt.commands.replay.oracle import Gauge, RecordedOracle
from xrt.commands.replay.record import EXPORT
from xrt.commands.replay.recording import Recording, read
from xrt.commands.replay.source import RecordedCoverage, RecordedSource
from xrt.commands.session import session
from xrt.core import environment
from xrt.core.errors import Stopped, UsageError
from xrt.core.options import Options, StrPath
from xrt.core.report import Culprit, Environment, Finding, Kind, Report, Run, Severity, Status
from xrt.core.targets import Roster, parse_target
from xrt.core.wording import gist, listed
from xrt.formats.onnx import exporting
from xrt.formats.onnx.exporting import Obtained
from xrt.formats.paired import Paired
from xrt.graphs.precision import narrowest_float, storage_unit
from xrt.judge import accept
from xrt.judge.lab import Lab
from xrt.project.pipeline import Progress, default_folder
from xrt.sources import forms
from xrt.sources.subject import Bench, OnnxFile
from xrt.storage.folder import write_npz
from xrt.workers.launch import START_SECONDS, Workers


def replay_run(folder: StrPath, workers: Workers, progress: Progress = lambda _: None, **given: Any) -> Report:
    """The keywords are fields of `Options`, and override the recorded ones. Raises `UsageError` for misuse."""
    run = Path(folder)
    recording = read(run)
    options = _options(recording, given)
    path = _file_to_run(run, recording, options)
    name = _model_name(run)
    out = Path(options.out) if options.out else _default_out(run, name)
    # With no --onnx in the options, judging does not ask the source for its weights.
    with session(dataclasses.replace(options, onnx=None), workers, out, [run, path], progress) as work:
        replay = _Replay(run, recording, work.bench, work.staging, given)
        stopped = replay.judge(path)
        lab = replay.lab
        report = summary.build(
            name,
            str(run),
            str(out),
            [*lab.obtained.findings, *lab.findings],
            lab.environment,
            options.strict,
            export=EXPORT if (work.staging / EXPORT).exists() else None,
            lab=lab,
            runs=stopped,
        )
        return work.finish(accept.apply(report, options))


def _options(recording: Recording, given: dict[str, Any]) -> Options:
    recorded = dict(recording.options)
    recorded["on"] = [text for text in recorded["on"] if text == "all" or parse_target(text).reads_onnx]
    if "atol" in given or "rtol" in given:
        recorded |= {"atol": None, "rtol": None}
    options = Options(**{**recorded, **given})
    if wrong := [text for text in options.on if text != "all" and not parse_target(text).reads_onnx]:
        raise UsageError(f"--on {wrong[0]} needs TensorFlow, which a replay never runs.", "Use ort or tract.")
    return options


def _file_to_run(run: Path, recording: Recording, options: Options) -> Path:
    if options.onnx:
        forms.require_file(Path(options.onnx), "--onnx")
        return Path(options.onnx)
    if recording.file is None:
        raise UsageError(f"The check in {run} made no ONNX file.", "Give one with --onnx.")
    if not files.is_recorded(run / EXPORT, recording):
        files.require_readable(run)
    return run / EXPORT


def _model_name(run: Path) -> str:
    """The report is for people, and a replay does not depend on it."""
    try:
        name = json.loads((run / "report.json").read_bytes())["models"][0]["name"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        name = None
    plain = isinstance(name, str) and name.isprintable() and name == Path(name).name
    return name if plain and name else run.resolve().name


def _default_out(run: Path, name: str) -> Path:
    out = default_folder(f"{name}-replay")
    return (
        run.resolve().with_name(f"{run.resolve().name}-replay") if out.resolve().is_relative_to(run.resolve()) else out
    )


def _remark(message: str, severity: Severity = Severity.NOTE, **details: Any) -> Finding:
    return Finding(severity=severity, kind=Kind.PRECONDITION, culprit=Culprit.UNKNOWN, message=message, **details)


class _Replay:
    def __init__(self, run: Path, recording: Recording, bench: Bench, staging: Path, given: dict[str, Any]) -> None:
        self._run, self._recording, self._given = run, recording, given
        self._source = source = RecordedSource(bench, recording)
        self._original = files.Original(run, recording, bench)
        self._same = False
        work = Casework(RecordedCoverage(recording), recording.domains, recording.reference, recording.companions)
        work.twins = recording.twins
        oracle = RecordedOracle(source, recording, Gauge(self._gauge, self._original.usable))
        self.lab = Lab(bench, source, staging, Environment(), Obtained(), work, oracle, invariants=recording.invariants)

    def _gauge(self) -> Paired | None:
        return self._original.paired if self._original.usable and not self._same else self.lab.paired

    def judge(self, path: Path) -> list[Run]:
        """Returns a run for a step that stopped before any target could be judged."""
        lab, recording = self.lab, self._recording
        self._same = files.is_recorded(path, recording)
        first, outputs = next(iter(recording.reference.items()))
        write_npz(
            lab.folder / "io.npz", {**first.feeds, **{port.name: outputs[port.name] for port in recording.outputs}}
        )
        stopped = []
        try:
            lab.environment = environment.record(
                lab.bench.workers.get("onnx").request("workers.installed.describe", START_SECONDS)
            )
            lab.findings.append(_remark(changes.describe(recording.environment, lab.environment)))
            self._open(path)
            if lab.paired:
                lab.findings += [*lab.paired.findings(lab.unit, lab.bench.options.shape), *recording.findings]
                run_and_judge(lab, Roster.of(lab.bench.options.on, source_is_onnx=True), [])
                lab.findings = blame.with_hindsight(lab, recording.file if self._same else None) + self._doubts()
        except Stopped as stop:
            status = Status.TIMEOUT if stop.status == "timeout" else Status.ABSENT
            stopped = [Run(target="the replay", status=status, detail=gist(stop.message))]
            lab.trials.clear()
        if not self._same and not self._given.get("onnx"):
            message = f"{path} is not the file that was recorded: it has been replaced or damaged since."
            lab.findings.append(_remark(message, Severity.WARNING))
        lab.unchecked.append("TensorFlow's modes, devices and plugins, which a replay does not run.")
        return stopped

    def _open(self, path: Path) -> None:
        lab, recorded = self.lab, self._recording.file
        lab.bench.progress("validating the ONNX file")
        exporting.validate(lab.obtained, None, lab.bench, path, copy_to=lab.folder / EXPORT)
        if self._same and recorded and recorded.findings:
            lab.obtained.findings = list(recorded.findings)  # the check had the source, and knew whose fault they are
        if (file := lab.obtained.file) is None:
            return
        if self._same and recorded:
            lab.paired = files.pair_as_recorded(self._source, file, self._recording)
            lab.unit, lab.weights = recorded.unit, recorded.weights
        else:
            self._pair_another(file)
        if recorded and recorded.proved and self._original.usable and not recorded.unit:
            self._source.proved = lab.paired if self._same else self._original.paired
            if not self._same:
                lab.weights = files.compare_weights(self._source, self._original.paired.file, file, lab.unit)

    def _pair_another(self, file: OnnxFile) -> None:
        lab, graph = self.lab, self._source.graph
        names = files.names_that_apply(self._recording, file)
        names = {option: {**pairs, **self._given.get(option, {})} for option, pairs in names.items()}
        lab.bench.options = dataclasses.replace(lab.bench.options, map=names["map"], state=names["state"])
        lab.paired = Paired(self._source, file)
        telling = max(lab.work.cases[:3], key=lambda case: case.size)
        lab.paired.settle(telling, lab.work.reference[telling])
        if storage_unit(graph) is None and storage_unit(file.graph) != narrowest_float(graph):
            lab.unit = storage_unit(file.graph)

    def _doubts(self) -> list[Finding]:
        lab = self.lab
        oracles = [oracle for oracle in map(lab.oracle_in, {None, lab.unit}) if isinstance(oracle, RecordedOracle)]
        if any(trial.failing_case and not trial.soft for trial in lab.trials):
            return []
        if not (guessed := [case.name for oracle in oracles for case in oracle.guessed()]):
            return []
        message = (
            f"The differences on {listed(guessed, 2)} look like rounding, but the check did not measure "
            "the noise there, and no file that it proved can be stepped here."
        )
        return [_remark(message, Severity.WARNING, inconclusive=True, next="run `xrt check --onnx` on the source")]
