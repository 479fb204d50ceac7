"""What an interpreter has installed. Workers send these, so they need nothing but Python."""

from __future__ import annotations

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Plugin:
    path: str
    package: str | None = None
    version: str | None = None
    # The environment variable that loads it, if no site folder does.
    variable: str | None = None

    @property
    def library(self) -> str:
        return os.path.basename(self.path)

    @property
    def switch(self) -> str:
        """How to turn it off."""
        if self.variable:
            return f"unset {self.variable}"
        return f"pip uninstall {self.package}" if self.package else f"move {self.path} out of that folder"

    def __str__(self) -> str:
        return self.library + (f" ({self.package} {self.version})" if self.package else "")


@dataclass(frozen=True)
class Installed:
    python: str
    platform: str
    versions: dict[str, str]
    plugins: tuple[Plugin, ...]


@dataclass(frozen=True)
class Env:
    """What cannot change within a process. Targets of one runtime and one environment share a worker."""

    python: str | None = None
    variables: tuple[tuple[str, str], ...] = ()
    plugins: tuple[Plugin, ...] = ()
