"""The report: one record that every renderer, the JSON file and the Python API share."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum, StrEnum
from typing import Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from xrt.core.wording import counted

SCHEMA = 1
T = TypeVar("T")


def encodable(value: T) -> T:
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-8", "backslashreplace").decode()  # type: ignore[return-value]
    return value


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


class ExitCode(IntEnum):
    PASS = 0
    FAIL = 1
    USAGE = 2
    INCONCLUSIVE = 3
    BUG = 4


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Kind(StrEnum):
    MISMATCH = "mismatch"
    INVARIANT = "invariant"
    INVALID_GRAPH = "invalid-graph"
    INTERFACE = "interface"
    WEIGHTS = "weights"
    STATE = "state"
    CANNOT_RUN = "cannot-run"
    CRASH = "crash"
    PRECISION = "precision"
    NONDETERMINISTIC = "nondeterministic"
    NO_SIGNAL = "no-signal"
    PRECONDITION = "precondition"
    MENDED = "mended"
    UNEXPLAINED = "unexplained"


class Culprit(StrEnum):
    """Any runtime's family can be one too."""

    EXPORT = "export"
    ONNXRUNTIME = "onnxruntime"
    TRACT = "tract"
    TENSORFLOW = "tensorflow"
    PLUGIN = "plugin"
    MODEL = "model"
    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> Culprit | None:
        if not isinstance(value, str) or not value:
            return None
        member = str.__new__(cls, value)
        member._name_, member._value_ = value.upper(), value
        return cls._value2member_map_.setdefault(value, member)  # type: ignore[return-value]


class Status(StrEnum):
    OK = "ok"
    CANNOT_RUN = "cannot-run"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    ABSENT = "absent"


class Record(BaseModel):
    @field_validator("*")
    @classmethod
    def _encodable(cls, value: object) -> object:
        """A file name that is not UTF-8 reaches Python with surrogates, which no report format can hold."""
        if isinstance(value, tuple):
            return tuple(map(encodable, value))
        return encodable(value)

    # Without "strings", infinity would be written as null.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", populate_by_name=True, serialize_by_alias=True)

    def but(self, **fields: object) -> Self:
        return self.model_validate({**dict(self), **fields})


class Box(Record):
    """One node of a drawing."""

    name: str
    op: str
    detail: str = ""
    reads: tuple[int, ...] = Field(default=(), description="The earlier boxes of its side that feed it, by index.")
    marked: bool = Field(default=False, description="Whether it is part of the fault.")


class Diagram(Record):
    """The nodes around a fault, in running order. Beside a file, the source is shown as a fresh export has it."""

    source: tuple[Box, ...] = ()
    file: tuple[Box, ...] = ()


class Finding(Record):
    model: str = ""
    severity: Severity
    kind: Kind
    code: str | None = Field(default=None, description="A stable name for its exact sort. Match on it, not on message.")
    culprit: Culprit
    targets: tuple[str, ...] = ()
    layer: str | None = None
    nodes: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    message: str
    repro: str | None = None
    case: str | None = Field(default=None, description="The case that shows it.")
    where: str | None = Field(default=None, description="The path of layers up to the fault.")
    why: str | None = Field(default=None, description="The cause, stated only if an experiment confirmed it.")
    effect: str | None = Field(default=None, description="What it costs the user.")
    next: str | None = Field(default=None, description="What to do about it.")
    inconclusive: bool = Field(default=False, description="Whether it keeps the verdict from being a pass.")
    accepted: str | None = Field(default=None, description="The user's reason for accepting it, which made it a note.")
    evidence: dict[str, JsonValue] = Field(default={}, description="The values that the message was made from.")
    diagram: Diagram | None = None

    def __hash__(self) -> int:
        return hash((self.code, self.message, self.targets))


class Comparison(Record):
    """One output of one target, at the element furthest from the reference in units of its allowance."""

    output: str
    case: str
    agrees: bool
    index: tuple[int, ...] = ()
    expected: float | str | None = None
    actual: float | str | None = None
    error: float | None = None
    allowed: float | None = None
    low: float | None = Field(default=None, description="The smallest value over all cases.")
    high: float | None = None
    rows: int = 0
    rows_outside: int | None = Field(
        default=None, description="Rows that break an invariant; null if the output has none."
    )
    unjudged: int = Field(default=0, description="Elements left out because rounding alone changes them.")
    cosine: float | None = None
    top1: float | None = Field(default=None, description="The share of rows whose largest element is the reference's.")


class Placement(Record):
    placed: int
    total: int
    elsewhere: tuple[str, ...] = ()


class Cost(Record):
    bytes: int = Field(description="The size of the file that the target loads, with its external data.")
    load_seconds: float
    call_seconds: float = Field(description="One call on `case`, or one pulse of a stream: the median of `runs`.")
    runs: int
    case: str
    alone: bool = Field(description="Whether nothing else of the check ran meanwhile, as with --cost.")


class Run(Record):
    model: str = ""
    target: str
    status: Status
    agrees: bool | None = None
    detail: str | None = Field(default=None, description="Why it did not run, or the set-up that it needed.")
    notice: str | None = Field(default=None, description="What a user must know of that set-up.")
    placement: Placement | None = None
    outputs: tuple[Comparison, ...] = ()
    scanned: bool = Field(default=False, description="Whether it is one release of a range, all of which ran.")
    file: str | None = Field(default=None, description="The target's own form of the model, in the run folder.")
    delay: int | None = Field(default=None, description="By how many frames a stream's output lags.")
    cost: Cost | None = None


class PortSummary(Record):
    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    onnx: str | None = Field(default=None, description="Its name in the ONNX file.")
    domain: str | None = Field(default=None, description="For an input: the values generated for it, and why.")


class InvariantSummary(Record):
    output: str
    text: str
    low: float | None = None
    high: float | None = None
    standing: str = Field(description="proved (for every input in the domain), tested or violated.")
    exceptions: int = Field(default=0, description="Rows in which the source itself breaks it.")

    @property
    def status(self) -> str:
        broken = f"; the source itself breaks it in {counted(self.exceptions, 'row')}" if self.exceptions else ""
        return self.standing + broken


class Tried(Record):
    """How far the cases went that every target ran."""

    text: str
    sizes: dict[str, tuple[tuple[int, int], ...]] = Field(description="Least and greatest size, by input and axis.")
    calls: int = Field(description="The most consecutive calls in one case.")
    state_option: bool = Field(description="Whether --state fed outputs back in.")
    ties: float = Field(description="The share of output values left unjudged, in the target where it is largest.")


class CoverageSummary(Record):
    text: str
    counts: dict[str, tuple[int, int]] = Field(default={}, description="Exercised and total, by what was counted.")
    untested: tuple[str, ...] = ()
    tried: Tried | None = None


class Accounted(Record):
    """How each node of the file stands to the source. A loop or a branch is one node."""

    nodes: int
    identical: int = Field(description="Nodes that a fresh export has too, or that cannot matter.")
    tested: int = Field(description="Nodes that agreed with their counterpart, alone and on free operands.")
    unexplained: tuple[str, ...] = Field(description="The names of the others.")

    @property
    def text(self) -> str:
        counts = f"{self.identical} identical, {self.tested} tested alone, {len(self.unexplained)} unexplained"
        return f"{self.nodes} node{'s' * (self.nodes != 1)}: {counts}"


class DepthPoint(Record):
    """How far the suspect is from the source after one layer, in units of the allowance there."""

    layer: str
    score: float
    faulty: bool = False


class Loss(Record):
    """What quantisation costs in one target, on the user's rows."""

    target: str
    right: bool = Field(default=True, description="Whether the target computes the file rightly.")
    measure: str = Field(description="What `drop` is a share of: accuracy, decisions or values.")
    drop: float
    interval: tuple[float, float] | None = Field(default=None, description="For accuracy, the drop's 95% interval.")
    changed: int
    decisions: int
    cosine: float | None = None
    accuracy: float | None = None


class LayerLoss(Record):
    node: str
    layer: str | None = None
    share: float = Field(description="The harm when only this node is quantised, over the sum of those of all nodes.")


class Quantisation(Record):
    precision: str
    weights: tuple[int, int] | None = Field(default=None, description="Those within half a step, and all quantised.")
    limit: float | None = Field(default=None, description="Null if the cost is not known.")
    source_accuracy: float | None = None
    losses: tuple[Loss, ...] = ()
    layers: tuple[LayerLoss, ...] = ()


class StateSummary(Record):
    input: str
    output: str
    variable: str | None = None
    zero: bool = Field(default=True, description="Whether it starts as zeros. io.npz holds its first value.")


class ModelSummary(Record):
    name: str
    path: str
    folder: str | None = Field(default=None, description="The run folder, to which this model's paths are relative.")
    verdict: Verdict | None = Field(description="Null if the model could not be checked.")
    exit_code: int
    headline: str
    export: str | None = None
    inputs: tuple[PortSummary, ...] = ()
    outputs: tuple[PortSummary, ...] = ()
    state: tuple[StateSummary, ...] = ()
    cases: tuple[str, ...] = ()
    invariants: tuple[InvariantSummary, ...] = ()
    properties: tuple[str, ...] = Field(default=(), description="Properties that the source has and every target kept.")
    coverage: CoverageSummary | None = None
    accounted: Accounted | None = Field(default=None, description="Null if there is nothing to hold the file against.")
    quantisation: Quantisation | None = None
    depth: tuple[DepthPoint, ...] = ()
    cached: bool = False
    skipped: tuple[str, ...] = Field(default=(), description="Default targets that cannot take this model.")
    complete: bool = Field(default=True, description="False if a time limit, a kill or a crash cut some step short.")
    seconds: float | None = Field(default=None, description="How long the check took, or the cache if it answered.")
    target_seconds: dict[str, float] = Field(default={}, description="How long each target took to run the cases.")


class Environment(Record):
    xrt: str = ""
    python: str = ""
    platform: str = ""
    versions: dict[str, str] = {}
    flags: dict[str, str] = Field(default={}, description="Environment variables and switches that change numerics.")
    plugins: tuple[str, ...] = ()


class Report(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    verdict: Verdict
    export: str | None = None
    mendings: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    runs: tuple[Run, ...] = ()
    unchecked: tuple[str, ...] = ()
    models: tuple[ModelSummary, ...] = ()
    environment: Environment = Environment()

    @property
    def exit_code(self) -> ExitCode:
        return worst_exit([model.exit_code for model in self.models] or [exit_code_of(self.verdict)])

    def to_json(self) -> str:
        return self.model_dump_json(indent=2, by_alias=True) + "\n"


def exit_code_of(verdict: Verdict) -> ExitCode:
    return ExitCode[verdict.name]


def worst_exit(codes: Iterable[int]) -> ExitCode:
    order = (ExitCode.BUG, ExitCode.USAGE, ExitCode.FAIL, ExitCode.INCONCLUSIVE)
    seen = set(codes)
    return next((code for code in order if code in seen), ExitCode.PASS)


def verdict_of(findings: Iterable[Finding], runs: Iterable[Run], strict: bool = False) -> Verdict:
    findings = list(findings)
    if any(f.severity is Severity.ERROR for f in findings):
        return Verdict.FAIL
    if strict and any(f.severity is Severity.WARNING for f in findings):
        return Verdict.FAIL
    if any(f.inconclusive for f in findings) or any(run.status in (Status.ABSENT, Status.TIMEOUT) for run in runs):
        return Verdict.INCONCLUSIVE
    return Verdict.PASS
