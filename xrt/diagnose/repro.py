"""Write a repro folder, and keep it only if its script really shows the fault."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from xrt.core.cases import Case
from xrt.core.report import Environment, Finding, Kind
from xrt.core.targets import Target
from xrt.core.tensors import Array
from xrt.core.wording import printable
from xrt.diagnose import scripts
from xrt.diagnose.excerpt import Excerpt
from xrt.diagnose.reduce import Part
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.paired import Paired
from xrt.judge.margins import margins
from xrt.judge.standard import Standard
from xrt.sources.subject import Subject, TfModel, describe
from xrt.storage.folder import write_npz
from xrt.workers.requests import call
from xrt.workers.session import Session

FOLDER = "repro"


def _shows(session: Session, finding: Finding, folder: Path, python: str) -> str | None:
    """What the script prints, if it shows this sort of fault."""
    env = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2", "RUST_BACKTRACE": "0", "PYTHONDONTWRITEBYTECODE": "1"}
    if paths := env.get("PYTHONPATH"):  # the script runs in another folder
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    try:  # straight to the child, so that a time-out leaves no process behind
        done = subprocess.run(
            [python, "repro.py", "--child"],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=max(1.0, session.clock.left),
        )
    except subprocess.TimeoutExpired:
        return None
    stops = finding.kind in (Kind.CANNOT_RUN, Kind.CRASH)
    if done.returncode in (0, *scripts.NO_RESULT) or stops == (done.returncode == scripts.WRONG):
        return None
    return done.stdout.strip() or "\n".join(done.stderr.strip().splitlines()[-6:])


def _write(session: Session, finding: Finding, script: str, fill: Callable[[Path], None], target: Target) -> str | None:
    session.progress("confirming the repro")
    draft, root = Path(tempfile.mkdtemp(prefix="repro-", dir=session.scratch)), session.staging / FOLDER
    fill(draft)
    (draft / "repro.py").write_text(script, encoding="utf-8")
    python = target.env.python or (None if target.reads_onnx else session.options.interpreter)
    if (said := _shows(session, finding, draft, python or sys.executable)) is None:
        return None
    (draft / "bug-report.md").write_text(_bug_report(_environment(session, target), finding, said), encoding="utf-8")
    folder = root / str(2 + sum(entry.is_dir() for entry in root.iterdir())) if (root / "repro.py").exists() else root
    folder.mkdir(exist_ok=True)
    for file in draft.iterdir():
        shutil.move(file, folder)
    return (folder / "repro.py").relative_to(session.staging).as_posix()


def _environment(session: Session, target: Target) -> Environment:
    """The versions that show the fault."""
    releases, versions = target.runtime.releases, session.environment.versions
    if not (releases and target.version):
        return session.environment
    others = {name: version for name, version in versions.items() if name not in target.runtime.packages}
    return session.environment.but(versions={releases.wheel: target.version, **others})


def keep_cured(session: Session, model: OnnxModel) -> str | None:
    """Save the file with its cure made. Only the first is kept, which is the delivered file's."""
    path = session.staging / FOLDER / "cured.onnx"
    if path.exists():
        return None
    path.parent.mkdir(exist_ok=True)
    model.save(path)
    return path.relative_to(session.staging).as_posix()


def _indented(text: str) -> str:
    return "\n".join("    " + printable(line) for line in text.split("\n"))


def _bug_report(environment: Environment, finding: Finding, output: str) -> str:
    """Everything from the model goes in indented blocks, where Markdown reads nothing as markup."""
    versions = [f"{name} {version}" for name, version in environment.versions.items()]
    facts = [f"Python {environment.python} on {environment.platform}", *versions, *environment.plugins]
    facts += [f"{name}={value}" for name, value in environment.flags.items()]
    summary = [
        finding.message,
        *([f"Evidence: {finding.why}."] if finding.why else []),
        f"Ops: {', '.join(finding.ops)}",
    ]
    sections = {
        "What happens": "\n".join(summary),
        "To reproduce": "python repro.py    # with the files in this folder; exits 1 while the fault stands",
        "Output": output,
        "Versions": "\n".join(facts),
    }
    body = "\n\n".join(f"## {title}\n\n{_indented(text)}" for title, text in sections.items())
    return f"# Bug report for {finding.culprit}\n\n{body}\n"


def _whole(standard: Standard, paired: Paired, case: Case) -> tuple[dict[str, Array], tuple[list[str], list[str]]]:
    """The failing case in the file's own names and layouts, call by call."""
    expected, allowed = margins(standard, paired, case) if case in standard.oracle.reference else ({}, {})
    links, arrays = [link for link in paired.outputs.links if link.source.name not in standard.oracle.random], {}
    for index, feeds in enumerate(case.calls):
        arrays.update({f"{index}:{name}": array for name, array in paired.feeds(feeds).items()})
        for link in links if expected else ():
            key = link.source.name + (f" (call {index + 1})" if index else "")
            for prefix, array in (("", expected[key]), ("allowed:", allowed[key])):
                arrays[f"{prefix}{index}:{link.onnx.name}"] = link.forward(array)
    arrays.update({f"initial:state_{index}_in": state["initial"] for index, state in enumerate(paired.source.states)})
    order = {port.name: index for index, port in enumerate(paired.source.inputs + paired.source.outputs)}
    inputs, outputs = (
        [k.onnx.name for k in sorted(side, key=lambda k: order[k.source.name])] for side in (paired.inputs.links, links)
    )
    return arrays, (inputs, outputs)


def for_onnx(
    standard: Standard,
    finding: Finding,
    target: Target,
    part: Excerpt,
    expected: Array,
    allowed: Array,
    paired: Paired,
    case: Case,
) -> str | None:
    whole, names = _whole(standard, paired, case)
    inputs, output = [port.name for port in part.model.inputs], part.model.graph.outputs[0]
    if output in inputs:  # an op was lost at an input, so there is no node to cut out
        return for_calls(standard, paired, case, finding, target)

    def fill(folder: Path) -> None:
        part.model.save(folder / "model.onnx")
        write_npz(
            folder / "io.npz", {**{n: part.feeds[n] for n in inputs}, output: expected, f"allowed:{output}": allowed}
        )
        write_npz(folder / "whole.npz", whole)

    settings = paired.file.over(part.model).settings(target)
    script = scripts.onnx_script(finding.message, target, (inputs, [output]), names, len(case.calls), settings)
    return _write(standard.session, finding, script, fill, target)


def for_calls(standard: Standard, paired: Paired, case: Case, finding: Finding, target: Target) -> str | None:
    """A repro on the whole model, for a fault that no part of it shows."""
    whole, names = _whole(standard, paired, case)

    def fill(folder: Path) -> None:
        paired.file.model.save(folder / "model.onnx")
        write_npz(folder / "whole.npz", whole)

    script = scripts.onnx_script(finding.message, target, None, names, len(case.calls), paired.file.settings(target))
    return _write(standard.session, finding, script, fill, target)


def for_source(source: Subject, finding: Finding, target: Target, part: Part, allowed: Array) -> str | None:
    assert isinstance(source, TfModel)
    session, graph = source.session, source.session.scratch / "graph.pb"
    request = call(describe.write_part, source.spec, part.feeds, [part.fetch], str(graph))
    names, weights = session.request(source.worker, request)
    feeds, output = {names[name]: array for name, array in {**part.feeds, **weights}.items()}, names[part.fetch]

    def fill(folder: Path) -> None:
        shutil.move(graph, folder / "graph.pb")
        write_npz(folder / "io.npz", {**feeds, output: part.expected, f"allowed:{output}": allowed})

    script = scripts.source_script(finding.message, target, list(feeds), output)
    return _write(session, finding, script, fill, target)
