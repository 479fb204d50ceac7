"""Find the first generated case: sizes that the source accepts, and that are long enough to give it work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xrt.cases.casebook import Casebook
from xrt.cases.generate import PIXELS, UNIT, Sizes, with_batch
from xrt.cases.growth import elements
from xrt.core.cases import Case
from xrt.graphs.graph import Graph, names

# First sizes to try for the leading axis, and for each the most elements a row may have.
_LEADING = ((1, UNIT, math.inf), (16, UNIT, math.inf), (1, PIXELS, math.inf), (256, UNIT, 4096), (16000, UNIT, 4))
# The search for a longer input ends at this many elements. Each try is at least this many times the last.
_LONGEST, _STRIDE = 2**17, 3
_FILTERS = names("Where NonZero Compress Unique UniqueV2 DynamicPartition")


@dataclass(frozen=True)
class Start:
    """`others` are the candidates that come after `sizes`."""

    sizes: Sizes
    others: Sequence[Sizes]
    case: Case
    survey: Mapping[str, Any] | None
    least_batch: int


def _hollow(graph: Graph, survey: Mapping[str, Any] | None) -> int:
    """How many results are empty for want of length, as are the frames of a clip shorter than one frame."""
    filters = [n for n in graph.nodes if (n.op in _FILTERS and len(n.inputs) < 3) or "NonMaxSuppression" in n.op]
    filtered = {*filters, *graph.descendants(name for node in filters for name in node.outputs)}
    empty = [graph.by_name.get(name) for name in (survey["empty"] if survey else ())]
    return sum(node not in filtered and node.outputs[0] in graph.varying for node in empty if node)


def find_start(book: Casebook, graph: Graph, candidates: Sequence[Sizes]) -> Start | None:
    found: list[Start] = []
    longest = 0
    for (least, style, most), (index, sizes) in itertools.product(_LEADING, enumerate(candidates)):
        book.least_batch, count = least, elements(with_batch(sizes, least))
        small = all(elements({name: shape}) <= most for name, shape in sizes.items())
        if small and (not found or _STRIDE * longest <= count <= _LONGEST) and (case := book.draw(sizes, 1, style)):
            survey, longest = book.look(case.feeds), count
            found.append(Start(sizes, candidates[index + 1 :], case, survey, least))
            if not _hollow(graph, survey):
                break
    if not found:
        return None
    best = min(found, key=lambda start: _hollow(graph, start.survey) if start.survey else math.inf)
    for start in found:
        if start is not best:
            del book.work.reference[start.case]
    book.least_batch = best.least_batch
    if best.survey:
        book.record(best.case, best.survey)
    return best
