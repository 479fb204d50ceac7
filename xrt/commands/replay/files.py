"""The ONNX files of a replay: the recorded one, and the one being run, which may be another."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xrt.commands.replay.recording import Recording
from xrt.commands.replay.source import RecordedSource
from xrt.core.cases import Port, match_port
from xrt.formats.onnx import exporting
from xrt.formats.onnx import model as onnx_file
from xrt.formats.onnx.exporting import NAME as EXPORT
from xrt.formats.onnx.model import Unreadable
from xrt.formats.paired import Paired
from xrt.formats.pairing import Link, Side
from xrt.sources.subject import OnnxFile
from xrt.storage import archive
from xrt.workers.session import Session


def is_recorded(path: Path, recording: Recording) -> bool:
    """Whether `path`, with the data files beside it, is byte for byte what the check ran."""
    if recording.file is None:
        return False
    files = {path if name == EXPORT else path.parent / name: value for name, value in recording.file.checksums.items()}
    return all(file.is_file() and archive.checksum(file) == value for file, value in files.items())


def require_readable(run: Path) -> None:
    """A `model.onnx` that was replaced is checked as it is. One that was lost or cut short is a bad copy."""
    if not (run / EXPORT).is_file():
        raise archive.damaged(run, f"{EXPORT} is missing")
    try:
        onnx_file.data_files(onnx_file.parse(run / EXPORT), run / EXPORT)
    except Unreadable as reason:
        raise archive.damaged(run, f"{EXPORT} {reason}") from reason


def _side(plain: Mapping[str, Any], sources: Sequence[Port], files: Sequence[Port]) -> Side:
    ours, theirs = ({port.name: port for port in ports} for ports in (sources, files))
    links = [Link(ours[a], theirs[b], how, tuple(perm) if perm else None) for a, b, how, perm in plain["links"]]
    return Side(links, [], [ours[name] for name in plain["missing"]], [theirs[name] for name in plain["extra"]])


def pair_as_recorded(source: RecordedSource, file: OnnxFile, recording: Recording) -> Paired:
    """Pairing by value again would let a runtime that swaps two outputs pair them to suit itself."""
    assert recording.file is not None
    states = {state["output"]: state["input"] for state in recording.file.states}
    paired = Paired.of(source, file, states, recording.file.unit)
    if not (pairing := recording.file.pairing):
        return paired
    inputs = _side(pairing["inputs"], source.inputs, file.inputs)
    return dataclasses.replace(paired, inputs=inputs, outputs=_side(pairing["outputs"], source.outputs, file.outputs))


def names_that_apply(recording: Recording, file: OnnxFile) -> dict[str, dict[str, str]]:
    """The recorded --map and --state pairs, without those that name nothing in another file."""
    ports = file.inputs + file.outputs + recording.inputs + recording.outputs
    return {
        "map": {a: b for a, b in recording.options["map"].items() if match_port(b, file.inputs + file.outputs)},
        "state": {
            output: input_
            for output, input_ in recording.options["state"].items()
            if all(any(match_port(name, [port]) for port in ports) for name in (output, input_))
        },
    }


class Original:
    """The recorded file, opened only if it is needed, and only if it is intact and had agreed with the reference."""

    def __init__(self, run: Path, recording: Recording, session: Session) -> None:
        self._path, self._recording, self._session = run / EXPORT, recording, session
        self.usable = bool(recording.file and recording.file.agreed) and is_recorded(self._path, recording)

    @functools.cached_property
    def paired(self) -> Paired:
        names = {name: self._recording.options[name] for name in ("map", "state")}
        session = self._session.with_options(**names)
        file = exporting.open_file(session, self._path)
        return pair_as_recorded(RecordedSource(session, self._recording), file, self._recording)
