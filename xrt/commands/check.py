"""`xrt check` and `xrt export`, each as the sequence of its steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from xrt.cases.casebook import Casework
from xrt.cases.coverage import Coverage
from xrt.cases.planner import Planner
from xrt.cases.production import Counterpart
from xrt.cases.room import Room
from xrt.commands import releases, steps
from xrt.commands.quantised import run as quantised
from xrt.commands.replay import record
from xrt.commands.summary import Result
from xrt.core import targets
from xrt.core.cases import Case
from xrt.core.errors import Stopped, UsageError
from xrt.core.findings import Notes, of_file, of_model
from xrt.core.options import Options
from xrt.core.targets import Roster
from xrt.core.tensors import numpy_dtype
from xrt.core.wording import gist
from xrt.diagnose.advice import of_precision
from xrt.diagnose.refusals import explain_unloadable
from xrt.formats import interface
from xrt.formats.onnx import checker, exporting, reexport, validity
from xrt.formats.onnx.exporting import Export
from xrt.formats.onnx.model import Unreadable
from xrt.formats.onnx.source import open_source
from xrt.formats.paired import Paired, converted_unit
from xrt.judge import promises, randomness, seek, weighing
from xrt.judge.accounting.leftovers import unexplained
from xrt.judge.accounting.stage import counterpart_of, with_witnesses
from xrt.judge.quantised.simulation import Simulation
from xrt.judge.standard import Outcome, Standard
from xrt.judge.trials import REFUSALS, Trial, loading_meanwhile
from xrt.sources import reads
from xrt.sources.forms import Form
from xrt.sources.subject import OnnxFile, Subject, TfModel
from xrt.sources.workers import tensorflow_worker
from xrt.workers import adapters
from xrt.workers.requests import call
from xrt.workers.session import Session
from xrt.workers.threads import begun


def check(session: Session, form: Form, roster: Roster) -> Iterator[Result]:
    """Yields what is known after each stage, as a time-out may end the next."""
    room = Room.of(str(form.path), reads.files_of(form), tensorflow=form.kind != "onnx")
    roster = releases.resolved(session, roster)
    source = _load(session, form, exports=roster.needs_onnx)
    _start_runtimes(source.session, roster)
    planner, expected = Planner(source), promises.expectations(source)
    export = _obtain(source) if roster.needs_onnx or session.options.onnx else Export()
    paired = _pair(source, export)
    yield Result(_unrun(source, export, paired))
    if result := _without_reference(form, source, export, paired, roster):
        yield result
        return
    work, notes = _choose_cases(planner, source, paired, roster, room)
    export, paired = _for_pinned_releases(source, export, paired, roster, work)
    paired = paired.settled(work.reference) if paired else None
    notes += _interface(paired, planner.shapes) + _of_cut(source)
    standard = Standard.of(source, work, expected)
    yield Result(Outcome(standard, export, paired), notes)
    if not work.cases:
        return
    steps.write_first_case(standard, paired)
    standard = standard.with_invariants()
    session.progress.begin("judging")
    standard = seek.with_violating_cases(standard, paired)
    standard, random = randomness.without_random_outputs(standard)
    outcome, notes = _judged(Outcome(standard, export, paired), roster, notes + random, planner.shapes)
    record.write(outcome, notes.findings)
    yield Result(outcome, notes)


def _judged(outcome: Outcome, roster: Roster, notes: Notes, shaped: Collection[str]) -> tuple[Outcome, Notes]:
    standard, export, paired = outcome.standard, outcome.export, outcome.paired
    simulation = Simulation.of(paired) if not standard.oracle.random else None
    if simulation and outcome.unit and quantised.is_comparable(outcome, simulation):
        return quantised.assess(outcome, simulation, roster, notes, lambda: counterpart_of(standard), shaped)
    outcome = _accounted(outcome, shaped)
    standard = outcome.standard
    if simulation and not outcome.unit and quantised.is_comparable(outcome, simulation):
        outcome, notes = quantised.assess(outcome, simulation, roster, notes, None, shaped)
    else:
        trials, ran = steps.run_targets(standard, paired, roster)
        outcome = dataclasses.replace(outcome, trials=trials)
        notes = steps.explain(outcome, notes + ran + _idle_labels(outcome))
    return outcome, notes + unexplained(outcome, [*export.findings, *notes.findings])


def _accounted(outcome: Outcome, shaped: Collection[str]) -> Outcome:
    """A given file's weights are compared while its counterpart is exported."""
    standard, export, paired = outcome.standard, outcome.export, outcome.paired
    foreign = paired and outcome.session.options.onnx and not outcome.unit
    compare = weighing.comparison(standard.source, paired.file) if paired and foreign else lambda: None
    with begun(outcome.session.workers, functools.cache(compare), now=not outcome.is_heavy) as weights:
        standard, account = with_witnesses(
            standard, paired, shaped, lambda: bool((report := weights()) and report.stale), conversion=export.token
        )
        return Outcome(standard, export, paired, (), weights(), account)


def _idle_labels(outcome: Outcome) -> Notes:
    return Notes(
        unchecked=["Accuracy, as --labels is for a quantised file."] * (outcome.standard.work.labels is not None)
    )


def export(session: Session, form: Form) -> Iterator[Result]:
    source = _load(session, form, exports=True)
    promises.expectations(source)  # a name that is no output is misuse here too
    export = _obtain(source)
    paired = _pair(source, export)
    yield Result(_unrun(source, export, paired), _interface(paired, ()) + _of_cut(source))


def _for_pinned_releases(
    source: Subject, export: Export, paired: Paired | None, roster: Roster, work: Casework
) -> tuple[Export, Paired | None]:
    options, pinned = source.session.options, [target for target in roster.onnx_on_cpu if target.version]
    own = isinstance(source, TfModel) and not (options.onnx or options.stock) and options.opset == Options.opset
    refusing = (
        [t for t in pinned if not reexport.runs(paired, t, work.cases[0])] if own and paired and work.cases else []
    )
    if not (
        refusing and isinstance(source, TfModel) and (older := reexport.older_opset(source, pinned, work.cases[0]))
    ):
        return export, paired
    export = exporting.export(source, older[0])
    said = of_file.older_opset(older[0], options.opset, [*map(str, refusing)])
    return dataclasses.replace(export, findings=(*export.findings, said)), _pair(source, export)


def _of_cut(source: Subject) -> Notes:
    if not (isinstance(source, TfModel) and (source.session.options.from_ or source.session.options.to)):
        return Notes()
    kept, total = (validity.weight_count(each.graph, each.graph.nodes) for each in (source, source.uncut))
    return Notes([of_file.cut_drops_weights(kept, total)] * (2 * kept < total))


def _interface(paired: Paired | None, shaped: Collection[str]) -> Notes:
    return Notes(interface.findings(paired, shaped) if paired else ())


def _unrun(source: Subject, export: Export, paired: Paired | None) -> Outcome:
    return Outcome(Standard.of(source, Casework(Coverage(source.graph))), export, paired)


def _load(session: Session, form: Form, exports: bool) -> Subject:
    session.progress.begin("loading the model")
    options = session.options
    if options.python and exports and not options.onnx:
        tensorflow_worker(session.workers).start()
    if options.onnx or form.kind == "onnx":
        session.workers.get("onnx").start().notify(call(checker.about))
    session = steps.with_environment(session, tensorflow=form.kind != "onnx")
    if form.kind != "onnx":
        return TfModel(session, form)
    try:
        return open_source(session, form.path, None if options.onnx else session.staging / exporting.NAME)
    except Unreadable as reason:
        raise UsageError(f"{form.path} {reason}.", "Export or copy it again.") from reason


def _start_runtimes(session: Session, roster: Roster) -> None:
    """Only once the source is loaded, or they would slow TensorFlow's import, which everything waits for."""
    for target in roster.onnx_on_cpu:
        with contextlib.suppress(Stopped):
            session.workers.of(target).start().notify(call(adapters.about, target.runtime.adapter))


def _obtain(source: Subject) -> Export:
    if given := source.session.options.onnx:
        return exporting.examine(source.session, source, Path(given))
    made = exporting.validate(source, source) if isinstance(source, OnnxFile) else exporting.export(source)
    findings = tuple(finding.but(next=of_precision(source) or finding.next) for finding in made.findings)
    return dataclasses.replace(made, findings=findings)


def _pair(source: Subject, export: Export) -> Paired | None:
    if export.file is None:
        return None
    unit = converted_unit(source, export.file) if source.session.options.onnx else None
    return Paired.of(source, export.file, export.states, unit)


def _without_reference(
    form: Form, source: Subject, export: Export, paired: Paired | None, roster: Roster
) -> Result | None:
    """An ONNX source's reference is a runtime without its optimiser, which may refuse the file."""
    stand_in, alone = targets.stand_in(), not source.session.options.onnx
    if not isinstance(source, OnnxFile):
        return None
    if alone and export.file is None:
        return Result(_unrun(source, export, paired))
    if alone and roster.targets == (stand_in,):
        message = f"--on {stand_in} would compare the file with itself, as that is its reference."
        raise UsageError(message, f"Add {targets.onnx_choices()}.")
    source.session.progress.begin("running the reference")
    try:
        source.reference().load().close()
    except Stopped as stop:
        if stop.status in REFUSALS and not alone:
            message = f"{form.path} cannot be the source, as {stand_in.runtime.title} refuses it: {gist(stop.message)}."
            raise UsageError(message, "Check it alone first.") from stop
        if stop.status not in REFUSALS or all(target.name != stand_in.name for target in roster.targets):
            raise
        case = Case("loading", ({},))
        trial = Trial(stand_in, source, paired, stops={case: stop})
        unchecked = ["Every other target, as there is no reference to hold it against."]
        notes = Notes([explain_unloadable(trial, case, invalid=bool(export.findings))], unchecked)
        return Result(dataclasses.replace(_unrun(source, export, paired), trials=[trial]), notes)
    return None


def _counterpart(paired: Paired | None) -> Counterpart | None:
    if not (paired and paired.source.session.options.onnx):
        return None
    names = {link.source.name: link.onnx.name for link in paired.inputs.links}
    return Counterpart(paired.file.graph, names, converted=paired.unit is not None)


def _most_rows(room: Room, source: Subject, paired: Paired | None, shapes: Mapping[str, tuple[int, ...]]) -> int:
    inputs = max((math.prod(shapes[p.name]) * numpy_dtype(p.dtype).itemsize for p in source.inputs), default=0)
    theirs = {link.onnx.name: shapes[link.source.name] for link in paired.inputs.links} if paired else {}
    return room.most_rows(paired.file.model if paired and paired.runnable else None, theirs, inputs)


def _choose_cases(
    planner: Planner, source: Subject, paired: Paired | None, roster: Roster, room: Room
) -> tuple[Casework, Notes]:
    source.session.progress.begin("running the reference")
    # The ONNX runtimes are idle while TensorFlow works through the cases.
    idle = roster.onnx_on_cpu if isinstance(source, TfModel) and paired and paired.runnable else []
    with loading_meanwhile(paired.file if paired else source, idle if not (paired and paired.file.is_heavy) else []):
        most_rows = functools.partial(_most_rows, room, source, paired)
        work = planner.run(paired.pinned_sizes() if paired else {}, _counterpart(paired), most_rows)
    findings = [of_model.about_inputs(text) for text in work.notes]
    if not work.cases:
        reason = "it did not finish" if work.rejection == "timeout" else str(work.rejection)
        findings.append(of_model.no_cases(reason, source.remedy(reason)))
    others = source.other_signatures if isinstance(source, TfModel) else []
    unchecked = [f"The signature {name}: pass --signature {name}." for name in others]
    return work, Notes(findings, unchecked, cut_short=work.cut_short)
