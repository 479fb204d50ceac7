"""The doctor's findings, as `--json` writes them."""

from __future__ import annotations

from pydantic import Field

from xrt.core.report import Record, Severity

SCHEMA = 1


class Library(Record):
    name: str
    status: str = Field(description="ok (it imports), absent or broken.")
    version: str | None = None
    detail: str | None = None


class Provider(Record):
    name: str
    runtime: str = Field(default="", description="The family of the runtime that lists it.")
    starts: bool = Field(description="Whether it ran a small model, and did not fall back to the CPU.")
    detail: str | None = None


class PluginState(Record):
    library: str
    path: str
    package: str | None = None
    version: str | None = None
    status: str = Field(description="ok, wrong (it miscomputes a small model), broken or untested.")
    devices: tuple[str, ...] = ()
    detail: str | None = None
    switch: str = Field(description="How to turn it off.")


class Flag(Record):
    name: str
    value: str
    effect: str


class Problem(Record):
    severity: Severity
    message: str
    remedy: str


class Interpreter(Record):
    path: str
    python: str
    platform: str
    versions: dict[str, str]


class Checkup(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    xrt: str
    environment: Interpreter
    source_environment: Interpreter | None = Field(
        default=None, description="The one from --python, which runs TensorFlow."
    )
    libraries: tuple[Library, ...] = ()
    devices: tuple[str, ...] = Field(default=(), description="What TensorFlow sees with no plugin.")
    providers: tuple[Provider, ...] = ()
    plugins: tuple[PluginState, ...] = ()
    flags: tuple[Flag, ...] = ()
    problems: tuple[Problem, ...] = ()
    environments: tuple[str, ...] = Field(default=(), description="The releases that are kept in the cache folder.")

    @property
    def faults(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity is not Severity.NOTE]
