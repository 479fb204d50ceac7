"""Write a repro folder, and keep it only if its script really shows the fault."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from xrt.core.cases import Case
from xrt.core.environment import Plugin
from xrt.core.report import Finding
from xrt.core.targets import ORT_NOOPT, Target
from xrt.core.tensors import Array
from xrt.diagnose import scripts
from xrt.diagnose.cause import Excerpt
from xrt.diagnose.reduce import Part
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.paired import Paired
from xrt.judge.lab import Lab
from xrt.sources.subject import TfModel
from xrt.storage.folder import write_npz

_NAMES_IN_REPORT = ("tensorflow", "keras", "tf2onnx", "onnx", "tract", "numpy")
# Signs that the script itself failed, which is no proof of the fault.
_OWN_ERRORS = (
    "ModuleNotFoundError",
    "NameError",
    "SyntaxError",
    "KeyError",
    "IndexError",
    "FileNotFoundError",
    "AttributeError",
)


def _write(
    lab: Lab, finding: Finding, script: str, fill: Callable[[Path], None], python: str = sys.executable
) -> str | None:
    lab.bench.progress("confirming the repro")
    root = lab.folder / "repro"
    folder = root / str(2 + sum(entry.is_dir() for entry in root.iterdir())) if root.exists() else root
    folder.mkdir()
    confirmed = False
    try:
        fill(folder)
        (folder / "repro.py").write_text(script, encoding="utf-8")
        deadline = lab.bench.clock.deadline
        limit = min(lab.bench.clock.timeout, max(1.0, deadline - time.monotonic()) if deadline else np.inf)
        env = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2", "RUST_BACKTRACE": "0"}
        # Straight to the child, so that a time-out leaves no process behind.
        done = subprocess.run(
            [python, "repro.py", "--child"],
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit,
        )
        said = done.stdout.strip() or "\n".join(done.stderr.strip().splitlines()[-6:])
        expects_error = finding.kind in ("cannot-run", "crash")
        confirmed = done.returncode != 0 and (
            not any(name in said for name in _OWN_ERRORS) if expects_error else "should" in done.stdout
        )
        (folder / "bug-report.md").write_text(_bug_report(lab, finding, said), encoding="utf-8")
    except subprocess.TimeoutExpired:
        pass
    finally:
        if not confirmed:
            shutil.rmtree(folder)
    return (folder / "repro.py").relative_to(lab.folder).as_posix() if confirmed else None


def _indented(text: str) -> str:
    return "\n".join("    " + line for line in text.splitlines())


def _bug_report(lab: Lab, finding: Finding, output: str) -> str:
    """Everything from the model goes in indented blocks, where Markdown reads nothing as markup."""
    environment = lab.environment
    versions = [
        f"{name} {version}" for name, version in environment.versions.items() if name.startswith(_NAMES_IN_REPORT)
    ]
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


def _whole(lab: Lab, paired: Paired, case: Case) -> tuple[dict[str, Array], tuple[list[str], list[str]]]:
    """The failing case in the file's own names and layouts, call by call."""
    oracle, arrays = lab.oracle_in(lab.unit), {}
    links = [link for link in paired.outputs.links if link.source.name not in oracle.random]
    for call, feeds in enumerate(case.calls):
        arrays.update({f"{call}:{name}": array for name, array in paired.feeds(feeds).items()})
        for link in links if case in oracle.reference else ():
            key = link.source.name + (f" (call {call + 1})" if call else "")
            allowance, value = oracle.allowances(case, 2)[key], oracle.reference[case][key]
            allowed = np.where(allowance.unjudged | allowance.unstable, np.inf, allowance.amount)
            allowed = allowed.sum(-1) if value.dtype.kind == "c" else allowed
            for prefix, array in (("", value), ("allowed:", allowed)):
                arrays[f"{prefix}{call}:{link.onnx.name}"] = array.transpose(link.perm) if link.perm else array
    arrays.update({f"initial:state_{index}_in": state["initial"] for index, state in enumerate(lab.source.states)})
    order = {port.name: index for index, port in enumerate(lab.source.inputs + lab.source.outputs)}
    inputs, outputs = (
        [k.onnx.name for k in sorted(side, key=lambda k: order[k.source.name])] for side in (paired.inputs.links, links)
    )
    return arrays, (inputs, outputs)


def _save(model: OnnxModel, path: Path) -> None:
    proto = model.standalone()
    large = sum(constant.size for constant in model.graph.constants.values()) > 2**28
    onnx.save(proto, path, save_as_external_data=large, location=path.name + ".data")


def for_onnx(
    lab: Lab,
    finding: Finding,
    target: Target,
    part: Excerpt,
    expected: Array,
    allowed: Array,
    paired: Paired | None,
    case: Case,
) -> str | None:
    assert paired is not None
    whole, names = _whole(lab, paired, case)
    inputs, output = [port.name for port in part.model.inputs], part.model.graph.outputs[0]
    if output in inputs:  # an op was lost at an input, so there is no node to cut out
        return for_calls(lab, paired, case, finding, target)

    def fill(folder: Path) -> None:
        _save(part.model, folder / "model.onnx")
        write_npz(
            folder / "io.npz", {**{n: part.feeds[n] for n in inputs}, output: expected, f"allowed:{output}": allowed}
        )
        write_npz(folder / "whole.npz", whole)

    return _write(
        lab, finding, scripts.onnx_script(finding.message, target, (inputs, [output]), names, len(case.calls)), fill
    )


def for_calls(lab: Lab, paired: Paired, case: Case, finding: Finding, target: Target = ORT_NOOPT) -> str | None:
    """A repro on the whole model, for a fault that no part of it shows."""
    whole, names = _whole(lab, paired, case)

    def fill(folder: Path) -> None:
        _save(paired.file.model, folder / "model.onnx")
        write_npz(folder / "whole.npz", whole)

    return _write(lab, finding, scripts.onnx_script(finding.message, target, None, names, len(case.calls)), fill)


def for_tensorflow(
    lab: Lab, finding: Finding, target: Target, plugin: Plugin | None, part: Part, allowed: Array
) -> str | None:
    source, graph = lab.source, lab.bench.scratch / "graph.pb"
    assert isinstance(source, TfModel)
    arguments = {"spec": source.spec, "feeds": part.feeds, "fetches": [part.fetch], "path": str(graph)}
    written = lab.bench.clock.request(source.worker, "sources.tensorflow.describe.write_part", **arguments)
    names = written["names"]
    feeds = {names[name]: array for name, array in {**part.feeds, **written["weights"]}.items()}
    output = names[part.fetch]

    def fill(folder: Path) -> None:
        shutil.move(graph, folder / "graph.pb")
        write_npz(folder / "io.npz", {**feeds, output: part.expected, f"allowed:{output}": allowed})

    script = scripts.tensorflow_script(finding.message, target, plugin is not None, list(feeds), output)
    return _write(lab, finding, script, fill, lab.bench.python or sys.executable)
