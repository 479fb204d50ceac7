"""What `xrt op` has to say beyond the comparison of targets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from xrt.core.findings import Notes, of_command
from xrt.judge.trials import Trial

if TYPE_CHECKING:
    from xrt.sources.tensorflow.ops.prepare import Prepared


def preconditions(trials: Sequence[Trial], prepared: Prepared, names: Sequence[str]) -> Notes:
    """`names` are those of the user's cases."""
    op, ran = prepared["op"], [trial for trial in trials if trial.outputs]
    outcome = "disagree" if any(trial.failing_case for trial in ran) else "agree" if ran else "did not run"
    found = [
        of_command.inconsistent_operands(op, str(prepared["forward"]), name, problems, outcome)
        for name, problems in zip(names, prepared["problems"])
        if problems
    ]
    return Notes(found + [of_command.orphan_gradient(op)] * prepared["orphan"])


def finite_differences(prepared: Prepared) -> Notes:
    result, forward = prepared["differences"], prepared["forward"]
    if forward is None:
        return Notes()
    if result is None or not result["judged"]:
        reason = prepared["exemption"] or f"{forward} has no slope that can be measured at these operands"
        return Notes(unchecked=[f"Finite differences: {reason}."])
    if not result["wrong"]:
        return Notes(
            properties=[f"the gradient matches finite differences of {forward} at {result['judged']} elements"]
        )
    worst = result["worst"]
    element = f"{worst['operand']}{worst['index']}"
    finding = of_command.wrong_gradient(
        forward, element, worst["gradient"], worst["slope"], result["wrong"], result["judged"]
    )
    return Notes([finding.but(ops=tuple(dict.fromkeys([prepared["op"], forward])))])


def lone_kernel(trials: Sequence[Trial], prepared: Prepared) -> Notes:
    """Eager and graph mode on the CPU mostly run the reference's own kernel, which cannot but agree with itself."""
    others = [trial for trial in trials if trial.target.mode == "xla" or trial.target.device or trial.plugin]
    if others or (prepared["differences"] or {}).get("judged"):
        return Notes()
    return Notes([of_command.lone_kernel(prepared["op"], any(trial.asked for trial in trials))])
