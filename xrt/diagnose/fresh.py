"""Offer xrt's own export in place of a faulty file, once it has been checked."""

from __future__ import annotations

from xrt.core.errors import Stopped
from xrt.formats.onnx import exporting
from xrt.formats.onnx.model import Unreadable
from xrt.formats.onnx.validity import unknown_ops
from xrt.formats.paired import Paired
from xrt.judge.lab import Lab
from xrt.judge.trials import Trial, run_trials
from xrt.sources.subject import TfModel

NAME = "fresh.onnx"


def fresh_export_passes(lab: Lab) -> bool:
    """Export again and run every case on every ONNX target. The file is kept only if all agree."""
    source, path = lab.source, lab.folder / NAME
    if not isinstance(source, TfModel) or not (lab.bench.options.onnx or lab.bench.options.stock):
        return False
    lab.bench.progress("checking a fresh export")
    passed = False
    try:
        result = exporting.convert(source, path, stock=False)
        file = exporting.open_file(lab.bench, path)
        if not result["blockers"] and not unknown_ops(file.model):
            paired = Paired(source, file, result["states"])
            targets = dict.fromkeys(trial.target for trial in lab.trials if trial.paired and not trial.plugin)
            trials = [Trial(target, source, paired) for target in targets]
            cases = [case for case in lab.work.cases if not case.extreme]
            run_trials(trials, cases)
            if not any(trial.stops for trial in trials):
                judgements = lab.oracle.judge([trial.outputs for trial in trials])
                passed = not any(judgement.failed for judgement in judgements)
    except (Stopped, Unreadable):
        pass
    finally:
        if not passed:
            for leftover in lab.folder.glob(NAME + "*"):
                leftover.unlink()
    return passed
