"""What users do to an ONNX file that leaves its meaning alone."""

from pathlib import Path

import onnx
import onnxruntime


def optimised(source: Path, target: Path) -> None:
    """onnxruntime's offline optimiser, at the level whose result is still standard ONNX."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(target), 4
    onnxruntime.InferenceSession(source.read_bytes(), options, providers=["CPUExecutionProvider"])


def prefixed(source: Path, target: Path) -> None:
    onnx.save(onnx.compose.add_prefix(onnx.load(source), "other/"), target)


def renumbered(source: Path, target: Path) -> None:
    """Numbers replace every name but the interface's. For a graph with no subgraph."""
    model = onnx.load(source)
    graph = model.graph
    names = {name: name for name in ["", *(port.name for port in [*graph.input, *graph.output])]}

    def renamed(name: str) -> str:
        return names.setdefault(name, f"t{len(names)}")

    for value in [*graph.initializer, *graph.value_info]:
        value.name = renamed(value.name)
    for index, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{index}"
        node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
    onnx.save(model, target)
