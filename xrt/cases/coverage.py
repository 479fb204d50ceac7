"""What the cases exercised: live layers and channels, both sides of each threshold, and table rows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xrt.cases.domains import COMPARISONS, table_rows
from xrt.cases.landmarks import constant
from xrt.core.report import CoverageSummary
from xrt.core.tensors import Array
from xrt.core.wording import COUNTED, counted
from xrt.graphs.graph import Graph, Node
from xrt.graphs.layers import Layers, is_product, scopes, weight_of

_KINKED_AT_ZERO = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Celu", "PRelu")
# A bound this small only guards a division or a log, and no ordinary input reaches it.
_GUARD = 1e-5
# The usual scales reach nearer bounds than the first, and one past the second only keeps a value finite.
_FAR, _FARTHEST = 1e3, 1e12
_NAMED = 4


@dataclass
class Coverage:
    graph: Graph
    gates: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    truths: dict[str, tuple[bool, bool]] = field(default_factory=dict)
    rows: dict[str, Array] = field(default_factory=dict)
    silent: dict[str, bool] = field(default_factory=dict)
    ranked: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def add(self, survey: Mapping[str, Any]) -> None:
        for name, (low, high) in survey["gates"].items():
            if (seen := self.gates.get(name)) is not None:
                if seen[0].shape != low.shape:  # its last axis is dynamic, so it has no channels
                    low, high, seen = low.min(keepdims=True), high.max(keepdims=True), (seen[0].min(), seen[1].max())
                low, high = np.fmin(low, seen[0]), np.fmax(high, seen[1])
            self.gates[name] = (low, high)
        for name, (false, true) in survey["truths"].items():
            before = self.truths.get(name, (False, False))
            self.truths[name] = (before[0] or false, before[1] or true)
        for name, rows in survey["rows"].items():
            self.rows[name] = np.union1d(self.rows.get(name, rows), rows)
        for name, silent in survey["silent"].items():
            self.silent[name] = self.silent.get(name, True) and silent
        for name, shape in survey["ranked"].items():
            self.ranked[name] = tuple(map(max, self.ranked.get(name, shape), shape))

    def _thresholds(self, node: Node) -> list[float]:
        if node.op in _KINKED_AT_ZERO:
            return [0.0, 6.0] if node.op == "Relu6" else [0.0]
        after = [node]
        for _ in range(3):
            after = [reader for each in after for reader in self.graph.consumers.get(each.outputs[0], ())]
            if any(reader.op in ("Sqrt", "Rsqrt") for reader in after):
                return []  # it keeps a variance that rounding made negative out of a root
        found = [self.graph.scalar(name) for name in node.inputs] + [node.attrs.get("min"), node.attrs.get("max")]
        return [t for t in found if t is not None and math.isfinite(t) and (t == 0 or _GUARD < abs(t) < 1 / _GUARD)]

    def sides(self) -> Iterator[tuple[Node, str, bool]]:
        """Each side of each clamp, threshold and branch that an input can move, and whether a case reached it."""
        inner = {node.name for top in self.graph.nodes for body in top.bodies.values() for node in body.walk()}
        for node in self.graph.walk():
            if node.name not in inner and self.graph.varying.isdisjoint(node.inputs):
                continue
            if node.name in self.gates:
                low, high = self.gates[node.name]
                for threshold in self._thresholds(node):
                    yield node, f"below {threshold:g}", bool((low < threshold).any())
                    yield node, f"above {threshold:g}", bool((high > threshold).any())
            elif node.op in COMPARISONS and node.name in self.truths and not self._guards_an_index(node):
                yield node, "false", self.truths[node.name][0]
                yield node, "true", self.truths[node.name][1]

    def far_clamps(self) -> list[float]:
        """The size of each large bound that no case has passed."""
        found = []
        for name, (low, high) in self.gates.items():
            operands = node.inputs if (node := self.graph.by_name.get(name)) else ()
            bounds = [b for each in operands if (value := constant(self.graph, each)) is not None for b in value[:1]]
            found += [abs(b) for b in bounds if _FAR <= abs(b) <= _FARTHEST and not low.min() < b < high.max()]
        return found

    def _guards_an_index(self, node: Node) -> bool:
        """Keras wraps negative ids round, and valid ids never take that side."""
        zero = self.graph.value(node.inputs[1]) if node.op == "Less" else None
        return zero is not None and zero.dtype.kind == "i" and not zero.any()

    def tables(self) -> Iterator[tuple[Node, int, Array]]:
        """Each table of weights that the inputs index, its rows, and those that no case read."""
        for name, seen in self.rows.items():
            node = self.graph.by_name.get(name)
            if node and node.inputs[1] in self.graph.varying and (total := table_rows(self.graph, node)):
                yield node, total, np.setdiff1d(np.arange(total), seen % total)

    def _relus(self) -> dict[Node, Array]:
        """Whether each channel of each relu has fired."""
        nodes = [node for node in self.graph.walk() if node.op in ("Relu", "Relu6") and node.name in self.gates]
        return {node: self.gates[node.name][1] > 0 for node in nodes}

    def reached(self) -> int:
        """A count that grows whenever a case shows something new."""
        return int(
            sum(hit for _, _, hit in self.sides())
            + sum(map(np.sum, self._relus().values()))
            + sum(map(len, self.rows.values()))
        )

    def _weighted(self) -> Iterator[tuple[Node, bool]]:
        """Each product and convolution, and whether a case made it count towards an output."""
        dead = [node.outputs[0] for node, fired in self._relus().items() if not fired.any()]
        heard = set(Graph(tuple(self.graph.ancestors(self.graph.outputs, stop=dead)), (), ()).walk())
        for node in self.graph.walk():
            if is_product(node) and (node.name in self.silent or node.dtypes or node in self.graph.position):
                yield node, node in heard and not self.silent.get(node.name, bool(self.silent))

    def _layers(self, layers: Layers) -> list[tuple[Node, bool]]:
        """One product of each layer, and whether the layer was heard. A layer has a weight, or is a loop's body."""
        products = list(self._weighted())
        looped = {layers.of(node.name) for node, _ in products if node not in self.graph.position} - {None}
        found: dict[object, tuple[Node, bool]] = {}
        for node, heard in products:
            if node not in self.graph.position:
                key: object = tuple(scopes(node.name)) or node
            else:  # a recurrent cell's trial call feeds nothing
                key = weight_of(self.graph, node) if heard or layers.of(node.name) not in looped else None
            if key and (heard or key not in found):
                found[key] = node, heard
        return list(found.values())

    def _marks(self, layers: Layers) -> Iterator[tuple[str, int, int, str | None]]:
        """For each thing that is counted: its kind, how much of it was exercised, its size, and the rest in words."""
        weighted = self._layers(layers)
        # A model nested in another is one layer by name, however many it holds.
        shared = Counter(layers.of(node.name) for node, _ in weighted)
        for node, heard in weighted:
            layer = layers.of(node.name) if shared[layers.of(node.name)] == 1 else None
            yield "weighted layers", heard, 1, f"{layer or node.name} (it never reached an output)"
        for fired in self._relus().values():
            yield "channels", int(fired.sum()), fired.size, None
        for node, total, unread in self.tables():
            yield (
                "table rows",
                total - unread.size,
                total,
                f"{counted(unread.size, 'row')} of {layers.of(node.name) or node.name}",
            )
        for node, side, hit in self.sides():
            yield "threshold sides", hit, 1, f"{layers.of(node.name) or node.name} {node.op} {side}"

    def summary(self, layers: Layers) -> CoverageSummary:
        marks, counts = list(self._marks(layers)), {}
        for kind in COUNTED:
            if own := [(done, total) for name, done, total, _ in marks if name == kind]:
                counts[kind] = (sum(done for done, _ in own), sum(total for _, total in own))
        untested = list(dict.fromkeys(rest for _, done, total, rest in marks if rest and done < total))
        text = ", ".join(f"{done:,} of {total:,} {COUNTED[name]}" for name, (done, total) in counts.items())
        text = text or "every op"
        if untested:
            more = f" and {len(untested) - _NAMED} more" if len(untested) > _NAMED else ""
            text += f"; untested: {', '.join(untested[:_NAMED])}{more}"
        return CoverageSummary(text=text, counts=counts, untested=tuple(untested))
