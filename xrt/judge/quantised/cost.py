"""What does it cost? Decisions changed, cosine and accuracy on the user's own rows, against a limit."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.cases import Case
from xrt.core.errors import UsageError
from xrt.core.report import Loss
from xrt.core.tensors import Array, Tensors, dtype_name, is_float, real
from xrt.graphs.graph import RESHAPES, names
from xrt.judge import decisions
from xrt.judge.compare import cosine
from xrt.judge.quantised.simulation import Results, distortion
from xrt.judge.standard import Standard

# MLPerf's limit for a quantised model is 1% of accuracy. Most changed decisions are near ties, and cost about a third.
MAX_ACCURACY_DROP, MAX_DROP = 0.01, 0.03
_Z = 1.96
_LINEAR = names("MatMul Gemm BiasAdd Add AddV2 Conv Conv2D")


def _decided(array: Array) -> Array:
    """One class for each row, or for each place in a row."""
    if not is_float(dtype_name(array)):
        return array
    return real(array).argmax(-1) if array.ndim > 1 and array.shape[-1] > 1 else (real(array) > 0.5).astype(np.int64)


def _likeness(pairs: Sequence[tuple[Tensors, Tensors]]) -> float | None:
    floats = [
        (a[k], e[k]) for a, e in pairs for k in e if is_float(dtype_name(e[k])) and np.shape(a.get(k, ())) == e[k].shape
    ]
    return cosine(floats)


@dataclass(frozen=True, eq=False)
class Scale:
    """Measures outputs on `cases` against the source's. `labels` are for all their rows, in order."""

    standard: Standard
    cases: Sequence[Case]
    labels: Array | None = None

    @functools.cached_property
    def _kinds(self) -> dict[str, bool | None]:
        """Scores with no softmax come from a linear layer. An embedding that is pooled or normalised does not."""
        graph = self.standard.source.graph
        kinds = decisions.kinds([self.standard.work.reference[case] for case in self.cases], self.standard.invariants)
        last = {name: graph.source_of(name, RESHAPES | {"Cast"}) for name in kinds}
        return {n: None if kind and not ((op := last[n]) and op.op in _LINEAR) else kind for n, kind in kinds.items()}

    @property
    def assumed(self) -> bool:
        return self.labels is None and any(self._kinds.values())

    @property
    def limit(self) -> float:
        given = self.standard.session.options.max_drop
        return given if given is not None else MAX_DROP if self.labels is None else MAX_ACCURACY_DROP

    @functools.cached_property
    def _labelled(self) -> tuple[str, Array]:
        """The output that the labels are for, and the labels as its classes."""
        assert self.labels is not None
        outputs = [self.standard.work.reference[case] for case in self.cases]
        for name in sorted(self._kinds, key=lambda name: self._kinds[name] is None):
            arrays = [each[name] for each in outputs]
            count, classes = sum(_decided(a).size for a in arrays), max(arrays[0].shape[-1:], default=1)
            labels = self.labels
            if classes > 1 and labels.size == count * classes and np.isin(labels, (0, 1)).all():
                labels = labels.reshape(count, classes).argmax(-1)
            most = max(classes, 2) if is_float(dtype_name(arrays[0])) else math.inf
            if labels.size == count and labels.min() >= 0 and labels.max() < most:
                return name, labels.ravel()
        rows = sum(len(np.atleast_1d(each[next(iter(self._kinds))])) for each in outputs)
        raise UsageError(
            f"--labels has {self.labels.size:,} values from {self.labels.min():g} to {self.labels.max():g}, "
            f"which fit no output of the model on the {rows:,} rows of --inputs.",
            "Give one class for each row, counted from 0, or one-hot rows.",
        )

    def hits(self, results: Results) -> Array:
        name, labels = self._labelled
        decided = np.concatenate([_decided(results[case][name]).ravel() for case in self.cases])
        return np.asarray(decided == labels) if decided.shape == labels.shape else np.zeros(labels.shape, bool)

    def _accuracy(self, results: Results) -> dict[str, object]:
        """The interval is Agresti and Min's, for the difference of two proportions on the same rows."""
        ours, theirs = self.hits(self.standard.work.reference), self.hits(results)
        lost, won, count = int((ours & ~theirs).sum()) + 0.5, int((~ours & theirs).sum()) + 0.5, ours.size + 2
        middle, reach = (lost - won) / count, _Z * math.sqrt(lost + won - (lost - won) ** 2 / count) / count
        drop = float(ours.mean() - theirs.mean())
        return {"accuracy": float(theirs.mean()), "drop": drop, "interval": (middle - reach, middle + reach)}

    def loss(self, name: str, results: Results) -> Loss:
        pairs: list[tuple[Tensors, Tensors]] = [(results[c], self.standard.work.reference[c]) for c in self.cases]
        deciding = [output for output, kind in self._kinds.items() if kind is not None]
        marks = [mark for pair in pairs for mark in decisions.marks(*pair, deciding)]
        changed, total = int(sum(map(np.sum, marks))), sum(map(np.size, marks))
        found = Loss(
            target=name, changed=changed, decisions=total, cosine=_likeness(pairs), measure="decisions", drop=0
        )
        found = found.but(drop=changed / total) if total else found
        if self.labels is not None:
            return found.but(measure="accuracy", **self._accuracy(results))
        others = [output for output in self._kinds if output not in deciding]
        values = distortion((actual for actual, _ in pairs), (expected for _, expected in pairs), others)
        return found.but(measure="values", drop=min(values, 1)) if values > found.drop or not total else found

    def exceeds(self, loss: Loss) -> bool:
        return loss.drop > self.limit + 1e-12
