"""Fold the names of many releases into spans."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Sequence

from xrt.core.report import Run
from xrt.core.wording import listed

_PINNED = re.compile(r"([^=]+)==([^:@]+)(.*)")


def split(target: str) -> tuple[str, str | None]:
    """A target's name without its release, and that release."""
    return (match[1] + match[3], match[2]) if (match := _PINNED.fullmatch(target)) else (target, None)


def runs_of(chosen: Collection[str], every: Sequence[str]) -> list[list[str]]:
    """The `chosen` that are neighbours in `every`."""
    return [list(group) for inside, group in itertools.groupby(every, chosen.__contains__) if inside]


def named(chosen: Collection[str], every: Sequence[str]) -> list[str]:
    """`0.21.8 to 0.21.10` and `0.22.1`, for releases that are among `every`."""
    return [" to ".join(dict.fromkeys([run[0], run[-1]])) for run in runs_of(chosen, every)]


def folded(chosen: Iterable[str], runs: Iterable[Run]) -> list[str]:
    """The names of the `chosen` targets, with the releases of a scan as spans. Those between two pins are unknown."""
    releases: dict[str, list[str]] = {}
    for base, version in (split(run.target) for run in runs if run.scanned):
        releases.setdefault(base, []).extend(filter(None, [version]))
    names, chosen = [], list(chosen)
    for target in chosen:
        base, version = split(target)
        every = releases.get(base, [])
        own = [release for other, release in map(split, chosen) if other == base and release and release in every]
        names.append(f"{base} {listed(named(own, every))}" if version in own and len(own) > 1 else target)
    return list(dict.fromkeys(names))
