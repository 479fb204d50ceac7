"""Find where an ONNX file departs from its source.

Tensors that match by value are right. Past the last of them, a pair is found by experiment: a source tensor is
fed in place of an ONNX one, and if later tensors then match again, the fault lies just before that pair.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors, dtype_name, is_float
from xrt.diagnose.taps import step, tap
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.paired import Paired
from xrt.graphs.align import Aligner, Layout, Taps, correlation, layouts, sample_of
from xrt.graphs.graph import IDENTITIES, REARRANGEMENTS, RESHAPES, Graph, Node
from xrt.workers.stepping import Engine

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
    depths = {name: 0 for name in _inputs(cone) if name in right}
    for node in cone:
        if not graph.varying.isdisjoint(node.outputs):
            before = max((depths.get(name, 0) for name in node.inputs), default=0)
            counts = node.op not in _FREE and (loops or not _is_inner(node))
            depths.update(dict.fromkeys(node.outputs, max(1, before + counts)))
    hidden = {name for node in cone if not loops and _is_inner(node) for name in node.outputs}
    return {name: depth for name, depth in depths.items() if name not in hidden}


def _is_inner(node: Node) -> bool:
    return "#" in node.name


def _namesakes(theirs: str, ours: str) -> bool:
    """Names only decide which pair is tried first."""
    return theirs.endswith(ours) or ours.endswith(theirs)


def _inputs(nodes: Iterable[Node]) -> list[str]:
    return [name for node in nodes for name in node.inputs]


def _layouts(actual: Array, wanted: Array) -> list[tuple[float, Layout]]:
    """Plausible layouts with how alike they make the two. A negative figure marks a change of shape."""
    same_kind = is_float(dtype_name(actual)) == is_float(dtype_name(wanted))
    if not same_kind or object in (actual.dtype, wanted.dtype) or not wanted.size:
        return []
    if actual.size != wanted.size:
        return [(-1.0, each) for each in _resized_layouts(actual, wanted)]
    picks, options = sample_of(actual.size), layouts(wanted.shape, actual.shape)
    scored = [(correlation(each.moved(wanted).flat[picks], actual.flat[picks]), each) for each in options]
    best = max(scored, key=lambda item: item[0])
    usual = [item for item in scored if item[1].keeps_axes][:3] or scored[:1]
    # Smooth images correlate well with their own transpose, so an unusual layout must be clearly better.
    return [best] if best[0] > max(ALIKE, usual[0][0] + 0.2) else usual[: 1 if usual[0][0] > ALIKE else 3]


def _resized_layouts(actual: Array, wanted: Array) -> Iterator[Layout]:
    """Wrong pads or strides change the size, so the source's tensor is tried as it is, and channels first."""
    if actual.ndim == (rank := wanted.ndim) > 2 and actual.shape[0] == wanted.shape[0]:
        for channels, perm in ((-1, tuple(range(rank))), (1, (0, rank - 1, *range(1, rank - 1)))):
            if actual.shape[channels] == wanted.shape[-1]:
                yield Layout(wanted.shape, perm, tuple(wanted.shape[axis] for axis in perm))


class Locator:
    """One look at `model`, a variant of the paired file in which the tensors in `feeds` are given."""

    def __init__(self, paired: Paired, aligner: Aligner, model: OnnxModel, feeds: Tensors, engine: Engine) -> None:
        self._paired, self._aligner, self._source, self._engine = paired, aligner, aligner.source, engine
        self.model, self.graph = model, model.graph
        self.taps: Taps = tap(paired.file.over(model), feeds, None, engine)
        self.matches = aligner.match_all(self.taps.values, self.graph.varying)
        self._right = {*self.matches, *feeds}
        self._sources = {name: {match.source for match in matches} for name, matches in self.matches.items()}
        self._source_right = set(self._source.graph.inputs).union(*self._sources.values())

    def run(self, model: OnnxModel, feeds: Tensors, fetches: Sequence[str]) -> dict[str, Array] | None:
        with contextlib.suppress(Stopped):
            return step(self._paired.file, model, feeds, fetches, self._engine)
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
        trials = itertools.islice(self._candidates(cone, depths, source_depths, ends), MAX_TRIALS)
        found = next(filter(None, (self._restores(*trial, cone) for trial in trials)), None)
        if not found:
            value = self._source.values[last.source.name]
            found = self._between(last.onnx.name, last.source.name, value.transpose(last.perm) if last.perm else value)
        if not found.nodes and (idle := self._without_effect(found.tensor)):
            self._right -= idle
            return self.region(wrong)
        return found

    def _without_effect(self, tensor: str) -> set[str]:
        """Right-looking tensors after arithmetic that changed nothing. Such an op was exported badly, not lost."""
        own = self._sources.get(tensor, set())
        copies = {name for name, sources in self._sources.items() if own & sources}
        made = [name for node in self.graph.ancestors([tensor]) for name in node.outputs]
        first = next((name for name in [*self.graph.inputs, *made] if name in copies), tensor)
        between = set(self.graph.ancestors([tensor], stop=[first])) & set(self.graph.descendants([first]))
        source_ops = {node.op for name in own if (node := self._source.graph.producer.get(name))} - _FREE
        if {node.op for node in between} <= _FREE or len(source_ops) > 1:
            return set()
        return {name for node in between for name in node.outputs} & self._right

    def _between(self, theirs: str, ours: str, value: Array) -> Region:
        nodes = self.graph.ancestors([theirs], stop=self._right)
        # Source ops that only lead to tensors the ONNX file also has are not part of it.
        graph = self._source.graph
        stop = self._source_right if ours not in graph.outputs else self._source_right - {ours}
        source_nodes = [node for node in graph.ancestors([ours], stop=stop) if node.outputs[0] in graph.varying]
        feeds = {name: self.taps.values[name] for name in _inputs(nodes) if name in self._right}
        return Region(theirs, ours, value, tuple(nodes), tuple(source_nodes), feeds)

    def _candidates(
        self, cone: Sequence[Node], depths: Mapping[str, int], source_depths: Mapping[str, int], ends: Sequence[str]
    ) -> Iterator[tuple[str, str, Array]]:
        """Pairs nearest the right tensors first. One with a right ONNX tensor would mean an op was lost after it."""
        theirs, ours = self._onnx_tensors(cone, depths, ends), self._source_tensors(source_depths)
        # Unlike pairs far from the right tensors are many and seldom true, so they wait for all the likely ones.
        unlikely = []
        for level in range(1, MAX_DEPTH + 1):
            for _, likeness, pair in sorted(self._pairs_at(level, theirs, ours), key=lambda item: item[0]):
                if likeness > ALIKE or level <= NEAR:
                    yield self._injection(*pair)
                else:
                    unlikely.append(pair)
        yield from itertools.starmap(self._injection, unlikely)

    def _onnx_tensors(self, cone: Sequence[Node], depths: Mapping[str, int], ends: Sequence[str]) -> dict[str, int]:
        inside, consumers = set(cone), self.graph.consumers
        near = (name for name in depths if depths[name] <= MAX_DEPTH and name in self.taps.values and name not in ends)
        return {name: depths[name] for name in near if inside.issuperset(consumers.get(name, ()))}

    def _source_tensors(self, depths: Mapping[str, int]) -> dict[str, int]:
        producer = self._source.graph.producer
        near = (name for name in depths if depths[name] <= MAX_DEPTH and name in self._source.values)
        return {name: depths[name] for name in near if not depths[name] or producer[name].op not in IDENTITIES}

    def _pairs_at(
        self, level: int, theirs: Mapping[str, int], ours: Mapping[str, int]
    ) -> Iterator[tuple[tuple[float, ...], float, tuple[str, str, Layout]]]:
        """The pairs that lie this deep, each after its place in the queue and its likeness."""
        for their, our in itertools.product(theirs, ours):
            # After a lost branch, the true pair is near on one side only, and its names may tell.
            named, both = _namesakes(their, our), (theirs[their], ours[our])
            if level == (max(min(both), 1) if named and any(both) else max(both)):
                edge = level < NEAR and not all(both) and not named
                distance = sum(both) if named else 2 * MAX_DEPTH
                for rank, (likeness, layout) in enumerate(_layouts(self.taps.values[their], self._source.values[our])):
                    order = (likeness < 0, edge, distance, rank, -round(likeness, 2), theirs[their])
                    yield order, likeness, (their, our, layout)

    def _injection(self, their: str, our: str, layout: Layout) -> tuple[str, str, Array]:
        return their, our, layout(self._source.values[our]).astype(self.taps.values[their].dtype)

    def _trial_nodes(self, tensor: str, cone: Sequence[Node]) -> tuple[list[Node], dict[str, int]]:
        """The nodes to run after `tensor`, and for each result how often other values have been mixed into it."""
        mixed = {tensor: 0}
        nodes: list[Node] = []
        for node in cone:
            counts = [mixed[name] for name in node.inputs if name in mixed]
            if counts and max(counts) < MIXES and len(nodes) < MAX_TRIAL_NODES and tensor not in node.outputs:
                others = any(name not in mixed and self._is_data(name) for name in node.inputs)
                mixes = others and node.op not in REARRANGEMENTS - {"Gather"}
                mixed.update(dict.fromkeys(node.outputs, max(counts) + mixes))
                nodes.append(node)
        return nodes, mixed

    def _trial(self, tensor: str, value: Array, nodes: Sequence[Node], mixed: Mapping[str, int]) -> dict[str, Array]:
        varying, values = self.graph.varying, self.taps.values
        fetches = [name for name in mixed if name != tensor and name in varying]
        # Shapes are computed anew, from tensors upstream of the fed one if need be.
        shapes = self.graph.ancestors([name for name in _inputs(nodes) if name not in varying], stop=varying)
        known = {n: values[n] for n in _inputs([*nodes, *shapes]) if n in varying and n not in mixed and n in values}
        return (self.run(self.model, {**known, tensor: value}, fetches) or {}) if fetches else {}

    def _restores(self, tensor: str, ours: str, value: Array, cone: Sequence[Node]) -> Region | None:
        """A match right after the fed tensor could be a relu of the wrong layer, so it must survive other values."""
        nodes, mixed = self._trial_nodes(tensor, cone)
        outputs = {link.onnx.name: link.source.name for link in self._paired.outputs.links}
        restored, anchor = False, (tensor, value)
        for name, result in self._trial(tensor, value, nodes, mixed).items():
            found = self._matches_by_source(result)
            # Later nodes that leave the source's result as it is are a bad copy of its op, as in a second modulo.
            if ours in found and tensor in self._right and self._does_arithmetic(name):
                anchor = (name, found[ours](self._source.values[ours]))
            if name in outputs:
                restored |= outputs[name] in found
            elif mixed[name] and ours not in found:
                restored |= not self._source_right.issuperset(found)
            if restored and tensor not in self._right:
                break
        return self._between(anchor[0], ours, anchor[1]) if restored else None

    def _matches_by_source(self, result: object) -> dict[str, Layout]:
        """The source tensors that `result` equals, each with the first layout in which it does."""
        matches = self._aligner.match(result) if isinstance(result, np.ndarray) else []
        return {match.source: match.layout for match in reversed(matches)}

    def _does_arithmetic(self, name: str) -> bool:
        """Whether the node changed values in the run as it is, unlike a relu after a relu."""
        node, values = self.graph.producer[name], self.taps.values
        operands = [values[operand] for operand in node.inputs if operand in values]
        return node.op not in _FREE and not any(np.array_equal(operand, values[name]) for operand in operands)

    def _is_data(self, name: str) -> bool:
        constant = self.graph.constants.get(name)
        return name in self.graph.varying or bool(constant and constant.size > 1 and is_float(constant.dtype))
