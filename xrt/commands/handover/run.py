"""Write a hand-over from a run folder, and run its own test before it is offered."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from xrt.commands import releases, steps
from xrt.commands.handover import contents
from xrt.commands.replay import files
from xrt.commands.replay.recording import Recording, read
from xrt.commands.replay.run import model_name, recorded_options, standard_of
from xrt.commands.replay.source import RecordedSource
from xrt.commands.session import Progress, system_errors
from xrt.core import registry, targets
from xrt.core.errors import UsageError
from xrt.core.options import StrPath
from xrt.core.report import Kind, Report, Verdict
from xrt.core.targets import Roster, Target
from xrt.core.wording import gist, printable
from xrt.diagnose.scripts import run_function
from xrt.formats.onnx import exporting
from xrt.judge.standard import Standard
from xrt.judge.trials import Trial, run_trials
from xrt.storage import archive
from xrt.storage.manifest import EXPORT, REPORT
from xrt.workers.launch import Workers
from xrt.workers.runner import Clock
from xrt.workers.session import Session, Status

DESCRIPTION = "handover.json"


def _report(run: Path, recording: Recording) -> Report:
    try:
        report = Report.model_validate_json((run / REPORT).read_bytes())
    except (OSError, ValueError) as error:
        raise archive.damaged(run, f"{REPORT} cannot be read") from error
    if report.verdict is Verdict.FAIL:
        hint = "Mend that, or accept it in the configuration, and check the model again."
        raise UsageError(
            f"The check in {run} failed, so there is nothing to hand over: {report.models[0].headline}", hint
        )
    if not recording.file or not files.is_recorded(run / EXPORT, recording):
        raise UsageError(f"{run / EXPORT} is not a file that its check ran.", "Check the model again.")
    return report


def _require_free(out: Path) -> None:
    """A hand-over becomes somebody's project, so xrt never writes into one."""
    if os.path.lexists(out) and not (out.is_dir() and not out.is_symlink() and not any(out.iterdir())):
        raise UsageError(
            f"{out} exists, and is no empty folder.", "Choose a new folder with --out, or delete that one."
        )


def _targets(session: Session, report: Report) -> list[Target]:
    """One for each runtime that agreed, as it loads the file on a CPU: its pinned release, or the newest of a scan."""
    agreed = [run.target for run in report.runs if run.agrees and run.status == "ok" and "+" not in run.target]
    parsed = [target for target in map(targets.parse_target, agreed) if target.reads_onnx]
    plain = {t.name: t for t in sorted(parsed, key=lambda t: (bool(t.versions), not t.mode, not t.device))}
    if not plain:
        raise UsageError("No ONNX runtime agreed with the reference in that check.", "Check the model again.")
    wanted = [t.on_cpu().in_mode(None if t.traits.implied else t.runtime.modes[0].name) for t in plain.values()]
    return list(releases.resolved(session, Roster(tuple(wanted), (), explore=False)).named)


def _version(target: Target, recording: Recording) -> str | None:
    versions = recording.environment.versions
    return target.version or next((versions[name] for name in target.runtime.packages if name in versions), None)


def _describe(
    session: Session, run: Path, recording: Recording, report: Report, with_inputs: bool
) -> tuple[dict[str, Any], list[Trial]]:
    source, shelf = RecordedSource(session, recording), contents.Shelf(session.staging)
    paired = files.pair_as_recorded(
        source, exporting.open_file(session, run / EXPORT, session.staging / EXPORT), recording
    )
    if any(port.held_in or port.dtype.startswith("complex") for port in (*paired.file.inputs, *paired.file.outputs)):
        raise UsageError("A hand-over cannot hold sequences, maps or complex values.", "Cut them off with --to.")
    standard = standard_of(source, recording, files.Original(run, recording, session), paired, same=True)
    cases = contents.chosen_cases(recording, paired, with_inputs)
    trials = run_trials([Trial(target, source, paired) for target in _targets(session, report)], cases)
    _require_as_checked(standard, trials, report)
    session.progress("measuring the allowances")
    described = [
        {
            "name": case.name,
            "calls": [*contents.calls(paired, case, *contents.bounds(standard, paired, case, trials), shelf)],
        }
        for case in cases
    ]
    runtimes = {t.target.name: {"version": _version(t.target, recording), "set_up": t.setup.detail} for t in trials}
    return {
        "format": contents.FORMAT,
        "model": model_name(run),
        "verdict": report.verdict.value,
        "headline": report.models[0].headline,
        "runtimes": runtimes,
        **contents.interface(paired, recording, cases[0], shelf),
        "vocabularies": _vocabularies(session.staging, recording),
        "cases": described,
    }, trials


def _require_as_checked(standard: Standard, trials: Sequence[Trial], report: Report) -> None:
    """The allowances cover what the targets give here, so they must be no further off than the check let pass."""
    excused = any(finding.kind is Kind.PRECISION for finding in report.findings) or report.models[0].quantisation
    for trial, judgement in zip(trials, standard.oracle.judge([{} if excused else t.outputs for t in trials])):
        stop = next(iter(trial.stops.values()), None)
        if stop or any(not case.stretched for case in judgement.failed):
            what = f"does not run the file here: {gist(stop.message)}" if stop else "gives other values here"
            raise UsageError(f"{trial} {what}.", "Run `xrt replay` on the run folder to see why.")


def _vocabularies(folder: Path, recording: Recording) -> list[dict[str, str]]:
    listed = []
    for number, (name, (keys, values)) in enumerate(recording.tables.items(), 1):
        texts = [
            [x.decode(errors="replace") if isinstance(x, bytes) else x for x in side.tolist()]
            for side in (keys, values)
        ]
        (folder / "vocabulary").mkdir(exist_ok=True)
        (folder / f"vocabulary/{number}.json").write_text(json.dumps(list(zip(*texts)), ensure_ascii=False), "utf-8")
        listed.append({"table": name, "file": f"vocabulary/{number}.json"})
    return listed


def _write_programs(folder: Path, description: dict[str, Any], trials: Sequence[Trial]) -> None:
    packages = [t for t in trials if t.target.runtime.package]
    for trial in packages:
        assert trial.target.runtime.package
        own = description["runtimes"][trial.target.name]
        for name, text in trial.target.runtime.package(description, own["version"], trial.setup).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, "utf-8")
    loader = jinja2.PackageLoader("xrt.commands.handover")
    templates = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters.update(repr=repr, plain=lambda text: printable(str(text)))
    functions = {
        t.target.name: run_function(t.target).replace("def run(", f"def run_{i}(", 1) for i, t in enumerate(trials)
    }
    wheels = {t.target.name: r.wheel for t in trials if (r := t.target.runtime.releases)}
    for name in ("verify.py", "README.md"):
        text = templates.get_template(f"{name}.jinja").render(
            description,
            functions=functions,
            wheels=wheels,
            variables=registry.variables(),
            cargo=(folder / "Cargo.toml").exists(),
        )
        (folder / name).write_text(text, "utf-8")


def _verify(folder: Path, trial: Trial, timeout: float) -> None:
    command = [trial.target.env.python or sys.executable, "-B", str(folder / "verify.py"), trial.target.name]
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, timeout=timeout
    )
    if done.returncode:
        said = gist(done.stdout + done.stderr)
        raise UsageError(f"The hand-over fails its own test in {trial}: {said}.", "Run `xrt replay` to see why.")


def hand_over(
    folder: StrPath, out: StrPath, workers: Workers, with_inputs: bool = False, progress: Progress = lambda _: None
) -> dict[str, Any]:
    """Returns what `handover.json` holds. Raises `UsageError` for a failed run, and for any other misuse."""
    run, out = Path(folder), Path(out)
    recording = read(run)
    report, options = _report(run, recording), recorded_options(recording, {})
    _require_free(out)
    with system_errors(), tempfile.TemporaryDirectory(dir=workers.folder) as scratch:
        (staging := Path(scratch, "handover")).mkdir()
        session = Session(options, workers, Path(scratch), staging, out, Status(progress), Clock(options.timeout))
        try:
            session = steps.with_environment(session, tensorflow=False)
            description, trials = _describe(session, run, recording, report, with_inputs)
        finally:
            session.runners.close()
        (staging / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n", "utf-8")
        _write_programs(staging, description, trials)
        progress("running the hand-over's own test")
        for trial in trials:
            _verify(staging, trial, options.timeout)
        _require_free(out)
        shutil.copytree(staging, out, dirs_exist_ok=True)
    return description
