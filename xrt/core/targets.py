"""Targets: a runtime, a mode and a device, written RUNTIME[VERSIONS][:MODE][@DEVICE], and where each runs."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from xrt.core import registry
from xrt.core.errors import UsageError
from xrt.core.extension import SOURCE, Format, Mode, Runtime
from xrt.core.installation import Env, Plugin
from xrt.core.report import Culprit

_SPELLING = re.compile(rf"({registry.NAME})\s*([=<>!~][^:@]*)?(?::({registry.NAME}))?(?:@([A-Za-z_]\w*(?::\d+)?))?")


@dataclass(frozen=True)
class Target:
    name: str
    mode: str = ""
    device: str | None = None
    env: Env = dataclasses.field(default_factory=Env)
    # A PEP 440 specifier. Before a check runs, each becomes `==` one release, or the reason why that is `missing`.
    versions: str = ""
    missing: str | None = None
    # It is one release of a range.
    scanned: bool = False

    @classmethod
    def of(cls, runtime: Runtime, mode: str | None = None, device: str | None = None) -> Target:
        env = Env(runtime.python, tuple(runtime.variables.items()))
        return cls(runtime.name, runtime.modes[0].name if mode is None else mode, device, env)

    def __str__(self) -> str:
        return self.name + self.versions + self.label.removeprefix(self.name)

    @property
    def label(self) -> str:
        """Its name without versions, for a sentence that may hold for several."""
        return self.name + (f":{self.mode}" if self.mode else "") + (f"@{self.device}" if self.device else "")

    @property
    def is_one_release(self) -> bool:
        return re.fullmatch(r"==[^,*=]+", self.versions) is not None

    @property
    def version(self) -> str | None:
        return self.versions[2:] if self.is_one_release else None

    @property
    def traits(self) -> Mode:
        return self.runtime.mode(self.mode)

    @property
    def runtime(self) -> Runtime:
        return registry.installed().runtimes[self.name]

    @property
    def format(self) -> Format:
        return registry.installed().formats[self.runtime.format]

    @property
    def family(self) -> str:
        return self.runtime.family

    @property
    def reads_onnx(self) -> bool:
        return self.runtime.format != SOURCE

    @property
    def culprit(self) -> Culprit:
        """Who answers for its faults. With another family's converter on the way, that could be either."""
        return Culprit(self.family) if self.format.family in (None, self.family) else Culprit.UNKNOWN

    def in_mode(self, mode: str | None) -> Target:
        return self if mode is None else dataclasses.replace(self, mode=mode)

    def under(self, *plugins: Plugin) -> Target:
        return dataclasses.replace(self, env=dataclasses.replace(self.env, plugins=plugins))

    def on_cpu(self) -> Target:
        return dataclasses.replace(self.under(), device=None)

    def plain(self) -> Target:
        """The same runtime with as little as possible between the graph and its kernels."""
        return self.on_cpu().in_mode(self.runtime.plain_mode)


def known() -> list[Target]:
    return [Target.of(runtime, mode.name) for runtime in registry.runtimes() for mode in runtime.modes if mode.listed]


def everything() -> list[Target]:
    """What `all` stands for."""
    return [t for t in known() if t.traits.implied and (not t.runtime.witness or registry.is_present(t.runtime))]


def defaults() -> list[Target]:
    return [Target.of(runtime) for runtime in registry.runtimes() if runtime.default]


def of_source(mode: str | None = None) -> Target:
    """The runtime that runs the source itself."""
    return Target.of(next(runtime for runtime in registry.runtimes() if runtime.format == SOURCE), mode)


def stand_in() -> Target:
    """The plain way to run an ONNX file. It is the reference for one that has no source, and a suspect like any."""
    return Target.of(next(runtime for runtime in registry.runtimes() if runtime.kernels)).plain()


def parse_target(text: str) -> Target:
    match = _SPELLING.fullmatch(text.strip())
    name, versions, mode, device = match.groups() if match else ("", None, None, None)
    runtimes = registry.runtimes()
    runtime = ({r.family: r for r in reversed(runtimes)} | {r.name: r for r in reversed(runtimes)}).get(name)
    if runtime and (not mode or Target.of(runtime, mode) in known()):
        target = Target.of(runtime, mode, _device(runtime, device, text) if device else None)
        return dataclasses.replace(target, versions=_versions(runtime, versions, text)) if versions else target
    if not runtime and (reason := registry.installed().broken.get(name)):
        raise UsageError(f"--on {text}: {reason}.", "Mend or reinstall the package that adds it.")
    names = [str(target) for target in known()]
    near = difflib.get_close_matches(text, names, 1)
    raise UsageError(
        f"--on {text} is no target." + (f" Did you mean {near[0]}?" if near else ""),
        f"Choose from {', '.join(names)} and all; add a device after @, which `xrt doctor` lists.",
    )


def _versions(runtime: Runtime, versions: str, text: str) -> str:
    if runtime.releases is None:
        hint = "Install that version in an environment of its own, and pass --python." * (runtime.format == SOURCE)
        raise UsageError(
            f"--on {text}: xrt cannot install versions of {runtime.title}.", hint or "Leave the version out."
        )
    try:
        if any(each.operator == "===" for each in SpecifierSet(versions)):
            raise InvalidSpecifier(versions)
    except InvalidSpecifier:
        hint = f"Write {runtime.name}==1.2.3 for one release, or '{runtime.name}>=1.2,<1.4' for a range, in quotes."
        raise UsageError(f"--on {text}: {versions} is no version.", hint) from None
    return "".join(versions.split())


def _device(runtime: Runtime, device: str, text: str) -> str | None:
    kind, _, index = device.partition(":")
    if kind.lower() == "cpu":
        return None
    if runtime.devices is None and runtime.default:
        raise UsageError(f"--on {text}: xrt runs {runtime.title} on the CPU only.", f"Use --on {runtime.name}.")
    try:
        return runtime.devices.spell(kind, index) if runtime.devices else device
    except ValueError as error:
        raise UsageError(f"--on {text}: {error.args[0]}", *error.args[1:2]) from error


def onnx_choices() -> str:
    return " or ".join(target.name for target in defaults() if target.reads_onnx)


@dataclass(frozen=True)
class Roster:
    """The targets that --on names, and those that the defaults or `all` imply."""

    named: tuple[Target, ...]
    implied: tuple[Target, ...]
    # Whether accelerators and plugins that are present join in, and whether in every mode.
    explore: bool
    every: bool = False
    # The modes of the source's own runtime that apply, if not all.
    modes: tuple[str, ...] | None = None

    @classmethod
    def of(cls, on: Sequence[str], source_is_onnx: bool) -> Roster:
        named = tuple(dict.fromkeys(parse_target(text) for text in on if text != "all"))
        if source_is_onnx and (wrong := [target for target in named if not target.reads_onnx]):
            raise UsageError(
                f"--on {wrong[0]} needs a TensorFlow model, and this is an ONNX file.", f"Use {onnx_choices()}."
            )
        every = "all" in on
        implied = [t for t in (everything() if every else () if named else defaults()) if t not in named]
        return cls(named, tuple(t for t in implied if t.reads_onnx or not source_is_onnx), every or not named, every)

    def takes(self, target: Target) -> bool:
        return self.modes is None or target.mode in self.modes

    @property
    def targets(self) -> tuple[Target, ...]:
        return self.named + self.implied

    @property
    def onnx_on_cpu(self) -> list[Target]:
        return [
            target
            for target in self.targets
            if target.reads_onnx and not (target.device or target.missing or target.scanned)
        ]

    @property
    def needs_onnx(self) -> bool:
        return any(target.reads_onnx for target in self.targets)
