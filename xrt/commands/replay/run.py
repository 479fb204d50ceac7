"""Judge an ONNX file on this machine against a recorded check, through the code that judged it then."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xrt.cases.casebook import Casework
from xrt.commands import releases, steps, summary
from xrt.commands.quantised import run as quantised
from xrt.commands.replay import blame, changes, files
from xrt.commands.replay.oracle import Gauge, RecordedOracle
from xrt.commands.replay.recording import Recording, read
from xrt.commands.replay.source import RecordedCoverage, RecordedSource
from xrt.commands.session import Progress, default_folder, run_in
from xrt.commands.summary import Result
from xrt.core.errors import UsageError
from xrt.core.findings import Notes, of_command
from xrt.core.options import Options, StrPath
from xrt.core.report import Report
from xrt.core.targets import Roster, onnx_choices, parse_target
from xrt.formats import interface
from xrt.formats.onnx import exporting
from xrt.formats.onnx.exporting import NAME as EXPORT
from xrt.formats.onnx.exporting import Export
from xrt.formats.paired import Paired, converted_unit
from xrt.judge import accept, weighing
from xrt.judge.quantised.simulation import Simulation
from xrt.judge.standard import Outcome, Standard
from xrt.judge.weights import WeightReport
from xrt.sources import forms, reads
from xrt.sources.subject import OnnxFile
from xrt.storage.folder import RunFolder, copies_of
from xrt.workers.launch import Workers
from xrt.workers.session import Session


def replay_run(folder: StrPath, workers: Workers, progress: Progress = lambda _: None, **given: Any) -> Report:
    """The keywords are fields of `Options`, and override the recorded ones. Raises `UsageError` for misuse."""
    run = Path(folder)
    recording = read(run)
    options = recorded_options(recording, given)
    path, name = _file_to_run(run, recording, options), model_name(run)
    copies = copies_of(path, reads.external_data(path))

    def work(session: Session) -> Report:
        results = _replay(session, run, recording, path, given)
        return accept.apply(summary.report_of(session, name, str(run), results, "the replay"), options)

    out = RunFolder(replay_folder(run, options.out), [run, *copies.values()], copies)
    # With no --onnx in the options, nothing asks the source for a fresh export.
    return run_in(out, dataclasses.replace(options, onnx=None), workers, progress, work)


def _replay(
    session: Session, run: Path, recording: Recording, path: Path, given: Mapping[str, Any]
) -> Iterator[Result]:
    session = steps.with_environment(session, tensorflow=False)
    recorded = recording.file if files.is_recorded(path, recording) else None
    notes = _remarks(session, recording, path, changed=not recorded and not given.get("onnx"))
    export = exporting.examine(session, None, path)
    if recorded and recorded.findings:  # the check had the source, and knew whose fault they are
        export = dataclasses.replace(export, findings=recorded.findings)
    source = RecordedSource(session if recorded else _for_another(session, recording, export.file, given), recording)
    paired = _pair(source, export, recording, same=recorded is not None)
    original = files.Original(run, recording, session)
    standard = standard_of(source, recording, original, paired, same=recorded is not None)
    steps.write_first_case(standard)
    yield Result(Outcome(standard, export, paired), notes)
    if paired is None:
        return
    roster = releases.resolved(session, Roster.of(session.options.on, source_is_onnx=True))
    notes += Notes([*interface.findings(paired, session.options.shape), *recording.findings])
    outcome, simulation = Outcome(standard, export, paired), Simulation.of(paired)
    if simulation and quantised.is_comparable(outcome, simulation):
        notes += Notes(recorded.diagnosis if recorded else ())
        counterpart = (lambda: source.proved) if paired.unit and not recorded else None
        outcome, notes = quantised.assess(outcome, simulation, roster, notes, counterpart, ())
    else:
        trials, ran = steps.run_targets(standard, paired, roster)
        outcome = Outcome(standard, export, paired, trials, recorded.weights if recorded else _weights(source, paired))
        notes = steps.explain(outcome, notes + ran)
        notes = dataclasses.replace(notes, findings=blame.with_hindsight(notes.findings, trials, recorded))
    yield Result(outcome, notes + _doubts(outcome))


def recorded_options(recording: Recording, given: dict[str, Any]) -> Options:
    recorded = dict(recording.options)
    recorded["on"] = [text for text in recorded["on"] if text == "all" or parse_target(text).reads_onnx]
    recorded["on"] = recorded["on"] if "versions_from" in given else recording.pinned or recorded["on"]
    if "atol" in given or "rtol" in given:
        recorded |= {"atol": None, "rtol": None}
    # The recorded cases stand in for --inputs.
    options = Options(**{**recorded, **given, "inputs": ["recorded"] * bool(recorded["only_inputs"])})
    if wrong := [text for text in options.on if text != "all" and not parse_target(text).reads_onnx]:
        raise UsageError(f"--on {wrong[0]} needs TensorFlow, which a replay never runs.", f"Use {onnx_choices()}.")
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


def model_name(run: Path) -> str:
    """The report is for people, and a replay does not depend on it."""
    try:
        name = json.loads((run / "report.json").read_bytes())["models"][0]["name"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        name = None
    plain = isinstance(name, str) and name.isprintable() and name == Path(name).name
    return name if plain and name else run.resolve().name


def replay_folder(run: Path, chosen: StrPath | None) -> Path:
    if chosen:
        return Path(chosen)
    out = default_folder(f"{model_name(run)}-replay")
    return (
        run.resolve().with_name(f"{run.resolve().name}-replay") if out.resolve().is_relative_to(run.resolve()) else out
    )


def _remarks(session: Session, recording: Recording, path: Path, changed: bool) -> Notes:
    environment = of_command.replay_environment(changes.describe(recording.environment, session.environment))
    findings = [environment, *[of_command.replay_file_changed(str(path))] * changed]
    return Notes(findings, ["TensorFlow's modes, devices and plugins, which a replay does not run."])


def _for_another(session: Session, recording: Recording, file: OnnxFile | None, given: Mapping[str, Any]) -> Session:
    names = files.names_that_apply(recording, file) if file else {}
    return session.with_options(**{option: {**pairs, **given.get(option, {})} for option, pairs in names.items()})


def _pair(source: RecordedSource, export: Export, recording: Recording, same: bool) -> Paired | None:
    if export.file is None:
        return None
    if same:
        return files.pair_as_recorded(source, export.file, recording)
    return Paired.of(source, export.file, {}, converted_unit(source, export.file)).settled(recording.reference)


def standard_of(
    source: RecordedSource, recording: Recording, original: files.Original, paired: Paired | None, same: bool
) -> Standard:
    """Where the record has no measure of noise, the recorded file stands in for the source if it had agreed with it."""
    gauge = Gauge(lambda: original.paired if original.usable and not same else paired, original.usable)
    if paired and original.usable and recording.file and recording.file.proved and not recording.file.unit:
        source.proved = gauge.open()
    work = Casework(RecordedCoverage(recording), recording.domains, recording.reference, recording.companions)
    work.twins, work.labels = recording.twins, recording.labels
    return Standard(source, work, RecordedOracle(source, recording, gauge), recording.invariants)


def _weights(source: RecordedSource, paired: Paired) -> WeightReport | None:
    """The source's weights are not recorded, so those of the export that the check proved take their place."""
    if source.proved is None or paired.unit:
        return None
    source.graph = dataclasses.replace(
        source.graph, constants={**source.graph.constants, **source.proved.file.graph.constants}
    )
    return weighing.compare_weights(source.proved.file, paired.file)


def _doubts(outcome: Outcome) -> Notes:
    oracles = map(outcome.standard.oracle.in_unit, {None, outcome.unit} if not outcome.wrong else ())
    guessed = [case.name for oracle in oracles if isinstance(oracle, RecordedOracle) for case in oracle.guessed()]
    return Notes([of_command.replay_noise_unknown(guessed)] if guessed else [])
