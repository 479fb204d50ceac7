"""Find the pass, compiler or kernel behind a fault, by turning off what its runtime offers until it goes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from xrt.core.extension import Passes, Switch
from xrt.core.targets import Target


def _fewest(passes: Sequence[str], cured: Callable[[list[str]], bool]) -> list[str] | None:
    """The passes that must be off, by bisection. A second pass may redo what the first was stopped from doing."""
    if not cured(list(passes)):
        return None
    needed: list[str] = []
    while not (needed and cured(needed)):
        low, high = 0, len(passes)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if cured([*needed, *passes[:middle]]) else (middle, high)
        if not passes:
            return None
        needed.append(passes[high - 1])
        passes = passes[: high - 1]
    return needed[::-1]


def _of_passes(passes: Passes, cured: Callable[[Switch], bool]) -> Switch | None:
    names = _fewest(passes.names, lambda names: cured(passes.switch(names)))
    return passes.switch(names) if names else None


def find_switch(target: Target, weight_types: Collection[str], cured: Callable[[Switch], bool]) -> Switch | None:
    for each in target.runtime.switches:
        if each.only_in is not None and target.mode not in each.only_in:
            continue
        if isinstance(each, Passes):
            if switch := _of_passes(each, cured):
                return switch
        elif each.only_for in (None, *weight_types) and cured(each):
            return each
    return None
