"""Findings about a quantised or half-precision file: its grids, a runtime's levels, and what it costs."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.findings import coded, doubt, error, note, warning
from xrt.core.report import Culprit, Finding, Kind, Loss
from xrt.core.wording import counted, listed

EXPORT, PRECISION = Culprit.EXPORT, Kind.PRECISION
_AGAIN = "quantise the model again"
Span = tuple[float, float]


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _span(span: Span) -> str:
    return f"{span[0]:.3g}..{span[1]:.3g}"


def loss_text(loss: Loss) -> str:
    cosine = "" if loss.cosine is None else f" (cosine {loss.cosine:.4f})"
    if loss.measure == "accuracy":
        return f"accuracy {'falls' if loss.drop >= 0 else 'rises'} by {abs(100 * loss.drop):.3g} points{cosine}"
    if loss.measure == "decisions":
        return f"{loss.changed:,} of {loss.decisions:,} decisions change{cosine}"
    return f"the outputs are distorted by {percent(loss.drop)}{cosine}"


@coded
def weight_off_grid(weight: str, dtype: str, how: str) -> Finding:
    """A quantised weight is more than half a step from the source's."""
    why = "with the source's weights in their place, the file is the source"
    return error(Kind.WEIGHTS, EXPORT, f"The {dtype} weight {weight} {how}.", why=why, next=_AGAIN)


@coded
def misread_grid(node: str, written: Sequence[float], read: Sequence[float]) -> Finding:
    """A node reads levels with another scale or zero point than they were made with."""
    then, now = (f"scale {scale:.4g} and zero point {zero:g}" for scale, zero in (written, read))
    return error(Kind.MISMATCH, EXPORT, f'Node "{node}" reads with {now} what was quantised with {then}.', next=_AGAIN)


@coded
def not_stripped(reason: str, measured: bool) -> Finding:
    """A quantised file could not be held against its source node by node."""
    message = f"The file is not shown to be this model node by node, as {reason}."
    if measured:
        return warning(Kind.UNEXPLAINED, Culprit.UNKNOWN, message)
    return doubt(Kind.UNEXPLAINED, Culprit.UNKNOWN, message, next="give it real data with --inputs")


@coded
def wrong_levels(target: str, nodes: str, culprit: Culprit, steps: float | None) -> Finding:
    """A runtime computes a quantised op wrongly."""
    why = f"from {target}'s own operands, its result is up to {steps:.3g} steps from the right one" if steps else None
    return error(Kind.MISMATCH, culprit, f"{target} computes the quantised {nodes} wrongly.", why=why)


@coded
def next_level(targets: Sequence[str]) -> Finding:
    """Values at a rounding tie land on another level than the source's."""
    return note(
        PRECISION,
        Culprit.UNKNOWN,
        f"In {listed(targets)}, some activations land on the next quantisation level at a rounding tie. "
        "Every op is right on its own operands, so that is no fault, nor is what follows from it.",
    )


@coded
def lossy_by_design(target: str, what: str, nodes: str, culprit: Culprit, cost: str | None) -> Finding:
    """A runtime's optimiser or fast kernel lowers the precision on purpose."""
    message = f"In {target}, {what} lowers the precision of {nodes}."
    return warning(PRECISION, culprit, message, why="every op is right once that is turned off", effect=cost)


@coded
def saturates_elsewhere(runtime: str, here: str, there: str, culprit: Culprit) -> Finding:
    """On an x86 processor without VNNI, a runtime's 8-bit products can saturate."""
    message = f"On an x86 CPU without VNNI, {runtime}'s 8-bit products can saturate. If all of this file's do, {there}."
    return warning(PRECISION, culprit, message, effect=f"with exact sums, {here}")


@coded
def too_costly(precision: str, loss: str, limit: float, assumed: bool) -> Finding:
    """A quantised file loses more than --max-drop allows."""
    condition = ", if a row's largest value is its decision" * assumed
    message = f"With {precision}, {loss}{condition}. The limit is {percent(limit)} (--max-drop)."
    return error(PRECISION, EXPORT, message)


@coded
def bad_range(node: str, calibrated: Span, reached: Span, clipped: float, clips: bool, others: int) -> Finding:
    """A tensor was calibrated for another range than the data reaches."""
    how = f"clips {percent(clipped)} of its values" if clips else "is too coarse"
    message = f'"{node}" {how}: it was calibrated for {_span(calibrated)}, and the data reaches {_span(reached)}.'
    more = f" The ranges of {counted(others, 'other tensor')} are off too." * bool(others)
    return warning(PRECISION, EXPORT, message + more, next="calibrate on data like that which is served")


@coded
def cost_unknown(precision: str, has_source: bool, far: bool) -> Finding:
    """Without the user's data and a float source, what quantisation costs is not known."""
    message = f"The file has {precision}. What that costs is not known"
    if not has_source:
        advice = "give the float model as MODEL, this file as --onnx, and real data as --inputs"
        return note(PRECISION, Culprit.UNKNOWN, f"{message}: {advice}.")
    ending = ", and on none of the generated ones is it near the source." if far else "."
    advice = "give it real data with --inputs, and --labels if you have them"
    return (doubt if far else warning)(PRECISION, Culprit.UNKNOWN, f"{message} without your data{ending}", next=advice)


@coded
def few_decisions(count: int, limit: float) -> Finding:
    """The user's data is too little to show a loss of the limit's size."""
    message = f"With {counted(count, 'decision')}, a loss of {percent(limit)} could go unseen."
    return warning(PRECISION, Culprit.UNKNOWN, message, next="give more rows with --inputs")
