"""Shrink a graph and its inputs while a target still misbehaves on them.

Only one tensor is fetched at a time, because fetching more changes what a compiler fuses and can hide the fault.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.tensors import Array, Tensors
from xrt.graphs.align import Taps
from xrt.graphs.graph import IDENTITIES, Node

# Whether the fault shows when `fetch` is computed from these feeds and should equal this value.
Shows = Callable[[Tensors, str, Array], bool]
# Each costs a load and a run. Fusions rarely span more nodes.
MAX_REMOVALS = 24
MAX_HALVINGS = 16


@dataclass(frozen=True)
class Part:
    """Nodes cut out of a graph, what they are fed, and the right value of what they give."""

    nodes: tuple[Node, ...]
    feeds: Tensors
    fetch: str
    expected: Array

    @property
    def working(self) -> list[Node]:
        return [node for node in self.nodes if node.op not in IDENTITIES] or list(self.nodes)


class Reducer:
    def __init__(self, taps: Taps, shows: Shows) -> None:
        self._taps, self._graph, self._shows = taps, taps.graph, shows
        self._feedable = {name for name in taps.values if name in self._graph.varying}

    def part(self, window: Iterable[Node], fetch: str) -> Part:
        """`window`, with whatever it needs that cannot be fed: constants, shapes and tensor lists."""
        made = {name for node in window for name in node.outputs}
        nodes = self._graph.ancestors([fetch], stop=self._feedable - made)
        made.update(name for node in nodes for name in node.outputs if name not in self._feedable)
        feeds = {
            name: self._taps.values[name] for node in nodes for name in node.inputs if name in self._feedable - made
        }
        own = tuple(node for node in nodes if not self._graph.varying.isdisjoint(node.outputs)) or tuple(nodes)
        return Part(own, feeds, fetch, self._taps.values[fetch])

    def holds(self, part: Part) -> bool:
        return self._shows(part.feeds, part.fetch, part.expected)

    def _holds_up_to(self, tensor: str) -> bool:
        return self.holds(self.part(self._graph.ancestors([tensor]), tensor))

    def earliest(self, output: str) -> str:
        """Bisect for a tensor that shows the fault while none before it does."""
        cleared: set[Node] = set()
        while True:
            nodes = self._graph.ancestors([output])[:-1]
            candidates = [node for node in nodes if node not in cleared and node.outputs[0] in self._feedable]
            if not candidates:
                return output
            middle = candidates[len(candidates) // 2].outputs[0]
            if self._holds_up_to(middle):
                output = middle
            else:
                cleared.update(self._graph.ancestors([middle]))

    def smallest(self, fetch: str, limit: int | None = None) -> Part | None:
        """Grow a window back from `fetch` until the fault shows, then drop each node that it can do without."""
        nodes = [node for node in self._graph.ancestors([fetch]) if not self._graph.varying.isdisjoint(node.outputs)]
        nodes = nodes or self._graph.ancestors([fetch])
        size = 1
        while not self.holds(part := self.part(nodes[-size:], fetch)):
            if size >= min(len(nodes), limit or len(nodes)):
                return None
            size += max(1, size // 2)
        for node in part.nodes[:-1][:MAX_REMOVALS]:
            if node in part.nodes:
                smaller = self.part([other for other in part.nodes if other is not node], fetch)
                part = smaller if len(smaller.nodes) < len(part.nodes) and self.holds(smaller) else part
        return part

    def locate(self, output: str, hints: Sequence[str] = ()) -> Part | None:
        """`hints` are tensors that looked wrong when all were tapped, or that an error message named."""
        for hint in hints[:2]:
            if hint in self._taps.values and hint in self._graph.producer and (part := self.smallest(hint, limit=3)):
                return part
        return self.smallest(self.earliest(output))

    def shrink(self, part: Part, compute: Callable[[Tensors, str], Array | None]) -> Part:
        """Halve the feeds along each axis. `compute` gives the right value, or None if the graph rejects them."""
        tries = 0
        for axis in range(max((array.ndim for array in part.feeds.values()), default=0)):
            while (
                size := max(a.shape[axis] for a in part.feeds.values() if a.ndim > axis)
            ) > 1 and tries < MAX_HALVINGS:
                for half in (range(size // 2), range(size // 2, size)):
                    tries += 1
                    feeds = {
                        name: np.take(array, half, axis) if array.ndim > axis and array.shape[axis] == size else array
                        for name, array in part.feeds.items()
                    }
                    expected = compute(feeds, part.fetch)
                    if expected is not None and self._shows(feeds, part.fetch, expected):
                        part = Part(part.nodes, feeds, part.fetch, expected)
                        break
                else:
                    break
        return part
