"""Compare the weights of the source and the file, and report those that differ."""

from __future__ import annotations

from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.wording import listed
from xrt.judge import weights
from xrt.judge.lab import Lab
from xrt.sources.subject import Subject


def compare_weights(lab: Lab) -> None:
    assert lab.paired is not None
    lab.bench.progress("comparing weights")
    source, file = lab.source, lab.paired.file
    ours = source.weights(weights.comparable(source.graph))
    theirs = weights.stored_weights(file.graph, file.weights(list(file.graph.constants)))
    lab.weights = weights.compare(source.graph, ours, file.graph, theirs, lab.unit)


def weight_findings(lab: Lab, outputs_agree: bool, has_signal: bool) -> list[Finding]:
    """Weights that no equivalent rewriting explains are errors even if no case shows them."""
    report = lab.weights
    if report is None or lab.paired is None:
        return []
    if report.stale and not (outputs_agree and has_signal):
        changed = [d for d in report.differences if d.kind == "different"]
        total = sum(
            len(lab.source.graph.constants[n].shape) > 1
            for n in {*report.matched, *report.unmatched, *(d.source for d in report.differences)}
        )
        count = sum(len(lab.source.graph.constants[d.source].shape) > 1 for d in changed)
        how_many = f"all {total}" if count == total > 1 else f"{count} of {total}"
        message = (
            f"The export is stale: it has the same layers, but {how_many} weight matrices differ ({_named(changed)})."
        )
        return [
            _weight_finding(
                lab, changed, Severity.ERROR, message, why="the two come from different trainings or checkpoints"
            )
        ]
    found = []
    for difference in report.differences:
        if difference.certain or (
            difference.kind == "different"
            and outputs_agree
            and not report.stale
            and len(lab.source.graph.constants[difference.source].shape) > 1
        ):
            severity = Severity.ERROR if difference.certain else Severity.WARNING
            message = f"The weight {_named([difference])} is {difference.detail} in the export"
            found.append(
                _weight_finding(
                    lab, [difference], severity, message + (", though no case shows it." if outputs_agree else ".")
                )
            )
    return found


def _named(differences: list[weights.Difference]) -> str:
    return listed((difference.source.removesuffix(":0") for difference in differences), 3)


def weight_layer(source: Subject, tensor: str) -> str | None:
    readers = [node for node in source.graph.descendants([tensor]) if not source.graph.varying.isdisjoint(node.inputs)]
    return source.layers.of(readers[0].name) if readers else None


def _weight_finding(
    lab: Lab, differences: list[weights.Difference], severity: Severity, message: str, why: str | None = None
) -> Finding:
    assert lab.paired is not None
    stored = {difference.file for difference in differences}
    nodes = [node for node in lab.paired.file.graph.walk() if not stored.isdisjoint(node.inputs) and not node.bodies]
    ours = [node.op for d in differences for node in lab.source.graph.consumers.get(d.source, ())]
    return Finding(
        severity=severity,
        kind=Kind.WEIGHTS,
        culprit=Culprit.EXPORT,
        layer=weight_layer(lab.source, differences[0].source) if len(differences) == 1 else None,
        nodes=tuple(node.name for node in nodes),
        ops=tuple(dict.fromkeys([node.op for node in nodes] + ours)),
        message=message,
        why=why,
        next="export the model again",
    )
