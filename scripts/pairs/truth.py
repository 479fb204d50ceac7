"""Which nodes of a wrong file hold its fault, read from the file that the same route makes of the right source."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from scripts import direct

# Both files come by one route, so tensors that mean the same differ by rounding at most.
SAME = 2e-6


def _tensors(model: onnx.ModelProto, calls: list[direct.Arrays]) -> dict[str, list[np.ndarray]]:
    """Every node's results, call by call."""
    tapped = onnx.ModelProto.FromString(model.SerializeToString())
    names = [name for node in model.graph.node for name in node.output if name]
    del tapped.graph.output[:]
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(tapped.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return dict(zip(names, map(list, zip(*(session.run(names, feeds) for feeds in calls)))))


def _forms(model: onnx.ModelProto) -> dict[str, tuple[object, ...]]:
    """Each node's op, attributes and constants, without its wiring."""
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor).tobytes() for tensor in model.graph.initializer}
    return {
        node.name: (
            node.op_type,
            *sorted(attribute.SerializeToString() for attribute in node.attribute),
            *(stored.get(name) for name in node.input),
        )
        for node in model.graph.node
    }


def _with_state(path: Path, calls: list[direct.Arrays]) -> list[direct.Arrays]:
    """The calls with the right file's state as a plain input, so that a fault does not come round again."""
    run, state, whole = direct.in_onnxruntime(path), direct.zero_state(path), []
    for feeds in calls:
        whole.append({**feeds, **state})
        results = run(whole[-1])
        state = {name: results[name.removesuffix("in") + "out"] for name in state}
    return whole


def _misfits(wrong: onnx.ModelProto, right: onnx.ModelProto, calls: list[direct.Arrays]) -> tuple[set[str], set[str]]:
    """The tensors whose values the right file holds nowhere, and the outputs whose values it holds elsewhere."""
    got, wanted = _tensors(wrong, calls), _tensors(right, calls)

    def same(name: str, other: str) -> bool:
        return all(a.dtype == b.dtype and direct.gap(a, b) <= SAME for a, b in zip(got[name], wanted[other]))

    foreign = {name for name in got if not any(same(name, other) for other in wanted)}
    astray = {port.name for port in wrong.graph.output if port.name not in foreign and not same(port.name, port.name)}
    return foreign, astray


def faulty_nodes(wrong_path: Path, right_path: Path, calls: list[direct.Arrays]) -> list[str]:
    """The nodes that the right file lacks, and both ends of each edge that is wired otherwise or has lost an op."""
    wrong, right = onnx.load(wrong_path), onnx.load(right_path)
    foreign, astray = _misfits(wrong, right, _with_state(right_path, calls))
    forms, known = _forms(wrong), set(_forms(right).values())
    makers = {name: node.name for node in wrong.graph.node for name in node.output}
    nodes = {makers[name] for name in astray}
    for node in wrong.graph.node:
        if forms[node.name] not in known and not foreign.isdisjoint(node.output):
            nodes.add(node.name)
        elif foreign.isdisjoint(node.input) and not foreign.isdisjoint(node.output):
            nodes |= {node.name, *(makers[name] for name in node.input if name in makers)}
    return [node.name for node in wrong.graph.node if node.name in nodes]
