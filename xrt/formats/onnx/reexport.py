"""When a runtime refuses xrt's export, try it at an older opset, where many ops have a simpler form."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.targets import Target
from xrt.formats.onnx import exporting
from xrt.formats.onnx.model import Unreadable
from xrt.formats.paired import Paired
from xrt.sources.subject import TfModel

# The last before axes became operands of reductions, and the last before they did for Squeeze, Split and ReduceSum.
OPSETS = (17, 12)


def runs(paired: Paired, target: Target, case: Case) -> bool:
    try:
        with paired.file.runner(target) as runner:
            paired.run_case(runner, case)
    except Stopped as stop:
        if stop.blameless:
            raise
        return stop.status not in ("cannot-run", "crashed")
    return True


def older_opset(source: TfModel, targets: Sequence[Target], case: Case) -> tuple[int, Paired] | None:
    """The newest older one at which every target runs the case."""
    session = source.session
    for opset in below(session.options.opset):
        session.progress(f"exporting at opset {opset}")
        try:
            result = exporting.convert(source, path := session.scratch / f"opset-{opset}.onnx", opset=opset)
            paired = Paired.of(source, exporting.open_file(session, path), result["states"])
        except (Stopped, Unreadable):
            continue
        if not result["blockers"] and all(runs(paired, target, case) for target in targets):
            return opset, paired
    return None


def below(opset: int) -> list[int]:
    return [older for older in OPSETS if older < opset]
