"""Decide between ONNX runtimes that differ on a few nodes: by experiment if possible, and by a third witness if not."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xrt.core.errors import Stopped
from xrt.core.targets import ORT_NOOPT, TRACT, Target
from xrt.core.tensors import Array, Tensors
from xrt.diagnose.taps import step
from xrt.formats.onnx.edits import without_attribute
from xrt.formats.onnx.model import OnnxModel
from xrt.sources.subject import OnnxFile

REFERENCE = Target("onnx.reference")
CLOSED = 1000
Same = Callable[[Array | None, Array], bool]


def _gap(first: Array | None, second: Array) -> float:
    if first is None or first.shape != second.shape or second.dtype.kind != "f":
        return math.inf
    return float(np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf).max(initial=0))


@dataclass(frozen=True)
class Hearing:
    """A small model with one output, and a test of whether two results for it are the same."""

    file: OnnxFile
    model: OnnxModel
    feeds: Tensors
    same: Same

    def result(self, witness: Target, model: OnnxModel | None = None) -> Array | None:
        model = model or self.model
        output = model.graph.outputs[0]
        with contextlib.suppress(Stopped):
            if witness == REFERENCE:
                return step(self.file, model, self.feeds, [output], engine="reference")[output]
            options = {"concrete": True} if witness == TRACT else {}
            with OnnxFile(self.file.bench, model).runner(witness, **options) as runner:
                return runner.once(self.feeds, [output])[output]
        return None

    def ignored_attribute(self, suspect: Target) -> str | None:
        """An attribute whose deletion makes another runtime reproduce the suspect, which therefore ignores it."""
        other = TRACT if suspect == ORT_NOOPT else ORT_NOOPT
        theirs, before = self.result(suspect), self.result(other)
        if theirs is None or before is None or self.same(before, theirs):
            return None
        gap = _gap(before, theirs)
        for node in self.model.graph.nodes:
            for key in node.attrs:
                edited = without_attribute(node, key).applied(self.model)
                results = [self.result(runtime, edited) for runtime in (other, suspect)]
                # The edited node is another function with other rounding, so closing the gap counts as reproducing.
                if all(self.same(result, theirs) or _gap(result, theirs) < gap / CLOSED for result in results):
                    return f"the {key} attribute of {node.op}"
        return None
