"""Have a worker save the op as a source, then judge that as any model is judged, on TensorFlow's targets."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xrt.cases.casebook import Casework
from xrt.cases.coverage import Coverage
from xrt.commands import summary
from xrt.commands.judging import run_and_judge
from xrt.commands.op import findings, given
from xrt.commands.session import session
from xrt.core import environment
from xrt.core.cases import Case, Port, match_port
from xrt.core.errors import Stopped, UsageError
from xrt.core.options import Options
from xrt.core.report import Environment, Report, Run, Status
from xrt.core.targets import Roster, Target
from xrt.core.tensors import dtype_name, is_inexact
from xrt.core.wording import gist
from xrt.formats.onnx.exporting import Obtained
from xrt.judge import invariants, randomness
from xrt.judge.lab import Lab
from xrt.judge.oracle import Oracle
from xrt.project.pipeline import Progress, default_folder
from xrt.readers.files import input_paths
from xrt.sources.forms import Form
from xrt.sources.subject import Bench, TfModel
from xrt.storage.folder import write_npz
from xrt.workers.launch import START_SECONDS, Workers

MODES = tuple(Target("tf", mode) for mode in ("eager", "graph", "xla"))

# Each of these is a whole algorithm, whose inner roundings no probe can reach. Between the CPU's kernels and XLA's,
# healthy ones differ by some 5e-6 of their value, just past the usual limit.
_ALGORITHMS = re.compile(
    r"FusedBatchNorm.*|Betainc|Igamma.*|[LD]i?gamma|Polygamma|Zeta|Ndtri|Erfinv|Bessel.*|I?R?FFT.*"
    r"|Cholesky|Svd|Qr|Lu|.*Eig(V2)?|(Log)?Matrix(Inverse|Determinant|SquareRoot|(Triangular)?Solve)"
)
ALGORITHM_FACTOR = 16


def _roster(on: Sequence[str]) -> Roster:
    asked = Roster.of(on or ["all"], source_is_onnx=False)
    if wrong := [target for target in asked.named if target.reads_onnx or target.mode == "predict"]:
        raise UsageError(
            f"--on {wrong[0]} cannot run a lone TensorFlow op.",
            "Choose from tf:eager, tf:graph and tf:xla; add a device as in tf:eager@GPU:0.",
        )
    return dataclasses.replace(asked, implied=tuple(target for target in asked.implied if target in MODES))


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
    label = f"{short}-gradient" if gradient else short
    out = Path(options.out) if options.out else default_folder(label)
    # The saved op has its shapes already, and every mode of a GPU joins in as it does under `all`.
    own = dataclasses.replace(options, on=options.on or ("all",), shape={}, range={}, value={})
    with session(own, workers, out, input_paths(options.inputs), progress) as run:
        env, plugins = _environment(run.bench)
        try:
            prepared, cases, notes = _prepare(run.bench, options, name, dict(attrs or {}), gradient)
            source = TfModel(run.bench, Form("saved-model", run.bench.scratch / "op", label))
            work = _casework(source, cases)
            lab = Lab(run.bench, source, run.staging, env, Obtained(), work, Oracle(source, work.reference))
            _judge(lab, roster, plugins)
        except Stopped as stop:
            status = Status.TIMEOUT if stop.status == "timeout" else Status.ABSENT
            stopped = [Run(target="the reference", status=status, detail=gist(stop.message))]
            return run.finish(summary.build(label, name, str(out), [], env, options.strict, runs=stopped))
        found = [
            *findings.preconditions(lab, prepared, [case.name for case in cases]),
            *findings.finite_differences(lab, prepared),
            *lab.findings,
            *findings.lone_kernel(lab, prepared),
            *map(findings.note, [f"Compared {prepared['title']}.", *notes]),
        ]
        report = summary.build(label, f"tf.raw_ops.{prepared['op']}", str(out), found, env, options.strict, lab=lab)
        # Coverage counts a model's layers and thresholds, which one op does not have.
        return run.finish(
            report.model_copy(update={"models": (report.models[0].model_copy(update={"coverage": None}),)})
        )


def _environment(bench: Bench) -> tuple[Environment, list[environment.Plugin]]:
    try:
        described = bench.workers.get("probe", bench.python).request("workers.installed.describe", START_SECONDS)
        bench.workers.tensorflow(bench.python).ready()
    except (Stopped, OSError) as error:
        where = f"--python {bench.options.python}" if bench.python else "This environment"
        hint = "Run `xrt doctor` to see what is wrong."
        raise UsageError(f"{where} cannot import TensorFlow: {gist(str(error))}.", hint) from error
    return environment.record(described), environment.plugins_of(described)


def _ask(bench: Bench, request: str, **arguments: Any) -> Any:
    try:
        return bench.clock.request(
            bench.workers.tensorflow(bench.python), f"sources.tensorflow.ops.prepare.{request}", **arguments
        )
    except UsageError as error:
        raise UsageError(f"{gist(error.message)}.", error.hint) from error
    except Stopped as stop:
        if stop.status == "timeout":
            raise
        hint = "Check its operands and --attr; give operands of your own with --inputs."
        raise UsageError(f"{arguments['name']} does not run on the CPU: {gist(stop.message)}.", hint) from stop


def _prepare(
    bench: Bench, options: Options, name: str, attrs: dict[str, str], gradient: bool
) -> tuple[dict[str, Any], list[Case], list[str]]:
    op = {"name": name, "attrs": attrs, "dtypes": given.stored_dtypes(options)}
    described = _ask(bench, "describe", **op)
    ports = [Port(operand, dtype, None) for operand, dtype in described["operands"].items()]
    theirs, notes = given.read(options, ports, [Port(output, "float32", None) for output in described["outputs"]])
    bench.progress("making operands")
    settings = {"gradient": gradient, "seed": options.seed, "path": str(bench.scratch / "op")}
    prepared = _ask(
        bench, "prepare", **op, **settings, **given.wishes(options, ports), given=[case.feeds for case in theirs]
    )
    cases = []
    for index, (style, feeds) in enumerate(prepared["cases"]):
        if style:
            cases.append(Case(f"{index + 1}: {style}", (feeds,), stretched=" x " in style))
        elif any(prepared["problems"][index : index + 1]):  # outputs stored beside other operands say nothing of these
            cases.append(Case(theirs[index].name, (feeds,), given=True))
        else:
            cases.append(dataclasses.replace(theirs[index], calls=(feeds,)))
    return prepared, cases, notes


def _casework(source: TfModel, cases: Sequence[Case]) -> Casework:
    work = Casework(Coverage(source.graph))
    with source.reference() as runner:
        for case in cases:
            feeds = {port.name: a for n, a in case.feeds.items() if (port := match_port(n, source.inputs))}
            stored = {port.name: a for n, a in case.stored.items() if (port := match_port(n, source.outputs))}
            case = dataclasses.replace(case, calls=(feeds,), stored=stored)
            try:
                work.reference[case] = source.run_case(runner, case)
            except Stopped as stop:
                if stop.status == "timeout":
                    raise
                message = f"{source.form.name} rejects the operands in {case.name}: {gist(stop.message)}."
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


def _judge(lab: Lab, roster: Roster, plugins: Sequence[environment.Plugin]) -> None:
    source = lab.source
    first, outputs = next(iter(lab.work.reference.items()))
    write_npz(lab.folder / "io.npz", {**first.feeds, **outputs})
    if any(_ALGORITHMS.fullmatch(node.op) for node in source.graph.nodes):
        lab.oracle.rule = dataclasses.replace(lab.oracle.rule, second=ALGORITHM_FACTOR * lab.oracle.rule.second)
    lab.invariants = invariants.derive(source.graph, source.inputs, source.outputs, {})
    randomness.find_randomness(lab)
    run_and_judge(lab, roster, plugins)
    lab.unchecked = [text for text in lab.unchecked if not text.startswith("tf:predict")]
