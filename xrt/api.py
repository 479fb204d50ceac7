"""The Python entry points."""

from __future__ import annotations

import contextlib
from typing import Any

from xrt.launch import Workers
from xrt.options import Options, StrPath
from xrt.pipeline import check_model
from xrt.records import Report


def check(model: StrPath, *, workers: Workers | None = None, **options: Any) -> Report:
    """Check a model, as `xrt check` does. The keywords are the fields of `Options`.

    Raises `UsageError` where the command would exit 2. Pass `workers` to share processes between checks.
    """
    with contextlib.nullcontext(workers) if workers else Workers() as pool:
        return check_model(model, Options(**options), pool)


def export(model: StrPath, *, workers: Workers | None = None, **options: Any) -> Report:
    """Export and validate only, as `xrt export` does."""
    with contextlib.nullcontext(workers) if workers else Workers() as pool:
        return check_model(model, Options(**options), pool, run=False)
