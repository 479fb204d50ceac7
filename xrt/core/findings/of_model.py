"""Findings about the source and its cases: broken promises, and reasons why agreement proves little."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.findings import coded, doubt, error, note, warning
from xrt.core.report import Culprit, Finding, Kind
from xrt.core.wording import counted, listed, number

UNKNOWN, MODEL = Culprit.UNKNOWN, Culprit.MODEL
_MORE_SIGNAL = "check a trained model, and give it real data with --inputs or its input range with --range"


@coded
def broken_invariant(where: Sequence[str], output: str, violation: str, promise: str | None) -> Finding:
    """An output leaves what the source's last ops, or --expect, allow."""
    ending = f", which {promise} rules out." if promise else "."
    return error(Kind.INVARIANT, UNKNOWN, f"In {listed(where)}, {output} has {violation}{ending}")


@coded
def broken_property(claim: str, targets: Sequence[str], of_repeats: bool) -> Finding:
    """Two cases are related in the source, and not in a target."""
    message = f"In the source, {claim}; in {listed(targets)}, that does not hold."
    return error(Kind.NONDETERMINISTIC if of_repeats else Kind.INVARIANT, UNKNOWN, message, targets=tuple(targets))


@coded
def source_gives_nan(outputs: Sequence[str], count: int) -> Finding:
    """The source gives NaN on finite inputs."""
    message = f"The source itself gives NaN in {counted(count, 'element')} of {listed(outputs)}, on finite inputs."
    return warning(Kind.INVARIANT, MODEL, message)


@coded
def stored_labels(output: str, case: str) -> Finding:
    """Values stored beside the inputs look like labels."""
    message = (
        f"The values stored for {output} in {case} are whole numbers and the model's are not, "
        "so they were taken for labels and not compared."
    )
    return warning(Kind.PRECONDITION, UNKNOWN, message)


@coded
def stored_output_differs(output: str, case: str, deviation: str) -> Finding:
    """The source does not give the outputs stored beside the inputs."""
    advice = "store them again if the model has changed on purpose; if they are labels, rename them"
    message = f"The output {output} stored in {case} is {deviation}."
    return error(Kind.MISMATCH, UNKNOWN, message, case=case, next=advice)


@coded
def random_model(outputs: Sequence[str], op: str | None, place: str | None) -> Finding:
    """Outputs change from call to call."""
    because = f", because {op} in {place} draws random numbers" if op else ""
    advice = "turn dropout and sampling off for export (training=False), or check the part before them with --to"
    message = f"The model is random: {listed(outputs, 3)} changes from call to call{because}."
    return doubt(Kind.NONDETERMINISTIC, MODEL, message, next=advice)


@coded
def about_inputs(text: str) -> Finding:
    """How the inputs were read or chosen."""
    return note(Kind.PRECONDITION, UNKNOWN, text)


@coded
def no_cases(reason: str, remedy: str | None) -> Finding:
    """The source rejects every generated input."""
    advice = remedy or "give it real data with --inputs, or describe its inputs with --shape, --range and --value"
    message = f"Nothing was run, as the model rejects every input that xrt made up: {reason}."
    return doubt(Kind.PRECONDITION, UNKNOWN, message, next=advice)


def _no_signal(message: str, blocking: bool = True, advice: str = _MORE_SIGNAL) -> Finding:
    return (doubt if blocking else note)(Kind.NO_SIGNAL, MODEL, message, next=advice)


@coded
def never_finite() -> Finding:
    """The source gives NaN or infinity on every case."""
    return _no_signal("The source gives NaN or infinity on every input that xrt made up.")


@coded
def noise_unknown(reason: str) -> Finding:
    """There is a small difference, and the source's rounding noise cannot be measured."""
    message = (
        "The targets differ slightly from the source, and xrt cannot tell whether that is rounding, as the source "
        f"refuses to run one op at a time: {reason}."
    )
    return _no_signal(message, advice="set the limit yourself with --atol and --rtol")


@coded
def wide_allowance(output: str, width: float, spread: float, blocking: bool) -> Finding:
    """An output's rounding noise is too large beside its spread."""
    share = f"{number(100 * width)}% of its spread ({spread:.2g})"
    return _no_signal(f"Rounding alone could move {output} by {share}, so agreement proves little.", blocking)


@coded
def faint_output(output: str, spread: float, blocking: bool) -> Finding:
    """An output varies by less than its rounding noise."""
    message = f"{output} barely depends on the inputs: it varies by {spread:.2g}, which rounding could hide."
    return _no_signal(message, blocking)


@coded
def half_precision_model(output: str, dtype: str, width: float) -> Finding:
    """The source computes in half precision, so its allowance is wide, and the pass rests on accounting."""
    share = f"{width:.1%} of its spread"
    message = f"The model computes in {dtype}, whose rounding can move {output} by {share}."
    message += " Each node was also held against the source's."
    return note(Kind.PRECISION, MODEL, message)


def in_half_precision(finding: Finding, dtype: str) -> Finding:
    advice = f"if it is a Keras model with a mixed policy, pass --float32; or else {finding.next}"
    return finding.but(why=f"the model computes in {dtype}", next=advice)


@coded
def constant_output(output: str, empty: bool, value: float | None, blocking: bool) -> Finding:
    """An output is the same for every case."""
    what = "is empty" if empty else "is the same" if value is None else f"is {number(value)}"
    return _no_signal(f"{output} {what} for every input, so agreement on it proves nothing.", blocking)


@coded
def tied_output(output: str, blocking: bool) -> Finding:
    """Rounding decides every value of an output."""
    return _no_signal(f"Rounding alone can change every value of {output}, so none could be compared.", blocking)
