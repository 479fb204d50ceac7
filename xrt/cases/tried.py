"""Say how far the cases went, as a pass holds no further: their sizes, their calls, and what was left as ties."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.cases import Case
from xrt.core.report import Tried

_NAMED = 3


def _spans(shapes: Sequence[tuple[int, ...]]) -> tuple[tuple[int, int], ...]:
    """An input of unknown rank is described by the cases that have the first one's."""
    return tuple((min(sizes), max(sizes)) for sizes in zip(*(s for s in shapes if len(s) == len(shapes[0]))))


def _sizes_text(sizes: dict[str, tuple[tuple[int, int], ...]]) -> list[str]:
    """Inputs that vary alike are named together, and the longest come first."""
    alike: dict[tuple[tuple[int, int], ...], list[str]] = {}
    for name, spans in sizes.items():
        if any(low < high for low, high in spans):
            alike.setdefault(spans, []).append(name)
    texts = []
    for spans in sorted(alike, key=lambda spans: [-high for low, high in spans[1:] if low < high] or [0]):
        first, *rest = alike[spans]
        shape = ", ".join(f"{low}..{high}" if low < high else str(low) for low, high in spans)
        texts.append(f"{first}{f' and {len(rest)} more' if rest else ''} [{shape}]")
    return texts[:_NAMED] + ["other sizes in report.json"] * (len(texts) > _NAMED) or ["one size"]


def summary(cases: Sequence[Case], state_option: bool, ties: float) -> Tried:
    sizes = {name: _spans([case.feeds[name].shape for case in cases]) for name in cases[0].feeds}
    calls = max(len(case.calls) for case in cases)
    run = f"up to {calls:,} calls in a row" if calls > 1 else "single calls"
    state = "with --state" if state_option else "no --state"
    unjudged = f"{100 * ties:.2g}%" if ties < 0.1 else f"{ties:.0%}"
    parts = [*_sizes_text(sizes), f"{run}, {state}", f"{unjudged} of values left as ties" if ties else "no ties"]
    return Tried(text="; ".join(parts), sizes=sizes, calls=calls, state_option=state_option, ties=ties)
