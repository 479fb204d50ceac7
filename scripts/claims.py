"""Hold what a diagnosis claims to the truth, with no help from xrt: the place, the repros and the cures."""

import contextlib
import math
import multiprocessing
import os
import runpy
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import xrt
from scripts import direct, faults

NEAR = 3
# A finding that lists many nodes has not located anything, however near one of them is.
MOST_NODES = 3
# For each trial of a cure: the rows, the size of any other free axis, and the scale of floats.
TRIALS = [(1, 24, 1.0), (3, 33, 0.05), (5, 48, 1.0), (11, 17, 6.0), (2, 64, 1.0), (37, 8, 0.5)]
# Any seed but the check's own.
SEED = 20_011
# A cured file may be this many times further from the source than the healthy file is, or than float32's step.
SLACK = 8
# Stands for the exit code of a repro that raised an exception.
BROKE = 70

Row = dict[str, Any]


def _chance(hits: int, nodes: int, drawn: int) -> float:
    """That `drawn` random nodes hold one of the hits."""
    drawn = min(drawn, nodes)
    return 1 - math.comb(nodes - hits, drawn) / math.comb(nodes, drawn)


def place(report: xrt.Report, fault: faults.Fault) -> Row:
    """Whether the first error names the faulty node, and how often as many nodes drawn at random would."""
    named = next((set(finding.nodes) for finding in report.findings if finding.severity == "error"), set())
    named = named if len(named) <= MOST_NODES else set()
    # The guess is a shrewd one: it draws only from nodes that the inputs reach.
    pool, away = set(faults.data_nodes(fault.model)), faults.distances(fault.model, fault.nodes)
    row = {}
    for title, limit in (("exact", 0), ("near", NEAR)):
        hits = {name for name, steps in away.items() if steps <= limit}
        row[title] = not named.isdisjoint(hits)
        row[f"{title} by chance"] = _chance(len(hits & pool), len(pool), len(named) or 1)
    return row


def places(rows: Sequence[Row]) -> str:
    def share(title: str) -> str:
        count, chance = (sum(row[key] for row in rows) for key in (title, f"{title} by chance"))
        return f"{count} ({count / len(rows):.1%}; {chance / len(rows):.1%} by chance)"

    return f"Of {len(rows)} diagnosed faults, at the very node: {share('exact')}; within {NEAR} nodes: {share('near')}."


def _as_user(script: Path, files: list[Path]) -> int:
    done = subprocess.run([sys.executable, "-I", script, *files], capture_output=True, text=True)
    return BROKE if "Traceback (most recent call last)" in done.stderr else done.returncode


def _run_test(script: Path, files: list[Path]) -> None:
    sys.argv = [str(script), *map(str, files), "--child"]
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:  # whatever it is, it must not pass for the script's own exit code 1
        sys.exit(BROKE)


def _forked(script: Path, files: list[Path]) -> int | None:
    """Runs the script's test in a fresh fork that has the imports, which are nearly all of its time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    process = context.Process(target=_run_test, args=(script, files))
    process.start()
    process.join()
    # A script's child ends in 3 when it cannot tell, and in other codes for each way that a fault shows.
    return process.exitcode if process.exitcode in (0, 3, BROKE) else 1


def repro_flaw(script: Path, faulty: Path, healthy: Path, as_user: bool = True) -> str | None:
    """What is wrong with a repro. A planted fault loads and runs, so an exception is the script's own."""
    trials = {"its own model": ([], 1), "the faulty file": ([faulty], 1), "the healthy file": ([healthy], 0)}
    for what, (files, wanted) in trials.items():
        if (code := (_as_user if as_user else _forked)(script, files)) != wanted:
            return f"breaks on {what}" if code == BROKE else f"exits {code} on {what}"
    return None


def _draw(rng: np.random.Generator, port: Any, trial: tuple[int, int, float], ids: int) -> np.ndarray:
    rows, free, scale = trial
    shape = [size or (free if axis else rows) for axis, size in enumerate(port.shape)]
    return (rng.normal(0, scale, shape) if "float" in port.dtype else rng.integers(0, ids, shape)).astype(port.dtype)


def _answered(source: direct.Runner, attempts: Iterable[direct.Arrays]) -> list[tuple[direct.Arrays, direct.Arrays]]:
    """The first of these that the source accepts, with its answer; or nothing."""
    for feeds in attempts:
        with contextlib.suppress(Exception):  # TensorFlow's and Keras's refusals share no narrower base
            return [(feeds, source(feeds))]
    return []


class Examiner:
    """Compares files with the source on inputs and sizes of its own. `model` is from the healthy file's report."""

    def __init__(self, source: direct.Runner, model: Any, healthy: Path) -> None:
        self.model, self.healthy, self.trials = model, healthy, []
        rng = np.random.default_rng(SEED)
        for trial in TRIALS:
            # Ids go as high as the source's tables allow.
            limits = (2**power for power in range(14, 0, -1))
            attempts = ({port.name: _draw(rng, port, trial, ids) for port in model.inputs} for ids in limits)
            self.trials += _answered(source, attempts)
        if len(self.trials) < 2:
            raise ValueError(f"{model.name} accepts too few of the trials to test a cure")
        self.limits = [SLACK * max(gap, float(np.finfo(np.float32).eps)) for gap in self._gaps(healthy)]
        if not np.isfinite(self.limits).all():
            raise ValueError(f"the healthy file of {model.name} does not give the source's answers")

    def _gaps(self, path: Path) -> list[float]:
        run, gaps = direct.in_onnxruntime(path), []
        for feeds, wanted in self.trials:
            got = run({port.onnx: feeds[port.name] for port in self.model.inputs if port.onnx})
            gaps.append(max(direct.gap(got.get(port.onnx), wanted[port.name]) for port in self.model.outputs))
        return gaps

    def flaw(self, path: Path) -> str | None:
        """How this file fails to agree with the source, if it does."""
        try:
            gaps = self._gaps(path)
        except Exception as error:  # onnxruntime's errors share no narrower base
            return f"does not run: {' '.join(str(error).split())[:200]}"
        beyond = [(gap, limit) for gap, limit in zip(gaps, self.limits) if gap > limit]
        return "is off by {:.2g}, where rounding gives at most {:.2g}".format(*max(beyond)) if beyond else None


def cures(findings: Sequence[Row], folder: Path, faulty: Path, examiner: Examiner) -> Row:
    """Count the cures in a report's JSON findings, and test each that is said to mend the whole file."""
    stated = [cure for finding in findings if (cure := finding.get("evidence", {}).get("cure"))]
    whole = [cure for cure in stated if cure["whole"]]
    files = [folder / cure["file"] for cure in whole if cure["file"]]
    return {
        "cures": len(whole),
        "partial cures": len(stated) - len(whole),
        "untested": len(whole) - len(files),
        # Inputs on which the faulty file agrees as well can show only that a cure does no harm.
        "weakly tested": len(files) if files and not examiner.flaw(faulty) else 0,
        "false cures": [f"the cure {flaw}" for flaw in map(examiner.flaw, files) if flaw],
    }
