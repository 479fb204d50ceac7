"""A quantised file's table and facts, as the screen and the page both have them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xrt.core import spans
from xrt.core.findings.of_precision import percent
from xrt.core.report import Loss, Quantisation, Run
from xrt.core.wording import listed

_NAMED_LAYERS = 3


def _cells(loss: Loss | None) -> dict[str, str]:
    if loss is None:
        return {}
    cells = {"decisions changed": f"{loss.changed:,} of {loss.decisions:,}"} if loss.decisions else {}
    cells |= {"cosine": f"{loss.cosine:.4f}"} if loss.cosine is not None else {}
    if loss.accuracy is not None and loss.interval:
        low, high = (100 * end for end in loss.interval)
        cells |= {
            "accuracy": percent(loss.accuracy),
            "points lost (95%)": f"{100 * loss.drop:.1f} ({low:.1f} to {high:.1f})",
        }
    return cells | ({"distortion": percent(loss.drop)} if loss.measure == "values" else {})


def table(found: Quantisation, runs: Sequence[Run]) -> tuple[list[list[str]], list[str]]:
    """Its rows, and a style for each. Releases that fare alike share a row."""
    losses = {loss.target: loss for loss in found.losses}
    right = {run.target: run.agrees for run in runs if run.agrees is not None} | {t: x.right for t, x in losses.items()}
    cells = {t: {"computes it": "rightly" if ok else "wrongly", **_cells(losses.get(t))} for t, ok in right.items()}
    if found.source_accuracy is not None:
        cells["the source"] = {"accuracy": percent(found.source_accuracy)}
    columns = list(dict.fromkeys(["computes it", *(key for each in cells.values() for key in each)]))
    alike: dict[tuple[str, ...], list[str]] = {}
    for target, each in cells.items():
        alike.setdefault((spans.split(target)[0], *(each.get(key, "") for key in columns)), []).append(target)
    rows = [[name, *key[1:]] for key, names in alike.items() for name in spans.folded(names, runs)]
    return [["", *columns], *rows], ["bold", *("red" * (row[1] == "wrongly") for row in rows)]


def facts(found: Quantisation) -> Iterator[tuple[str, str]]:
    weights = (
        "; {:,} of {:,} weights are within half a step of the source's".format(*found.weights) if found.weights else ""
    )
    yield "precision", found.precision + weights
    if largest := sorted(found.layers, key=lambda layer: -layer.share)[:_NAMED_LAYERS]:
        yield "loss", "largest own shares: " + listed(f"{layer.node} {percent(layer.share)}" for layer in largest)
