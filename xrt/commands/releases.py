"""Turn each target that names versions into one target for each release, with an environment to run in."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from xrt.core.errors import Stopped, UsageError
from xrt.core.targets import Roster, Target
from xrt.core.wording import listed
from xrt.readers.locks import versions_in
from xrt.workers import environments
from xrt.workers.session import Session


def _from_file(roster: Roster, path: Path) -> Roster:
    """A target that the file pins counts as named, so that a missing wheel is never passed over."""
    pins = versions_in(path)
    if not any(target.name in pins for target in roster.targets):
        raise UsageError(f"--versions-from: {path} pins only {listed(pins)}.", f"Add --on {next(iter(pins))}.")
    named = [
        dataclasses.replace(target, versions=versions)
        for target in (*roster.named, *(each for each in roster.implied if each.name in pins))
        for versions in (pins.get(target.name, [""]) if not target.versions else [target.versions])
    ]
    return dataclasses.replace(
        roster, named=tuple(named), implied=tuple(t for t in roster.implied if t.name not in pins)
    )


def _nearest(wanted: SpecifierSet, offered: Sequence[str]) -> str:
    ends = [Version(each.version.removesuffix(".*")) for each in wanted]
    below = [version for version in offered if Version(version) <= min(ends)]
    near = [*below[-1:], *[version for version in offered if Version(version) > min(ends)][:1]]
    return f"the nearest {'are' if near[1:] else 'is'} {listed(near)}"


def _matching(session: Session, target: Target) -> list[str]:
    releases, wanted = target.runtime.releases, SpecifierSet(target.versions)
    assert releases
    if target.is_one_release and (own := list(wanted.filter(environments.kept(releases)))):
        return own[:1]  # with no need of the network
    session.progress(f"listing the releases of {releases.wheel}")
    offered = environments.available(releases)
    if found := list(wanted.filter(offered)):
        return found
    if all(Version(each.version.removesuffix(".*")) < Version(releases.oldest) for each in wanted):
        reason = f"xrt supports {releases.wheel} from {releases.oldest}"
    else:
        reason = f"{releases.wheel}{target.versions} has no wheel for this Python and platform"
    raise Stopped("absent", f"{reason}; {_nearest(wanted, offered)}")


def _installed(session: Session, target: Target, version: str, place: str) -> Target:
    assert target.runtime.releases
    pinned = dataclasses.replace(target, versions=f"=={version}", scanned=not target.is_one_release)
    session.progress(f"installing {pinned.runtime.releases and pinned.runtime.releases.wheel} {version}{place}")
    try:
        python = environments.install(target.runtime.releases, version)
    except Stopped as stop:
        return dataclasses.replace(pinned, missing=stop.message)
    return dataclasses.replace(pinned, env=dataclasses.replace(target.env, python=python))


def _expanded(session: Session, target: Target) -> list[Target]:
    if not target.versions:
        return [target]
    try:
        versions = _matching(session, target)
    except Stopped as stop:
        return [dataclasses.replace(target, missing=stop.message)]
    return [
        _installed(session, target, version, f" ({number} of {len(versions)})" * (len(versions) > 1))
        for number, version in enumerate(versions, 1)
    ]


def resolved(session: Session, roster: Roster) -> Roster:
    """Nothing is installed, and no index is asked, unless a version was."""
    if session.options.versions_from:
        roster = _from_file(roster, Path(session.options.versions_from))
    named = {str(each): each for target in roster.named for each in _expanded(session, target)}
    return dataclasses.replace(roster, named=tuple(named.values()))
