"""What a runtime or a file format tells xrt about itself, and what its adapter is given.

An adapter is a module with `load(request)`, imported only in a worker. What that returns needs only `run(feeds)`;
`workers/adapters.py` has the optional methods, with their defaults.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# The format of the runtime that runs the source itself.
SOURCE = "tensorflow"


@dataclass(frozen=True)
class Format:
    """A kind of file that runtimes read. One with a `converter` is made from the ONNX file, or any cut of it.

    The converter is a module with `convert(onnx_path, path)`, imported in the worker of the runtime that reads it.
    """

    name: str
    suffix: str = ""
    converter: str | None = None
    # Who makes the converter, if not the runtime's own family. A fault could then be either's.
    family: str | None = None


@dataclass(frozen=True)
class Mode:
    name: str
    # It runs each op as written, with no optimiser.
    plain: bool = False
    # Whether --on takes it.
    listed: bool = True
    # It runs a Keras model's own Python, which may do something else when it is not traced.
    runs_python: bool = False
    # Whether `--on all` includes it. A form that a model must be converted to is checked only if it is named.
    implied: bool = True
    # The narrower float type that it computes in by design, and is judged in.
    unit: str | None = None
    # It is fed in pulses: its settings have `pulse`, and in `axes` each input's axis or None.
    streams: bool = False
    # The suffix of a file that it makes, which its session's `keep(path)` puts in the run folder.
    file: str | None = None


@dataclass(frozen=True)
class Releases:
    """The wheel that pins a runtime's version, and the crates whose version in a Cargo.lock is the same."""

    wheel: str
    oldest: str = "0"
    crates: tuple[str, ...] = ()
    # Earlier releases install beside NumPy 2, and then do not import.
    numpy_2_from: str | None = None
    # Requirements of the wheel that are left out.
    without: tuple[str, ...] = ()


@dataclass(frozen=True)
class Switch:
    """Something that diagnosis tries turning off, by loading with `settings` or in another `mode`."""

    what: str
    # How a user turns it off.
    advice: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    mode: str | None = None
    # It is tried only in these modes, and only on nodes with a weight of this type.
    only_in: tuple[str, ...] | None = None
    only_for: str | None = None
    # The sentence for a fault that it cures. {} stands for the nodes.
    says: str | None = None
    # It lowers the precision of a quantised file by design; and does so as `vpmaddubsw` does, on some processors.
    lossy: bool = False
    saturates: bool = False


@dataclass(frozen=True)
class Passes:
    """Optimiser passes. Diagnosis finds the fewest that must be off, by loading with `settings["disable"]`."""

    names: tuple[str, ...]
    switch: Callable[[list[str]], Switch]
    only_in: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Devices:
    """A runtime's accelerators."""

    # The usual spelling of a kind and an index, which may be empty. Raises ValueError(problem, hint).
    spell: Callable[[str, str], str]
    # Those that join the default targets on this machine; the second argument is whether `all` was asked for.
    present: Callable[[bool, bool], Sequence[str]] = lambda nvidia, every: ()
    # Kinds that compute in half precision, whatever the model's.
    half: tuple[str, ...] = ()
    # How a user turns TF32 off on a device, and the variables that do so for a whole worker.
    tf32_advice: Callable[[str], str] = lambda device: "NVIDIA_TF32_OVERRIDE=0"
    tf32_variables: Mapping[str, str] = field(default_factory=dict)
    # What to install, for a machine whose NVIDIA GPU it cannot use; the argument is whether it lists one at all.
    nvidia: str | None = None
    install: Callable[[bool], str] = lambda listed: "install its GPU build"


@dataclass(frozen=True)
class Runtime:
    name: str
    format: str
    adapter: str
    # Runtimes of one family share code, so they are no witnesses for or against each other. It is the `culprit`.
    family: str = ""
    title: str = ""
    modes: tuple[Mode, ...] = (Mode(""),)
    default: bool = False
    # Distributions whose versions a report records.
    packages: tuple[str, ...] = ()
    # Its worker's interpreter, and what is set there and in a repro before it is imported.
    python: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    # The user's variables that change its results, with their effects.
    flags: Mapping[str, str] = field(default_factory=dict)
    # Op domains that it has beside ONNX's own.
    domains: tuple[str, ...] = ()
    switches: tuple[Switch | Passes, ...] = ()
    devices: Devices | None = None
    # A module with `compute(model, feeds)`, which lends its kernels for running a file one node at a time.
    kernels: str | None = None
    # The text of a repro's `run(path, feeds, outputs)`, from a mode and a device. The default imports the adapter.
    script: Callable[[str, str | None], str] | None = None
    releases: Releases | None = None
    # If one of its packages is installed, it is heard when others disagree, even if it is no target.
    witness: bool = False
    # Further files for a hand-over, by path, from the contents of `handover.json`, the version and the set-up.
    package: Callable[[Mapping[str, Any], str, Setup], Mapping[str, str]] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "family", self.family or self.name)
        object.__setattr__(self, "title", self.title or self.family)

    def mode(self, name: str) -> Mode:
        return next(mode for mode in self.modes if mode.name == name)

    @property
    def plain_mode(self) -> str:
        return next((mode for mode in self.modes if mode.plain), self.modes[0]).name


@dataclass(frozen=True)
class LoadRequest:
    path: str
    mode: str = ""
    device: str | None = None
    # Names in the file's order, for a runtime that keeps none.
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    # It is a few nodes cut out for diagnosis, and will see one set of shapes.
    part: bool = False
    tf32: bool = True
    settings: Mapping[str, Any] = field(default_factory=dict)
    # For the runtime that runs the source itself: how to open it.
    source: Any = None


@dataclass(frozen=True)
class Setup:
    """What a run took. `notice` is shown on the screen, and `mode` is the one that the asked mode came down to."""

    detail: str | None = None
    notice: str | None = None
    mode: str | None = None
    # A narrower float type that it chose by itself, and how a user turns that off. Its plain mode must do so.
    unit: str | None = None
    advice: str | None = None
    # It is planned anew whenever an input's shape changes.
    fixed_shapes: bool = False
    # It takes the file only without the shapes that are declared for inner tensors.
    undeclared: bool = False
    # By how many frames a stream's output lags.
    delay: int | None = None


@dataclass(frozen=True)
class Timing:
    """The median of `runs` calls, and what it took to be ready for the first."""

    load_seconds: float
    call_seconds: float
    runs: int


@dataclass(frozen=True)
class Placed:
    """How many ops ran on the device, and the types of those that ran elsewhere."""

    placed: int
    total: int
    elsewhere: tuple[str, ...] = ()


@dataclass(frozen=True)
class About:
    version: str | None = None
    devices: tuple[str, ...] = ()
