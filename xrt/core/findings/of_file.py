"""Findings about the ONNX file: its validity, its interface, its weights, and what it computes."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.findings import coded, error, note, warning, with_evidence
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.wording import counted, listed, sentence

EXPORT = Culprit.EXPORT


@coded
def converter_failed(crashed: bool, message: str) -> Finding:
    """The converter raised or crashed."""
    return error(Kind.INVALID_GRAPH, EXPORT, f"The converter {'crashed' if crashed else 'raised'}: {message}.")


@coded
def unreadable_file(name: str, reason: str) -> Finding:
    """The ONNX file or its external data cannot be read."""
    return error(Kind.INVALID_GRAPH, EXPORT, f"{name} {reason}.", next="Export or copy it again.")


@coded
def unconverted_ops(places: Sequence[tuple[str, str, Sequence[str]]]) -> Finding:
    """Some ops have no ONNX form. Each place is an op, the reason, and its layers."""
    parts = [f"{op} in {listed(where, 3)}" for op, _, where in places]
    reasons = dict.fromkeys(reason for _, reason, _ in places)
    why = "; ".join(f"{listed(op for op, own, _ in places if own == reason)}: {reason}" for reason in reasons)
    return error(Kind.INVALID_GRAPH, EXPORT, f"{listed(parts)} did not convert to ONNX.", why=why)


@coded
def checker_rejects(complaint: str) -> Finding:
    """ONNX's own checker rejects the file."""
    return error(Kind.INVALID_GRAPH, EXPORT, f"The ONNX checker rejects the file: {complaint}.")


@coded
def non_finite_weights(weights: Sequence[str], inherited: bool) -> Finding:
    """Weights hold NaN or infinity."""
    message = f"NaN or infinity is in the weights {listed(weights, 3)}"
    if inherited:
        advice = "training diverged: go back to an earlier checkpoint"
        return error(Kind.WEIGHTS, Culprit.MODEL, f"{message}, as in the source.", next=advice)
    return error(Kind.WEIGHTS, EXPORT, f"{message}.", next="export the model again")


@coded
def mended(name: str, reason: str) -> Finding:
    """xrt's export differs from the stock converter's here."""
    return note(Kind.MENDED, EXPORT, reason)


@coded
def extra_inputs(ports: Sequence[str], others_missing: bool) -> Finding:
    """The file needs inputs that the source does not take."""
    return error(
        Kind.INTERFACE,
        EXPORT,
        f"The ONNX file needs {listed(ports, 3)}, which the source does not take.",
        why=None if others_missing else "a captured constant or a state variable became an input",
        next="export with xrt; or pair it with --map SOURCE=ONNX, or with --state OUTPUT=INPUT if it is state",
    )


@coded
def missing_outputs(ports: Sequence[str]) -> Finding:
    """The file lacks outputs of the source."""
    message = f"The ONNX file has no output for {listed(ports, 3)}."
    return error(Kind.INTERFACE, EXPORT, message, next="pair it with --map, if it is there")


@coded
def missing_input(port: str, used: bool) -> Finding:
    """The file lacks an input of the source."""
    return (error if used else note)(Kind.INTERFACE, EXPORT, f"The ONNX file has no input for {port}.")


@coded
def extra_outputs(ports: Sequence[str]) -> Finding:
    """The file has further outputs."""
    return note(Kind.INTERFACE, EXPORT, f"The ONNX file also gives {listed(ports, 3)}, which is not checked.")


@coded
def paired(pairs: Sequence[tuple[str, str, str, bool]]) -> Finding:
    """Ports have other names or layouts. Each pair is the two names, how it was found, and whether it is transposed."""
    texts = [f"{a} = {b} (by {how}{', channels first' * moved})" for a, b, how, moved in pairs]
    return note(Kind.INTERFACE, Culprit.UNKNOWN, f"Paired {', '.join(texts)}.")


@coded
def port_order(side: str, source: Sequence[str], file: Sequence[str]) -> Finding:
    """The file's inputs or outputs are in another order than the source's."""
    return warning(
        Kind.INTERFACE,
        EXPORT,
        f"In the ONNX file, the order of the {side} differs from the source's: "
        f"it has {', '.join(file)}, and the source {', '.join(source)}.",
        next="pass them by name or, in a runtime that goes by position, in the file's order",
    )


@coded
def port_type(port: str, file: str, source: str, converted: bool) -> Finding:
    """A port has another type."""
    message = f"{port} is {file} in the ONNX file and {source} in the source."
    return (note if converted else error)(Kind.INTERFACE, EXPORT, message)


@coded
def port_shape(port: str, file: str, source: str) -> Finding:
    """An input has another shape."""
    return error(Kind.INTERFACE, EXPORT, f"{port} has shape {file} in the ONNX file and {source} in the source.")


@coded
def fixed_size(port: str, file: str, source: str, flag: str | None) -> Finding:
    """A dynamic size is fixed in the file. It is a note if the options fix it too."""
    message = f"A dynamic size is fixed: {port} has shape {file} in the ONNX file and {source} in the source."
    if flag is None:
        return note(Kind.INTERFACE, EXPORT, message)
    return error(
        Kind.INTERFACE, EXPORT, message, next=f"export it with dynamic sizes or, if this is intended, pass {flag}"
    )


@coded
def stale_weights(weights: Sequence[str], total: int, same_layers: bool) -> Finding:
    """The file has the weights of another training."""
    how_many = f"all {total}" if len(weights) == total > 1 else f"{len(weights)} of {total}"
    same = "it has the same layers, but " if same_layers else ""
    return error(
        Kind.WEIGHTS,
        EXPORT,
        f"The export is stale: {same}{how_many} weight matrices differ ({listed(weights, 3)}).",
        why="the two come from different trainings or checkpoints",
        next="export the model again",
    )


@coded
def altered_weight(weight: str, how: str, certain: bool, shown: bool) -> Finding:
    """One weight differs."""
    message = f"The weight {weight} is {how} in the export" + ("." if shown else ", though no case shows it.")
    return (error if certain else warning)(Kind.WEIGHTS, EXPORT, message, next="export the model again")


@coded
def lost_state(variables: Sequence[str], dropped: bool) -> Finding:
    """The file is right on the first call only."""
    verb = "drops the updates to" if dropped else "does not carry"
    return error(
        Kind.STATE,
        EXPORT,
        f"The export {verb} {listed(variables, 3) or 'its state'}, so every call after the first is wrong.",
        why="resetting the source before each call reproduces the ONNX outputs" if dropped else None,
        next="export the state as inputs and outputs, and name them with --state OUTPUT=INPUT",
    )


@coded
def swapped_ports(side: str, first: str, second: str) -> Finding:
    """Two inputs or two outputs are swapped."""
    return error(Kind.MISMATCH, EXPORT, f"The {side} {first} and {second} are swapped.")


@coded
def wrong_node(place: str, op: str, fault: str, of_weight: bool) -> Finding:
    """One node is not the source's: it has another op, attribute or constant, or should not be there."""
    return error(Kind.WEIGHTS if of_weight else Kind.MISMATCH, EXPORT, f"In {place}, {op} {fault}.")


@coded
def lost_layers(layers: Sequence[str]) -> Finding:
    """Several layers are missing from the file."""
    return error(Kind.MISMATCH, EXPORT, f"What the layers {listed(layers, 4)} compute is missing.")


@coded
def lost_ops(place: str, ops: Sequence[str]) -> Finding:
    """Ops of one layer are missing from the file."""
    return error(Kind.MISMATCH, EXPORT, sentence(f"{place} lost its {listed(ops, 5)}"))


@coded
def misplaced_values(tensor: str) -> Finding:
    """A tensor has the right values in the wrong places."""
    return error(Kind.MISMATCH, EXPORT, f"{tensor} has the right values in the wrong shape, order or place.")


@coded
def wrong_region(place: str, exported: Sequence[str], source: Sequence[str]) -> Finding:
    """Some nodes do not compute what the source's do."""
    ours = listed(source, 5) or "value"
    message = f"In {place}, the exported {listed(exported, 4)} does not compute the source's {ours}."
    return error(Kind.MISMATCH, EXPORT, message)


@coded
def hidden_by_runtime(nodes: str, runtime: str) -> Finding:
    """The file is wrong, and one runtime's own fault makes up for it."""
    message = f"{nodes} does not compute what the source does, though {runtime} hides it."
    return error(Kind.MISMATCH, EXPORT, message)


@coded
def wrong_in_float64(output: str, deviation: str) -> Finding:
    """The file is wrong by less than float32 can show."""
    message = f"In float64, where rounding cannot hide it, {output} of the export is {deviation}."
    return error(Kind.MISMATCH, EXPORT, message)


@coded
def unexplained_difference(place: str, difference: str, condition: str | None) -> Finding:
    """Some nodes differ from the source's on free operands, and no case shows it."""
    message = f"In {place}, the file differs from the source, though no case shows it."
    why = difference + (f"; the outputs can differ {condition}" if condition else "")
    advice = "export it again; or, if the source can never bring it such values, state its inputs with --range"
    return warning(Kind.UNEXPLAINED, EXPORT, message, why=why, next=advice)


@coded
def untested_nodes(count: int) -> Finding:
    """The file is not the same graph as the source's, and the two could not be run side by side."""
    message = f"The file is not the same graph as the source, and {counted(count, 'node')} could not be tested alone."
    return warning(Kind.UNEXPLAINED, Culprit.UNKNOWN, message)


def shown_when(finding: Finding, condition: str | None) -> Finding:
    if condition is None:
        return finding
    return with_evidence(finding, condition=condition).but(message=f"{finding.message} It shows {condition}.")


def as_weight(located: Finding, weight: Finding) -> Finding:
    """A weight that differs at a located node is that fault's cause, not a second fault."""
    severity = Severity.ERROR if Severity.ERROR in (weight.severity, located.severity) else weight.severity
    taken = {key: getattr(weight, key) for key in ("kind", "code", "message", "nodes")}
    evidence = {**located.evidence, **weight.evidence}
    return located.but(**taken, severity=severity, evidence=evidence, layer=weight.layer or located.layer)


@coded
def cut_drops_weights(kept: int, total: int) -> Finding:
    """--from or --to leaves out most of the model's weights."""
    message = f"This cut keeps {kept:,} of the model's {total:,} weights, so most of the model is not checked."
    return note(Kind.PRECONDITION, Culprit.UNKNOWN, message)


@coded
def older_opset(opset: int, usual: int, targets: Sequence[str]) -> Finding:
    """The export is at an older opset, for the sake of a pinned release."""
    return note(
        Kind.INTERFACE,
        Culprit.UNKNOWN,
        f"It is exported at opset {opset}, as {listed(targets)} cannot run it at {usual}.",
    )
