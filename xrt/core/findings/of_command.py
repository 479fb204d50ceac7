"""Findings that only accept rules, `xrt replay` or `xrt op` give."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.findings import coded, doubt, error, note, warning
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.wording import counted, listed, number

UNKNOWN, PRECONDITION = Culprit.UNKNOWN, Kind.PRECONDITION


def accepted(finding: Finding, reason: str) -> Finding:
    message = f"{finding.message} Accepted: {reason}"
    return finding.but(severity=Severity.NOTE, inconclusive=False, accepted=reason, message=message)


@coded
def unused_acceptance(sort: str, reason: str) -> Finding:
    """An accepted finding has stopped occurring."""
    message = f"The accepted {sort} finding no longer occurs ({reason})."
    return warning(PRECONDITION, UNKNOWN, message, next="remove it from the accepted findings")


@coded
def all_accepted(count: int, run: bool) -> Finding:
    """Nothing is left once the accepted findings are set aside."""
    message = f"With {counted(count, 'finding')} accepted, nothing is left that {'ran' if run else 'was exported'}."
    return doubt(PRECONDITION, UNKNOWN, message, next="mend the finding, or add a target that can run the model")


@coded
def replay_environment(changes: Sequence[str]) -> Finding:
    """How a replay's environment differs from the recorded one."""
    if not changes:
        return note(PRECONDITION, UNKNOWN, "The platform, the runtimes' versions and their flags are as recorded.")
    return note(PRECONDITION, UNKNOWN, f"The environment has changed since the check: {'; '.join(changes)}.")


@coded
def replay_file_changed(path: str) -> Finding:
    """The run folder's ONNX file is not the recorded one."""
    message = f"{path} is not the file that was recorded: it has been replaced or damaged since."
    return warning(PRECONDITION, UNKNOWN, message)


@coded
def replay_noise_unknown(cases: Sequence[str]) -> Finding:
    """A replay differs slightly, and cannot measure the noise."""
    message = (
        f"The differences on {listed(cases, 2)} look like rounding, but the check did not measure "
        "the noise there, and no file that it proved can be stepped here."
    )
    return doubt(PRECONDITION, UNKNOWN, message, next="run `xrt check --onnx` on the source")


@coded
def op_compared(title: str) -> Finding:
    """What `xrt op` compared."""
    return note(PRECONDITION, UNKNOWN, f"Compared {title}.")


@coded
def inconsistent_operands(op: str, forward: str, case: str, problems: Sequence[str], outcome: str) -> Finding:
    """No forward pass could have made a gradient op's operands."""
    return doubt(
        PRECONDITION,
        UNKNOWN,
        f"No forward pass could produce the operands in {case}: {'; '.join(problems)}. "
        f"With consistent ones in their place, the targets {outcome}.",
        ops=(op,),
        case=case,
        why=f"{op} is defined only on what {forward} computed; elsewhere kernels may differ",
        next="take them from a real forward pass, and give its attributes with --attr; io.npz has what ran",
    )


@coded
def orphan_gradient(op: str) -> Finding:
    """No registered gradient uses this gradient op."""
    message = f"No registered gradient uses {op}, so xrt cannot tell whether its operands are consistent."
    return doubt(PRECONDITION, UNKNOWN, message, ops=(op,), next="compare the forward op with --gradient")


@coded
def wrong_gradient(forward: str, element: str, gradient: float, slope: float, wrong: int, judged: int) -> Finding:
    """A gradient differs from finite differences."""
    return error(
        Kind.MISMATCH,
        Culprit.TENSORFLOW,
        f"The gradient of {forward} is {number(gradient, slope)} for {element}, "
        f"where finite differences give {number(slope, gradient)}.",
        effect=f"{wrong} of {judged} sampled elements are off, on the CPU with no plugin",
    )


@coded
def lone_kernel(op: str, asked: bool) -> Finding:
    """Only one kernel of the op ran."""
    message = f"Only the CPU's own kernel for {op} ran, so it was compared with itself."
    if asked:
        return note(PRECONDITION, UNKNOWN, message)
    return doubt(Kind.NO_SIGNAL, UNKNOWN, message, ops=(op,), next="run it where a GPU or a plugin is present")
