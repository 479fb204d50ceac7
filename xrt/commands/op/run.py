"""Have a worker save the op as a source, then judge that as any model is judged, on TensorFlow's targets."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from xrt.cases.casebook import Casework
from xrt.cases.coverage import Coverage
from xrt.commands import steps, summary
from xrt.commands.op import findings, given
from xrt.commands.session import Progress, default_folder, run_in
from xrt.commands.summary import Result
from xrt.core.cases import Case, Port, match_port
from xrt.core.errors import Stopped, UsageError
from xrt.core.findings import Notes, of_command, of_model
from xrt.core.options import Options, StrPath
from xrt.core.report import Report
from xrt.core.targets import Roster
from xrt.core.tensors import dtype_name, is_inexact
from xrt.core.wording import gist
from xrt.formats.onnx.exporting import Export
from xrt.judge import randomness
from xrt.judge.standard import Outcome, Standard
from xrt.readers.files import input_paths
from xrt.runtimes.tensorflow import OP_MODES
from xrt.sources.forms import Form
from xrt.sources.subject import TfModel
from xrt.sources.workers import tensorflow_worker
from xrt.storage.folder import RunFolder
from xrt.workers.launch import Workers
from xrt.workers.requests import Call, Remote, call
from xrt.workers.session import Session

if TYPE_CHECKING:
    from xrt.sources.tensorflow.ops import prepare
else:
    prepare = Remote("xrt.sources.tensorflow.ops.prepare")

R = TypeVar("R")
# Each of these is a whole algorithm, whose inner roundings no probe can reach. Between the CPU's kernels and XLA's,
# healthy ones differ by some 5e-6 of their value, just past the usual limit.
_ALGORITHMS = re.compile(
    r"FusedBatchNorm.*|Betainc|Igamma.*|[LD]i?gamma|Polygamma|Zeta|Ndtri|Erfinv|Bessel.*|I?R?FFT.*"
    r"|Cholesky|Svd|Qr|Lu|.*Eig(V2)?|(Log)?Matrix(Inverse|Determinant|SquareRoot|(Triangular)?Solve)"
)
ALGORITHM_FACTOR = 16


def _roster(on: Sequence[str]) -> Roster:
    asked = Roster.of(on or ["all"], source_is_onnx=False)
    if wrong := [target for target in asked.named if target.reads_onnx or target.mode not in OP_MODES]:
        raise UsageError(
            f"--on {wrong[0]} cannot run a lone TensorFlow op.",
            "Choose from tf:eager, tf:graph and tf:xla; add a device as in tf:eager@GPU:0.",
        )
    return dataclasses.replace(asked, implied=tuple(t for t in asked.implied if not t.reads_onnx), modes=OP_MODES)


def _label(name: str, gradient: bool) -> str:
    return name.rpartition(".")[2] + ("-gradient" if gradient else "")


def op_folder(name: str, gradient: bool, chosen: StrPath | None) -> Path:
    return Path(chosen) if chosen else default_folder(_label(name, gradient))


def compare_op(
    name: str,
    options: Options,
    workers: Workers,
    attrs: Mapping[str, str] | None = None,
    gradient: bool = False,
    progress: Progress = lambda _: None,
) -> Report:
    """`attrs` are spelt as on the command line. With `gradient`, the op's whole registered gradient is compared."""
    roster, short = _roster(options.on), name.rpartition(".")[2]
    if not re.fullmatch(r"\w+", short):
        raise UsageError(f"tf.raw_ops has no op named {name}.", "Give a name such as Exp or LRNGrad.")
    label, out = _label(name, gradient), op_folder(name, gradient, options.out)

    def work(session: Session) -> Report:
        results = _compare(session, options, roster, name, dict(attrs or {}), gradient)
        report = summary.report_of(session, label, f"tf.raw_ops.{short}", results)
        # Coverage counts a model's layers and thresholds, which one op does not have.
        return report.but(models=(report.models[0].but(coverage=None),))

    # The saved op has its shapes already.
    own = dataclasses.replace(options, shape={}, range={}, value={})
    return run_in(RunFolder(out, input_paths(options.inputs)), own, workers, progress, work)


def _compare(
    session: Session, options: Options, roster: Roster, name: str, attrs: dict[str, str], gradient: bool
) -> Iterator[Result]:
    session.progress.begin("making operands")
    session = steps.with_environment(session, tensorflow=True)
    prepared, cases, remarks = _prepare(session, options, name, attrs, gradient)
    source = TfModel(session, Form("saved-model", session.scratch / "op", session.destination.name))
    standard = Standard.of(source, _casework(source, name, cases)).with_invariants()
    steps.write_first_case(standard)
    standard, random = randomness.without_random_outputs(standard)
    if any(_ALGORITHMS.fullmatch(node.op) for node in source.graph.nodes):
        standard.oracle.rule = dataclasses.replace(
            standard.oracle.rule, second=ALGORITHM_FACTOR * standard.oracle.rule.second
        )
    trials, ran = steps.run_targets(standard, None, roster)
    outcome = Outcome(standard, Export(), trials=trials)
    notes = findings.preconditions(trials, prepared, [case.name for case in cases]) + findings.finite_differences(
        prepared
    )
    notes += steps.explain(outcome, random + ran) + findings.lone_kernel(trials, prepared)
    yield Result(
        outcome, notes + Notes([of_command.op_compared(prepared["title"]), *map(of_model.about_inputs, remarks)])
    )


def _ask(session: Session, name: str, request: Call[R]) -> R:
    try:
        return session.request(tensorflow_worker(session.workers, session.options.interpreter), request)
    except UsageError as error:
        raise UsageError(f"{gist(error.message)}.", error.hint) from error
    except Stopped as stop:
        if stop.blameless:
            raise
        hint = "Check its operands and --attr; give operands of your own with --inputs."
        raise UsageError(f"{name} does not run on the CPU: {gist(stop.message)}.", hint) from stop


def _prepare(
    session: Session, options: Options, name: str, attrs: dict[str, str], gradient: bool
) -> tuple[prepare.Prepared, list[Case], list[str]]:
    dtypes = given.stored_dtypes(options)
    operands, outputs = _ask(session, name, call(prepare.describe, name, attrs, dtypes))
    ports = [Port(operand, dtype, None) for operand, dtype in operands.items()]
    theirs, notes = given.read(options, ports, [Port(output, "float32", None) for output in outputs])
    feeds, wishes, path = [case.feeds for case in theirs], given.wishes(options, ports), str(session.scratch / "op")
    request = call(prepare.prepare, name, attrs, dtypes, gradient, feeds, *wishes, options.seed, path)
    prepared = _ask(session, name, request)
    cases = []
    for index, (style, own) in enumerate(prepared["cases"]):
        if style:
            cases.append(Case(f"{index + 1}: {style}", (own,), stretched=" x " in style))
        elif any(prepared["problems"][index : index + 1]):  # outputs stored beside other operands say nothing of these
            cases.append(Case(theirs[index].name, (own,), given=True))
        else:
            cases.append(dataclasses.replace(theirs[index], calls=(own,)))
    return prepared, cases, notes


def _casework(source: TfModel, name: str, cases: Sequence[Case]) -> Casework:
    work = Casework(Coverage(source.graph))
    with source.reference() as runner:
        for case in cases:
            feeds = {port.name: a for n, a in case.feeds.items() if (port := match_port(n, source.inputs))}
            stored = {port.name: a for n, a in case.stored.items() if (port := match_port(n, source.outputs))}
            case = dataclasses.replace(case, calls=(feeds,), stored=stored)
            try:
                work.reference[case] = source.run_case(runner, case)
            except Stopped as stop:
                if stop.blameless:
                    raise
                message = f"{name} rejects the operands in {case.name}: {gist(stop.message)}."
                raise UsageError(message, "Check their shapes and values, and --attr.") from stop
        for case in work.cases[:1] if len(cases) == 1 else ():
            for companion in _companions(case):
                with contextlib.suppress(Stopped):
                    work.companions.append(source.run_case(runner, companion))
    return work


def _companions(case: Case) -> list[Case]:
    """Operands like the user's, to show that the results depend on them. Integers may be shapes, so only data moves."""
    rng = np.random.default_rng(0)
    floats = {name: array for name, array in case.feeds.items() if is_inexact(dtype_name(array))}
    moved = {
        name: np.asarray(np.where(a == 0, 1, a) * rng.uniform(0.5, 1.0, a.shape)).astype(a.dtype)
        for name, a in floats.items()
    }
    name, data = max(case.feeds.items(), key=lambda item: item[1].size)
    rolled = {name: np.roll(data, 1)} if data.ndim else {}
    return [Case("companion", ({**case.feeds, **change},)) for change in (moved, rolled) if change]
