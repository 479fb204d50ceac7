"""Find a region whose result changes from run to run. Threads meet only on large operands, and not every time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from xrt.core.tensors import Array
from xrt.judge.accounting.agreement import excess
from xrt.judge.accounting.regions import CROWD_RUNS, Difference
from xrt.judge.accounting.witness import Search


@dataclass(frozen=True)
class Race:
    # The shape of each input on which the whole file gave two answers. Empty if only the region was seen to.
    shapes: dict[str, tuple[int, ...]]


def _vary(results: Sequence[Array | None]) -> bool:
    ran = [result for result in results if result is not None]
    return any(excess(a, b) > 1 for a, b in itertools.pairwise(ran))


def race_in(difference: Difference, search: Search) -> Race | None:
    region, crowded = difference.region, [each for each in difference.shown if each.trial.crowded]
    if len(crowded) < len(difference.shown) or not crowded or not (size := crowded[0].trial.size):
        return None
    again = region.actual([crowded[0].trial.feeds] * CROWD_RUNS)
    if not _vary([crowded[0].actual, *again]):
        return None
    probes = region.probes
    fetches = [link.file for link in probes.interface.outputs]
    for trial in search.sized(size[0], (size[1], size[1] // 8)):
        feeds = probes.interface.for_file(probes.interface.with_state(trial.feeds))
        runs = probes.engine(probes.file.model, [feeds] * 2 * CROWD_RUNS, fetches)
        if any(_vary([(run or {}).get(name) for run in runs]) for name in fetches):
            return Race({name: array.shape for name, array in trial.feeds.items()})
    return Race({})
