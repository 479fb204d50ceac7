"""Every option, declared once. The flags, the configuration's keys and the API's keywords are made from this.

After a change here, run `python -m scripts.keywords`.
"""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from xrt.core.errors import UsageError

StrPath = str | os.PathLike[str]
# The opsets that tf2onnx can write and every runtime here can read.
OPSETS = range(7, 19)
# Where --help shows a flag.
MODEL, INPUTS, TARGETS, VERDICT, OUTPUT, PROJECT = "Model", "Inputs", "Targets", "Verdict", "Output", "Project"
EVERY = "export replay op"


@dataclass(frozen=True)
class Flag:
    """How an option is written. `xrt check` takes every one, and `also` names the other commands that do."""

    help: str
    metavar: str
    panel: str
    also: str = ""
    # For NAME=TEXT, what reads TEXT.
    parse: Callable[[str], Any] | None = None
    # Whether --no-NAME can turn off what the configuration turns on.
    negatable: bool = False
    # bool, int, float, str, PathLike, Sequence or Mapping.
    kind: type = os.PathLike

    def is_for(self, command: str) -> bool:
        return command in ("check", *self.also.split())


def _option(default: Any, *flag: Any, **more: Any) -> Any:
    notes = {"flag": Flag(*flag, **more)}
    return field(default_factory=dict, metadata=notes) if default == {} else field(default=default, metadata=notes)


def _shape(text: str) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in text.strip("[]() ").replace("x", ",").split(",") if size.strip())
    if any(size < 1 for size in sizes):
        raise ValueError(text)
    return sizes


def _interval(text: str) -> tuple[float, float]:
    low, high = text.split(":")
    return float(low or "-inf"), float(high or "inf")


def _values(text: str) -> tuple[str, ...]:
    return tuple(text.split(","))


def _name(text: str) -> str:
    if not text:
        raise ValueError(text)
    return text


@dataclass(frozen=True)
class Options:
    """Each field is the command-line option of the same name; docs/commands.md describes them."""

    onnx: StrPath | None = _option(None, "Check this file against MODEL instead of exporting.", "FILE", MODEL, "replay")
    # Each is PATH, NAME=PATH, or a mapping from input names to arrays.
    inputs: Sequence[StrPath | Mapping[str, Any]] = _option((), "Your own inputs.", "[NAME=]PATH", INPUTS, "op")
    only_inputs: bool = _option(False, "Run no generated inputs beside yours.", "", INPUTS)
    on: Sequence[str] = _option((), "Replaces the default targets: {targets} or all.", "TARGET", TARGETS, "replay op")
    shape: Mapping[str, Sequence[int]] = _option({}, "An input's shape.", "x=1,224,224,3", INPUTS, "export op", _shape)
    range: Mapping[str, tuple[float, float]] = _option({}, "An input's range.", "x=0:255", INPUTS, "op", _interval)
    value: Mapping[str, Sequence[Any]] = _option({}, "An input's fixed value.", "x=0.6,0.7", INPUTS, "op", _values)
    expect: Mapping[str, tuple[float, float]] = _option({}, "An output's range.", "y=0:1", VERDICT, parse=_interval)
    from_: Sequence[str] = _option((), "Start the graph at this tensor or layer.", "TENSOR", MODEL, "export")
    to: Sequence[str] = _option((), "End the graph at this tensor or layer.", "TENSOR", MODEL, "export")
    map: Mapping[str, str] = _option({}, "Pair a source name with an ONNX name.", "SOURCE=ONNX", MODEL, "replay", _name)
    state: Mapping[str, str] = _option({}, "Feed an output to the next call.", "OUTPUT=INPUT", MODEL, "replay", _name)
    stock: bool = _option(False, "Export as the tf2onnx command does, with no mending.", "", MODEL, "export")
    thorough: bool = _option(False, "More cases, extreme values included.", "", INPUTS, negatable=True)
    strict: bool = _option(False, "Warnings fail too.", "", VERDICT, f"{EVERY} doctor", negatable=True)
    python: StrPath | None = _option(None, "Run the source in this interpreter.", "PATH", MODEL, "export op doctor")
    out: StrPath | None = _option(None, "The run folder; default exports/<model name>/.", "DIR", OUTPUT, EVERY)
    atol: float | None = _option(None, "With --rtol, replaces the measured allowance.", "X", VERDICT, "replay op")
    rtol: float | None = _option(None, "The allowance is then atol + rtol * abs(reference).", "X", VERDICT, "replay op")
    signature: str | None = _option(None, "The SavedModel signature to check.", "NAME", MODEL, "export")
    opset: int = _option(18, "The ONNX opset to export.", "N", MODEL, "export")
    seed: int = _option(0, "The seed of generated inputs.", "N", INPUTS, "op")
    timeout: float = _option(600.0, "The longest one step may take.", "SECONDS", VERDICT, EVERY)
    diagnosis_time: float = _option(120.0, "The time to spend explaining a failure.", "SECONDS", VERDICT, "replay")
    no_cache: bool = _option(False, "Run again even if nothing has changed.", "", OUTPUT, "export")
    trust: bool = _option(False, "Allow code stored in a model file to run.", "", MODEL, "export")
    # Known findings, which have no flag. Each has the keys of `Acceptance`.
    accepted: Sequence[Mapping[str, Any]] = ()
    # New options go last, as callers may give the others by position.
    float32: bool = _option(False, "Export and check a mixed-precision Keras model in float32.", "", MODEL, "export")
    versions_from: StrPath | None = _option(
        None, "Pin the targets as this Cargo.lock, requirements or lock file does.", "FILE", TARGETS, "replay"
    )
    pulse: int | None = _option(None, "The frames in one pulse of a target that streams.", "N", TARGETS, "replay")
    pulse_axis: int | None = _option(None, "The axis to stream along; default the free one.", "N", TARGETS, "replay")
    cost: bool = _option(False, "Time each target alone, and show size, load time and latency.", "", TARGETS, "replay")
    labels: StrPath | None = _option(
        None, "The class of each row of your inputs, for a quantised file.", "PATH", INPUTS
    )
    max_drop: float | None = _option(
        None, "What a quantised file may lose: 0.01 of accuracy, or 0.03 without --labels.", "SHARE", VERDICT, "replay"
    )
    chunk: int | None = _option(None, "Feed your inputs through the state, this many frames a call.", "N", INPUTS)

    def __post_init__(self) -> None:
        for name, flag in FLAGS.items():
            if flag.kind is Sequence and isinstance(given := getattr(self, name), str | os.PathLike | Mapping):
                object.__setattr__(self, name, (given,))
        self._check_numbers()
        if self.only_inputs and not self.inputs:
            raise UsageError("--only-inputs leaves nothing to run.", "Add --inputs PATH, or drop --only-inputs.")
        if self.labels and not self.inputs:
            raise UsageError("--labels has no rows to label.", "Add --inputs PATH.")
        if self.stock and self.onnx:
            raise UsageError("--stock asks for an export, and --onnx for none.", "Drop one of them.")

    def _check_numbers(self) -> None:
        if self.opset not in OPSETS:
            raise UsageError(f"--opset {self.opset} is out of range.", f"tf2onnx writes {OPSETS[0]} to {OPSETS[-1]}.")
        for name in ("atol", "rtol", "seed", "diagnosis_time", "pulse_axis"):
            if (number := getattr(self, name)) is not None and not 0 <= number < math.inf:
                raise UsageError(f"--{spelling(name)} {number} is out of range.", "Give a number from 0 up.")
        if self.max_drop is not None and not 0 <= self.max_drop <= 1:
            raise UsageError(f"--max-drop {self.max_drop:g} is no share.", "Give a number from 0 to 1: 0.01 is 1%.")
        if small := next(
            (name for name in ("pulse", "chunk") if getattr(self, name) is not None and getattr(self, name) < 1), None
        ):
            raise UsageError(f"--{small} {getattr(self, small)} holds no frame.", "Give a number from 1 up.")
        if not self.timeout > 0:
            raise UsageError(f"--timeout {self.timeout:g} leaves no time.", "Give the seconds that one step may take.")
        for option, ranges in (("range", self.range), ("expect", self.expect)):
            for name, (low, high) in ranges.items():
                if not low <= high:
                    raise UsageError(f"--{option} {name}={low:g}:{high:g} is empty.", "Put the lower bound first.")

    @property
    def interpreter(self) -> str | None:
        """--python as an absolute path. Links are kept, as a virtual environment's interpreter is one."""
        return os.path.abspath(shutil.which(self.python) or self.python) if self.python else None

    @property
    def tolerance(self) -> tuple[float, float] | None:
        return None if self.atol is None and self.rtol is None else (self.atol or 0.0, self.rtol or 0.0)


def _kind(hint: Any) -> type:
    parts = [get_origin(part) or part for part in (get_args(hint) if isinstance(hint, UnionType) else [hint])]
    return os.PathLike if os.PathLike in parts else parts[0]


_HINTS = get_type_hints(Options)
FLAGS = {f.name: replace(f.metadata["flag"], kind=_kind(_HINTS[f.name])) for f in fields(Options) if f.metadata}
# These belong to a whole command, not to one model's check.
REPORTS = {
    "json": Flag("Write the report as JSON; - is standard output.", "FILE", OUTPUT, f"{EVERY} doctor"),
    "junit": Flag("Write the report as JUnit XML.", "FILE", OUTPUT, EVERY),
    "html": Flag("Write the report as one offline HTML page.", "FILE", OUTPUT, EVERY),
    "markdown": Flag("Write the report as Markdown.", "FILE", OUTPUT, EVERY),
}
COMMAND_FLAGS = REPORTS | {
    "jobs": Flag("Check this many models at once; default 1.", "N", PROJECT, kind=int),
    "scheduler": Flag("Check the models on this Dask cluster.", "ADDRESS", PROJECT, kind=str),
}
EVERY_FLAG = {
    **FLAGS,
    **COMMAND_FLAGS,
    "config": Flag("Read the settings from this TOML file.", "FILE", PROJECT, "export"),
    "watch": Flag("Keep running, and check again whenever a model or its data changes.", "", PROJECT, kind=bool),
    "no_config": Flag("Ignore the settings in pyproject.toml.", "", PROJECT, "export", kind=bool),
}


def spelling(name: str) -> str:
    """A field's name as a flag or a configuration key."""
    return name.rstrip("_").replace("_", "-")


def parse_pairs(option: str, texts: Iterable[str]) -> dict[str, Any]:
    """The NAME=... values of a repeatable option."""
    flag, parsed = FLAGS[option], {}
    assert flag.parse
    for text in texts:
        name, equals, rest = text.partition("=")
        try:
            parsed[_name(name if equals else "")] = flag.parse(rest)
        except ValueError:
            raise UsageError(f"--{option} {text} cannot be read.", f"Write it as --{option} {flag.metavar}.") from None
    return parsed
