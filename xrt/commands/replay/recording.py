"""A recorded check, read back from its run folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from xrt.cases.domains import Domain
from xrt.cases.twins import Twin
from xrt.core.cases import Case, Port
from xrt.core.report import CoverageSummary, Environment, Finding
from xrt.core.tensors import Array
from xrt.graphs.graph import Constant, Graph
from xrt.judge.invariants import Invariant
from xrt.judge.noise import Allowance
from xrt.judge.weights import Difference, WeightReport
from xrt.sources.tensorflow.spec import State
from xrt.storage import archive

T = TypeVar("T")
# By unit, then by case and stage, then by output.
Allowances = dict[str | None, dict[tuple[Case, int], dict[str, Allowance]]]


@dataclass(frozen=True)
class RecordedFile:
    checksums: dict[str, str]
    # A runtime ran it and matched the reference; and beyond that, the check had no doubt of it.
    agreed: bool
    proved: bool
    unit: str | None
    findings: list[Finding]
    diagnosis: list[Finding]
    states: list[dict[str, Any]]
    pairing: dict[str, Any] | None
    weights: WeightReport | None


@dataclass(frozen=True)
class Recording:
    options: dict[str, Any]
    environment: Environment
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    graph: Graph
    layers: list[str]
    states: list[State]
    carry: dict[str, str]
    ordered: bool
    file: RecordedFile | None
    reference: dict[Case, dict[str, Array]]
    twins: list[Twin]
    companions: list[dict[str, Array]]
    domains: dict[str, Domain]
    coverage: CoverageSummary
    invariants: list[Invariant]
    allowances: Allowances
    random: set[str]
    findings: list[Finding]
    labels: Array | None
    # The keys and values of the lookup tables that a cut left out.
    tables: dict[str, list[Array]]
    # The targets that --versions-from gave, as that file does not travel.
    pinned: list[str]


def _restore(kind: type[T], plain: Mapping[str, Any]) -> T:
    """JSON has no tuples. A field that a later xrt added within this format is left out."""
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: tuple(v) if isinstance(v, list) else v for key, v in plain.items() if key in known})


def _allowance(plain: Mapping[str, Any]) -> Allowance:
    amount = plain["amount"].astype(np.float64)
    unjudged = np.zeros(amount.shape, bool) if plain["unjudged"] is None else plain["unjudged"]
    return Allowance(amount, unjudged, plain["unstable"])


def _file(plain: Mapping[str, Any]) -> RecordedFile:
    weights = plain["weights"]
    if weights:
        weights = WeightReport(**{**weights, "differences": [_restore(Difference, d) for d in weights["differences"]]})
    findings = {key: [Finding.model_validate(each) for each in plain[key]] for key in ("findings", "diagnosis")}
    if outside := [name for name in plain["checksums"] if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise ValueError(outside)
    return RecordedFile(**{**plain, "weights": weights, **findings})


def _recording(plain: Mapping[str, Any]) -> Recording:
    source, cases = plain["source"], [_restore(Case, case) for case in plain["cases"]]
    allowances: Allowances = {}
    for entry in plain["allowances"]:
        found = {key: _allowance(allowance) for key, allowance in entry["outputs"].items()}
        allowances.setdefault(entry["unit"], {})[cases[entry["case"]], entry["stage"]] = found
    constants = {name: Constant(dtype, tuple(shape)) for name, (dtype, shape) in source["constants"].items()}
    return Recording(
        options={**plain["options"], **plain.get("later_options", {})},
        environment=Environment.model_validate(plain["environment"]),
        inputs=tuple(_restore(Port, port) for port in source["inputs"]),
        outputs=tuple(_restore(Port, port) for port in source["outputs"]),
        graph=Graph.from_plain(source["graph"], constants),
        layers=source["layers"],
        states=source["states"],
        carry=source["carry"],
        ordered=source.get("ordered", False),
        file=_file(plain["file"]) if plain["file"] else None,
        reference=dict(zip(cases, plain["reference"], strict=True)),
        twins=[_restore(Twin, {**t, "base": cases[t["base"]], "variant": cases[t["variant"]]}) for t in plain["twins"]],
        companions=plain["companions"],
        domains={name: _restore(Domain, domain) for name, domain in plain["domains"].items()},
        coverage=CoverageSummary.model_validate(plain["coverage"]),
        invariants=[_restore(Invariant, invariant) for invariant in plain["invariants"]],
        allowances=allowances,
        random=set(plain["random"]),
        findings=[Finding.model_validate(finding) for finding in plain["findings"]],
        labels=plain.get("labels"),
        tables=plain.get("tables", {}),
        pinned=plain.get("pinned", []),
    )


def read(run: Path) -> Recording:
    """Raises `UsageError` for a folder that is damaged, of a newer format, or no run folder."""
    plain = archive.load(run)
    try:
        recording = _recording(plain)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise archive.damaged(run, "its record is incomplete") from error
    if not recording.reference:
        raise archive.damaged(run, "its record has no cases")
    return recording
