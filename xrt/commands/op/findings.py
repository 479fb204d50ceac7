"""What `xrt op` has to say beyond the comparison of targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.wording import number
from xrt.judge.lab import Lab


def note(message: str) -> Finding:
    return Finding(severity=Severity.NOTE, kind=Kind.PRECONDITION, culprit=Culprit.UNKNOWN, message=message)


def _doubt(op: str, kind: Kind, message: str, **details: Any) -> Finding:
    fields = {"severity": Severity.WARNING, "kind": kind, "culprit": Culprit.UNKNOWN, "inconclusive": True}
    return Finding.model_validate({**fields, "ops": (op,), "message": message, **details})


def preconditions(lab: Lab, prepared: Mapping[str, Any], names: Sequence[str]) -> list[Finding]:
    """`names` are those of the user's cases."""
    op, found = prepared["op"], []
    ran = [trial for trial in lab.trials if trial.outputs]
    outcome = "disagree" if any(trial.failing_case for trial in ran) else "agree" if ran else "did not run"
    for name, problems in zip(names, prepared["problems"]):
        if problems:
            found.append(
                _doubt(
                    op,
                    Kind.PRECONDITION,
                    f"No forward pass could produce the operands in {name}: {'; '.join(problems)}. "
                    f"With consistent ones in their place, the targets {outcome}.",
                    case=name,
                    why=f"{op} is defined only on what {prepared['forward']} computed; elsewhere kernels may differ",
                    next="take them from a real forward pass, and give its attributes with --attr; io.npz has what ran",
                )
            )
    if prepared["orphan"]:
        message = f"No registered gradient uses {op}, so xrt cannot tell whether its operands are consistent."
        found.append(_doubt(op, Kind.PRECONDITION, message, next="compare the forward op with --gradient"))
    return found


def finite_differences(lab: Lab, prepared: Mapping[str, Any]) -> list[Finding]:
    result, forward = prepared["differences"], prepared["forward"]
    if forward is None:
        return []
    if result is None or not result["judged"]:
        reason = prepared["exemption"] or f"{forward} has no slope that can be measured at these operands"
        lab.unchecked.append(f"Finite differences: {reason}.")
        return []
    if not result["wrong"]:
        lab.properties.append(f"the gradient matches finite differences of {forward} at {result['judged']} elements")
        return []
    worst = result["worst"]
    claimed, slope = worst["gradient"], worst["slope"]
    return [
        Finding(
            severity=Severity.ERROR,
            kind=Kind.MISMATCH,
            culprit=Culprit.TENSORFLOW,
            ops=tuple(dict.fromkeys([prepared["op"], forward])),
            message=f"The gradient of {forward} is {number(claimed, slope)} for {worst['operand']}{worst['index']}, "
            f"where finite differences give {number(slope, claimed)}.",
            effect=f"{result['wrong']} of {result['judged']} sampled elements are off, on the CPU with no plugin",
        )
    ]


def lone_kernel(lab: Lab, prepared: Mapping[str, Any]) -> list[Finding]:
    """Eager and graph mode on the CPU mostly run the reference's own kernel, which cannot but agree with itself."""
    others = [t for t in lab.trials if t.target.mode == "xla" or t.target.device or t.plugin]
    if others or (prepared["differences"] or {}).get("judged"):
        return []
    message = f"Only the CPU's own kernel for {prepared['op']} ran, so it was compared with itself."
    if any(trial.asked for trial in lab.trials):
        return [note(message)]
    return [_doubt(prepared["op"], Kind.NO_SIGNAL, message, next="run it where a GPU or a plugin is present")]
