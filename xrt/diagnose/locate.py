"""Find where an ONNX file departs from its source.

Tensors that match by value are right. Past the last of them, a pair is found by experiment: a source tensor is
fed in place of an ONNX one, and if later tensors then match again, the fault lies just before that pair.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors, dtype_name, is_float
from xrt.diagnose.taps import step, tap
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.paired import Paired
from xrt.graphs.align import Aligner, Layout, Match, Taps, correlation, layouts, sample_of
from xrt.graphs.graph import IDENTITIES, REARRANGEMENTS, RESHAPES, Graph, Node
from xrt.sources.subject import OnnxFile

# How many arithmetic ops past the last right tensor to look, and how many pairs to try. An unfused attention
# block or LSTM cell is about a dozen ops deep.
MAX_DEPTH, MAX_TRIALS = 16, 150
# A trial runs on until it has passed this many nodes that mix in other values.
MIXES, MAX_TRIAL_NODES = 3, 40
# A pair is likely if it is this near, or its values correlate this well.
NEAR, ALIKE = 3, 0.5
_FREE = RESHAPES | {"Transpose", "Cast"}


@dataclass(frozen=True)
class Region:
    """ONNX `tensor` should hold `value`, the source's `source_tensor`. The nodes lie between it and what is right."""

    tensor: str
    source_tensor: str
    value: Array
    nodes: tuple[Node, ...]
    source_nodes: tuple[Node, ...]
    # The right tensors that `nodes` read.
    feeds: Tensors


def _depths(graph: Graph, cone: Sequence[Node], right: set[str], loops: bool = True) -> dict[str, int]:
    """For the cone's tensors and the right ones at its edge, how many arithmetic ops lie since the last right one.

    Without `loops`, all of a loop counts as one op and its inner tensors are left out, as beside an ONNX LSTM.
    """
    depths = {name: 0 for node in cone for name in node.inputs if name in right}
    for node in cone:
        if not graph.varying.isdisjoint(node.outputs):
            before = max((depths.get(name, 0) for name in node.inputs), default=0)
            depths.update(
                dict.fromkeys(node.outputs, max(1, before + (node.op not in _FREE and (loops or not _is_inner(node)))))
            )
    hidden = {name for node in cone if not loops and _is_inner(node) for name in node.outputs}
    return {name: depth for name, depth in depths.items() if name not in hidden}


def _is_inner(node: Node) -> bool:
    return "#" in node.name


def _namesakes(theirs: str, ours: str) -> bool:
    """Names only decide which pair is tried first."""
    return theirs.endswith(ours) or ours.endswith(theirs)


class Locator:
    """One look at `model`, a variant of the paired file in which the tensors in `feeds` are given."""

    def __init__(self, paired: Paired, aligner: Aligner, model: OnnxModel, feeds: Tensors, **engine: object) -> None:
        self._paired, self._aligner, self._source, self._engine = paired, aligner, aligner.source, engine
        self.model, self.graph = model, model.graph
        self.taps: Taps = tap(OnnxFile(paired.file.bench, model), feeds, None, **engine)
        self.matches = aligner.match_all(self.taps.values, self.graph.varying)
        self._right = {*self.matches, *feeds}
        self._source_right = {m.source for matches in self.matches.values() for m in matches} | set(
            self._source.graph.inputs
        )

    def run(self, model: OnnxModel, feeds: Tensors, fetches: Sequence[str]) -> dict[str, Array] | None:
        with contextlib.suppress(Stopped):
            return step(self._paired.file, model, feeds, fetches, **self._engine)
        return None

    def region(self, wrong: Sequence[str]) -> Region:
        """The first fault on the way to the source outputs named in `wrong`."""
        links = [link for link in self._paired.outputs.links if link.source.name in wrong]
        ends, source_ends = [link.onnx.name for link in links], [link.source.name for link in links]
        cone = self.graph.ancestors(ends, stop=self._right)
        source_cone = self._source.graph.ancestors(source_ends, stop=self._source_right - set(source_ends))
        depths = {**dict.fromkeys(ends, 0), **_depths(self.graph, cone, self._right)}
        loops = any(map(_is_inner, cone))
        source_depths = _depths(self._source.graph, source_cone, self._source_right - set(source_ends), loops)
        last = min(links, key=lambda link: depths[link.onnx.name])
        tried, found = 0, None
        for theirs, ours, value in self._candidates(cone, depths, source_depths, ends):
            if (tried := tried + 1) > MAX_TRIALS:
                break
            if found := self._restores(theirs, ours, value, cone):
                break
        if not found:
            value = self._source.values[last.source.name]
            found = self._between(last.onnx.name, last.source.name, value.transpose(last.perm) if last.perm else value)
        if not found.nodes and (idle := self._without_effect(found.tensor)):
            self._right -= idle
            return self.region(wrong)
        return found

    def _without_effect(self, tensor: str) -> set[str]:
        """Right-looking tensors after arithmetic that changed nothing. Such an op was exported badly, not lost."""
        own = {match.source for match in self.matches.get(tensor, ())}
        copies = {name for name, matches in self.matches.items() if own & {match.source for match in matches}}
        made = [name for node in self.graph.ancestors([tensor]) for name in node.outputs]
        first = next((name for name in [*self.graph.inputs, *made] if name in copies), tensor)
        between = set(self.graph.ancestors([tensor], stop=[first])) & set(self.graph.descendants([first]))
        source_ops = {node.op for name in own if (node := self._source.graph.producer.get(name))} - _FREE
        if all(node.op in _FREE for node in between) or len(source_ops) > 1:
            return set()
        return {name for node in between for name in node.outputs} & self._right

    def _between(self, theirs: str, ours: str, value: Array) -> Region:
        nodes = self.graph.ancestors([theirs], stop=self._right)
        # Source ops that only lead to tensors the ONNX file also has are not part of it.
        stop = self._source_right if ours not in self._source.graph.outputs else self._source_right - {ours}
        source_nodes = [
            n for n in self._source.graph.ancestors([ours], stop=stop) if n.outputs[0] in self._source.graph.varying
        ]
        feeds = {name: self.taps.values[name] for node in nodes for name in node.inputs if name in self._right}
        return Region(theirs, ours, value, tuple(nodes), tuple(source_nodes), feeds)

    def _candidates(
        self, cone: Sequence[Node], depths: Mapping[str, int], source_depths: Mapping[str, int], ends: Sequence[str]
    ) -> Iterator[tuple[str, str, Array]]:
        """Pairs nearest the right tensors first. One with a right ONNX tensor would mean an op was lost after it."""
        inside = set(cone)
        theirs = [
            name
            for name, depth in depths.items()
            if depth <= MAX_DEPTH
            and name in self.taps.values
            and name not in ends
            and inside.issuperset(self.graph.consumers.get(name, ()))
        ]
        graph = self._source.graph
        ours = [
            name
            for name, depth in source_depths.items()
            if depth <= MAX_DEPTH
            and name in self._source.values
            and (not depth or graph.producer[name].op not in IDENTITIES)
        ]
        # Unlike pairs far from the right tensors are many and seldom true, so they wait for all the likely ones.
        unlikely = []
        for level in range(1, MAX_DEPTH + 1):
            found = []
            for their, our in itertools.product(theirs, ours):
                # After a lost branch, the true pair is near on one side only, and its names may tell.
                named, both = _namesakes(their, our), (depths[their], source_depths[our])
                if level == (max(min(both), 1) if named and any(both) else max(both)):
                    edge = level < NEAR and not all(both) and not named
                    for rank, (likeness, layout) in enumerate(self._layouts(their, our)):
                        order = (
                            likeness < 0,
                            edge,
                            sum(both) if named else 2 * MAX_DEPTH,
                            rank,
                            -round(likeness, 2),
                            depths[their],
                        )
                        found.append((order, likeness > ALIKE or level <= NEAR, (their, our, layout)))
            for _, likely, pair in sorted(found, key=lambda item: item[0]):
                if likely:
                    yield self._injection(*pair)
                else:
                    unlikely.append(pair)
        yield from itertools.starmap(self._injection, unlikely)

    def _injection(self, their: str, our: str, layout: Layout) -> tuple[str, str, Array]:
        return their, our, layout(self._source.values[our]).astype(self.taps.values[their].dtype)

    def _layouts(self, their: str, our: str) -> list[tuple[float, Layout]]:
        """Plausible layouts with how alike they make the two. A negative figure marks a change of shape."""
        actual, wanted = self.taps.values[their], self._source.values[our]
        if (
            is_float(dtype_name(actual)) != is_float(dtype_name(wanted))
            or object in (actual.dtype, wanted.dtype)
            or not wanted.size
        ):
            return []
        if actual.size == wanted.size:
            picks = sample_of(actual.size)
            scored = [
                (correlation(each.moved(wanted).flat[picks], actual.flat[picks]), each)
                for each in layouts(wanted.shape, actual.shape)
            ]
            best = max(scored, key=lambda item: item[0])
            usual = [item for item in scored if item[1].keeps_axes][:3] or scored[:1]
            # Smooth images correlate well with their own transpose, so an unusual layout must be clearly better.
            return [best] if best[0] > max(ALIKE, usual[0][0] + 0.2) else usual[: 1 if usual[0][0] > ALIKE else 3]
        # Wrong pads or strides change the size, so the source's tensor is tried as it is, and channels first.
        rank = wanted.ndim
        perms = (
            dict.fromkeys([tuple(range(rank)), (0, rank - 1, *range(1, rank - 1))]) if actual.ndim == rank > 2 else {}
        )
        found = [Layout(wanted.shape, perm, tuple(wanted.shape[axis] for axis in perm)) for perm in perms]
        return [
            (-1.0, each)
            for each in found
            if each.shape[0] == actual.shape[0]
            and each.shape[1 if each.perm[1] > 1 else -1] == actual.shape[1 if each.perm[1] > 1 else -1]
        ]

    def _restores(self, tensor: str, ours: str, value: Array, cone: Sequence[Node]) -> Region | None:
        """A match right after the fed tensor could be a relu of the wrong layer, so it must survive other values."""
        mixed = {tensor: 0}
        nodes: list[Node] = []
        for node in cone:
            counts = [mixed[name] for name in node.inputs if name in mixed]
            if counts and max(counts) < MIXES and len(nodes) < MAX_TRIAL_NODES and tensor not in node.outputs:
                others = [name for name in node.inputs if name not in mixed and self._is_data(name)]
                mixed.update(
                    dict.fromkeys(
                        node.outputs, max(counts) + (bool(others) and node.op not in REARRANGEMENTS - {"Gather"})
                    )
                )
                nodes.append(node)
        outputs = {link.onnx.name: link for link in self._paired.outputs.links}
        fetches = [name for name in mixed if name != tensor and name in self.graph.varying]
        known = {
            n: self.taps.values[n]
            for node in nodes
            for n in node.inputs
            if n not in mixed and n in self.graph.varying and n in self.taps.values
        }
        # Shapes are computed anew, from tensors upstream of the fed one if need be.
        shapes = self.graph.ancestors(
            [n for node in nodes for n in node.inputs if n not in self.graph.varying], stop=self.graph.varying
        )
        known.update(
            {
                n: self.taps.values[n]
                for node in shapes
                for n in node.inputs
                if n in self.graph.varying and n not in mixed and n in self.taps.values
            }
        )
        results = self.run(self.model, {**known, tensor: value}, fetches) if fetches else None
        restored, anchor = False, (tensor, value)
        for name, result in (results or {}).items():
            found: list[Match] = self._aligner.match(result) if isinstance(result, np.ndarray) else []
            same = next((match for match in found if match.source == ours), None)
            # Later nodes that leave the source's result as it is are a bad copy of its op, as in a second modulo.
            if same and tensor in self._right and self.graph.producer[name].op not in _FREE and not self._is_idle(name):
                anchor = (name, same.layout(self._source.values[ours]))
            if name in outputs:
                restored |= any(match.source == outputs[name].source.name for match in found)
            elif mixed[name] and not same:
                restored |= any(match.source not in self._source_right for match in found)
            if restored and tensor not in self._right:
                break
        return self._between(anchor[0], ours, anchor[1]) if restored else None

    def _is_idle(self, name: str) -> bool:
        """Whether the node changed nothing in the run as it is, like a relu after a relu."""
        operands = [self.taps.values.get(operand) for operand in self.graph.producer[name].inputs]
        return any(operand is not None and np.array_equal(operand, self.taps.values[name]) for operand in operands)

    def _is_data(self, name: str) -> bool:
        constant = self.graph.constants.get(name)
        return name in self.graph.varying or bool(constant and constant.size > 1 and is_float(constant.dtype))
