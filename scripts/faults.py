"""Plant one fault in an ONNX model. Each planter returns the node that it spoilt, or None if it does not apply."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "Elu", "Selu", "Softsign", "LeakyRelu", "Softmax", "LogSoftmax", "Erf")
WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Gather", "LSTM", "GRU", "RNN", "Einsum")


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


class Site:
    """A node that the inputs reach, and the means to change it."""

    def __init__(self, model: onnx.ModelProto, name: str, rng: np.random.Generator) -> None:
        self.model, self.rng = model, rng
        self.graph, self.node = next((g, n) for g in graphs(model.graph) for n in g.node if n.name == name)
        self.op = self.node.op_type
        self._stored = {tensor.name: tensor for graph in graphs(model.graph) for tensor in graph.initializer}

    def constant(self, slot: int) -> np.ndarray | None:
        name = self.node.input[slot] if slot < len(self.node.input) else ""
        return numpy_helper.to_array(self._stored[name]).copy() if name in self._stored else None

    def set_constant(self, slot: int, value: np.ndarray) -> bool:
        """False if that would change nothing. Other readers of the constant keep the old one."""
        old = self.constant(slot)
        if old is not None and np.array_equal(old, value):
            return False
        name = self.node.input[slot]
        if sum(name in node.input for graph in graphs(self.model.graph) for node in graph.node) > 1:
            self.node.input[slot] = name = f"{self.node.name}/own{slot}"
            self._stored[name] = self.model.graph.initializer.add()
        self._stored[name].CopyFrom(numpy_helper.from_array(np.array(value, order="C"), name))
        return True

    def attribute(self, key: str) -> object:
        return next((helper.get_attribute_value(a) for a in self.node.attribute if a.name == key), None)

    def set_attribute(self, key: str, value: object) -> bool:
        changed = self.attribute(key) != value
        kept = [a for a in self.node.attribute if a.name != key]
        del self.node.attribute[:]
        self.node.attribute.extend([*kept, helper.make_attribute(key, value)])
        return changed

    def become(self, op: str, operands: int | None = None) -> bool:
        self.node.op_type = op
        del self.node.attribute[:]
        del self.node.input[operands or len(self.node.input) :]
        return True

    def append(self, op: str, *others: str, **attrs: object) -> NodeProto:
        output, self.node.output[0] = self.node.output[0], self.node.name + "/inner"
        added = helper.make_node(op, [self.node.output[0], *others], [output], self.node.name + "/added", **attrs)
        index = list(self.graph.node).index(self.node) + 1
        self.graph.node.insert(index, added)
        return self.graph.node[index]

    def weight(self) -> tuple[int, np.ndarray] | None:
        found = [(slot, self.constant(slot)) for slot in range(len(self.node.input))] if self.op in WEIGHTED else []
        return next(
            ((s, w) for s, w in found if w is not None and w.dtype == np.float32 and w.squeeze().ndim > 1), None
        )

    def scalar(self) -> tuple[int, np.ndarray] | None:
        found = [(slot, self.constant(slot)) for slot in range(len(self.node.input))]
        return next(((s, c) for s, c in found if c is not None and c.dtype == np.float32 and c.size == 1), None)


Planter = Callable[[Site], object]
PLANTERS: dict[str, Planter] = {}


def planter(function: Planter) -> Planter:
    PLANTERS[function.__name__] = function
    return function


@planter
def lost_activation(site: Site) -> object:
    return site.op in (*ACTIVATIONS, "Clip") and site.become("Identity", 1)


@planter
def other_activation(site: Site) -> object:
    others = {
        "Relu": "LeakyRelu",
        "Sigmoid": "HardSigmoid",
        "Tanh": "Softsign",
        "Elu": "Selu",
        "Selu": "Elu",
        "Erf": "Tanh",
    }
    return site.op in others and site.become(others[site.op])


@planter
def extra_activation(site: Site) -> object:
    readers = [node.op_type for node in site.graph.node if site.node.output[0] in node.input]
    # Before a relu, a clip or a max it may change nothing.
    harmless = {"Relu", "Clip", "Max", "Transpose", "Squeeze", "Reshape"}
    return site.op in ("Conv", "MatMul", "Gemm") and not harmless & set(readers) and site.append("Relu")


@planter
def lost_cap(site: Site) -> object:
    bounds = [site.constant(slot) for slot in (1, 2)] if site.op == "Clip" else [None]
    return all(bound is not None for bound in bounds) and bounds[0] == 0 and site.become("Relu", 1)


@planter
def slope(site: Site) -> object:
    return site.op == "LeakyRelu" and site.set_attribute("alpha", 0.3)


@planter
def axis(site: Site) -> object:
    return site.op in ("Softmax", "LogSoftmax") and site.set_attribute("axis", int(site.rng.choice([0, -2])))


@planter
def batch_mean(site: Site) -> object:
    """A mean over the batch as well, which a batch of one cannot show."""
    if site.op not in ("ReduceMean", "GlobalAveragePool"):
        return False
    site.model.graph.initializer.append(numpy_helper.from_array(np.array([0]), "planted_axis"))
    inner, output = site.node.name + "/inner", site.node.output[0]
    site.append("ReduceMean", "planted_axis").output[0] = inner + "/mean"
    index = list(site.graph.node).index(site.node) + 2
    site.graph.node.insert(index, helper.make_node("Shape", [inner], [inner + "/shape"], inner + "/Shape"))
    site.graph.node.insert(
        index + 1, helper.make_node("Expand", [inner + "/mean", inner + "/shape"], [output], inner + "/Expand")
    )
    return True


@planter
def pads(site: Site) -> object:
    now = site.constant(1) if site.op == "Pad" else site.attribute("pads")
    if now is None or not any(now):
        return False
    moved, half = np.array(now), len(now) // 2
    index = int(np.flatnonzero(moved)[-1])
    moved[index] -= 1
    moved[(index + half) % len(moved)] += 1
    return site.set_constant(1, moved) if site.op == "Pad" else site.set_attribute("pads", moved.tolist())


@planter
def epsilon(site: Site) -> object:
    if isinstance(now := site.attribute("epsilon"), float):
        return site.set_attribute("epsilon", 1e-3 if now < 5e-4 else 1e-5)
    found = site.scalar() if site.op == "Add" else None
    return (
        found
        and 0 < found[1] < 2e-3
        and site.set_constant(found[0], np.full_like(found[1], 1e-3 if found[1] < 5e-4 else 1e-5))
    )


@planter
def scale(site: Site) -> object:
    found = site.scalar() if site.op in ("Mul", "Div") else None
    return found and 1e-4 < abs(found[1]) < 1e4 and site.set_constant(found[0], found[1] * np.float32(1.01))


@planter
def operand_order(site: Site) -> object:
    if site.op not in ("Sub", "Div", "Concat") or len(site.node.input) < 2:
        return False
    site.node.input[0], site.node.input[1] = site.node.input[1], site.node.input[0]
    return True


@planter
def other_op(site: Site) -> object:
    others = {"Add": "Sub", "MaxPool": "AveragePool", "AveragePool": "MaxPool", "ReduceMean": "ReduceMax"}
    others |= {"GlobalAveragePool": "GlobalMaxPool", "GlobalMaxPool": "GlobalAveragePool", "ReduceMax": "ReduceMean"}
    if site.op not in others or (site.op == "Add" and site.scalar()):
        return False
    site.node.op_type = others[site.op]
    return True


@planter
def lost_branch(site: Site) -> object:
    both_vary = site.op in ("Add", "Mul") and all(site.constant(slot) is None for slot in (0, 1))
    return both_vary and site.node.input[0] != site.node.input[1] and site.become("Identity", 1)


@planter
def mask(site: Site) -> object:
    """A mask that is ignored, or inverted."""
    if site.op == "Where":
        site.node.input[1], site.node.input[2] = site.node.input[2], site.node.input[1]
        return True
    if site.op == "Not":
        return site.become("Identity")
    found = site.scalar() if site.op == "Mul" else None
    return found and abs(found[1]) >= 1e4 and site.set_constant(found[0], found[1] * 0)


@planter
def mode(site: Site) -> object:
    if site.op == "Resize" and site.attribute("mode") == b"linear":
        return site.set_attribute("coordinate_transformation_mode", "align_corners")
    if site.op == "AveragePool" and any(site.attribute("pads") or ()):
        return site.set_attribute("count_include_pad", 1 - (site.attribute("count_include_pad") or 0))
    if site.op == "GRU":
        return site.set_attribute("linear_before_reset", 1 - (site.attribute("linear_before_reset") or 0))
    return (
        site.op == "LSTM"
        and site.attribute("direction") in (None, b"forward")
        and site.set_attribute("direction", "reverse")
    )


@planter
def lost_bias(site: Site) -> object:
    slot = {"Conv": 2, "Gemm": 2, "ConvTranspose": 2, "Add": 1, "LSTM": 3}.get(site.op)
    bias = site.constant(slot) if slot else None
    return bias is not None and bias.size > 1 and bias.dtype == np.float32 and site.set_constant(slot, bias * 0)


@planter
def weight_rounded(site: Site) -> object:
    narrow = (np.float16, ml_dtypes.bfloat16)[site.rng.integers(2)]
    return (found := site.weight()) and site.set_constant(found[0], found[1].astype(narrow).astype(np.float32))


@planter
def weight_transposed(site: Site) -> object:
    found = site.weight()
    return (
        found
        and found[1].shape[-1] == found[1].shape[-2] > 1
        and site.set_constant(found[0], found[1].swapaxes(-1, -2))
    )


@planter
def weight_row_zeroed(site: Site) -> object:
    if not (found := site.weight()):
        return False
    rows = found[1].reshape(-1, found[1].shape[-1]) if found[1].shape[-1] > 1 else found[1].reshape(len(found[1]), -1)
    rows[site.rng.integers(len(rows))] = 0
    return site.set_constant(*found)


@planter
def weight_element(site: Site) -> object:
    if not (found := site.weight()):
        return False
    found[1].flat[site.rng.integers(found[1].size)] += 0.5 * found[1].std()
    return site.set_constant(*found)


@planter
def weight_noise(site: Site) -> object:
    found = site.weight()
    return found and site.set_constant(
        found[0], (found[1] * site.rng.normal(1, 0.003, found[1].shape)).astype(np.float32)
    )


@dataclass(frozen=True)
class Fault:
    kind: str
    node: str
    model: onnx.ModelProto

    @property
    def nodes(self) -> set[str]:
        """Those that are wrong: the nodes that were added after `node`, or else that node itself."""
        names = (node.name for graph in graphs(self.model.graph) for node in graph.node)
        return {name for name in names if name.startswith((f"{self.node}/added", f"{self.node}/inner/"))} or {self.node}


def data_nodes(model: onnx.ModelProto) -> list[str]:
    """The nodes whose values, not just shapes, depend on an input.

    Those that prepare a table's ids are left out. They wrap negative ids round, which provably changes no valid one.
    """
    varying = {value.name for graph in graphs(model.graph) for value in graph.input}
    stored = {tensor.name for tensor in model.graph.initializer}
    ids = {node.input[1] for node in model.graph.node if node.op_type == "Gather" and node.input[0] in stored}
    for node in reversed(model.graph.node):
        ids.update(node.input if not ids.isdisjoint(node.output) else ())
    found = []
    for graph in graphs(model.graph):
        for node in graph.node:
            if node.op_type != "Shape" and not varying.isdisjoint(node.input):
                varying.update(node.output)
                found += [node.name] if ids.isdisjoint(node.output) else []
    return found


def plant(model: onnx.ModelProto, kind: str, node: str, seed: int = 0) -> onnx.ModelProto | None:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy if PLANTERS[kind](Site(copy, node, np.random.default_rng(seed))) else None


def _skeleton(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its large weights cut down, so that trying every planter on every node is cheap."""
    light = onnx.ModelProto()
    light.CopyFrom(model)
    for tensor in light.graph.initializer:
        if np.prod(tensor.dims) > 4096 and tensor.data_type == onnx.TensorProto.FLOAT:
            corner = numpy_helper.to_array(tensor)[
                tuple(slice(8 if size == tensor.dims[-1] else 7) for size in tensor.dims)
            ]
            tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(corner), tensor.name))
    return onnx.ModelProto.FromString(light.SerializeToString())


def faults(model: onnx.ModelProto, seed: int) -> Iterator[Fault]:
    """Every fault that applies, taking the kinds in turn and the nodes of each in a seeded order."""
    rng, light = np.random.default_rng(seed), _skeleton(model)
    waiting = {
        kind: collections.deque(rng.permutation(data_nodes(model)).tolist())
        for kind in rng.permutation(list(PLANTERS)).tolist()
    }
    while any(waiting.values()):
        for kind, nodes in waiting.items():
            while nodes:
                node = nodes.popleft()
                if plant(light, kind, node) and (spoilt := plant(model, kind, node, int(rng.integers(2**31)))):
                    yield Fault(kind, node, spoilt)
                    break


def _neighbours(model: onnx.ModelProto) -> dict[str, set[str]]:
    """A loop touches the nodes inside it."""
    touching = collections.defaultdict(set)
    stored = {tensor.name for graph in graphs(model.graph) for tensor in graph.initializer}
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    makers = {name: node.name for node in nodes for name in node.output}
    for node in nodes:
        inner = [n.name for a in node.attribute if a.HasField("g") for n in a.g.node]
        for other in [makers[name] for name in node.input if name in makers and name not in stored] + inner:
            touching[node.name].add(other)
            touching[other].add(node.name)
    return touching


def distances(model: onnx.ModelProto, starts: set[str]) -> dict[str, int]:
    """How many edges lie between each node and the nearest of `starts`."""
    touching, found, edge, steps = _neighbours(model), {}, starts, 0
    while edge:
        found |= dict.fromkeys(edge, steps)
        edge, steps = {other for name in edge for other in touching[name]} - found.keys(), steps + 1
    return found


def distance(model: onnx.ModelProto, start: str, goals: set[str]) -> int | None:
    return min((steps for name, steps in distances(model, {start}).items() if name in goals), default=None)
