"""Step through a source or an ONNX file on one case, keeping every tensor."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core.tensors import Array, Tensors
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.onnx.unroll import unroll
from xrt.graphs.align import Taps
from xrt.graphs.graph import Graph
from xrt.judge.oracle import Oracle
from xrt.sources.subject import OnnxFile, Subject
from xrt.workers.stepping import Engine, Stepper


def step(
    file: OnnxFile, model: OnnxModel, feeds: Tensors, fetches: Sequence[str], engine: Engine = "plain"
) -> dict[str, Array]:
    """Run `model`, a variant of `file`, on plain kernels. Any tensor may be fed."""
    read = {name for node in model.graph.ancestors(fetches, stop=feeds.keys()) for name in node.inputs} | set(fetches)
    with file.over(model).steps(engine=engine) as steps:
        return steps.once({name: value for name, value in feeds.items() if name in read}, fetches)


def opened(file: OnnxFile, feeds: Tensors) -> OnnxFile:
    """The file with its branches and loops laid flat, as they run on these inputs."""
    if not any(node.bodies for node in file.graph.nodes):
        return file
    return file.over(unroll(file.model, lambda model, fetches: step(file, model, feeds, fetches)))


def tap(subject: Subject, feeds: Tensors, oracle: Oracle | None, engine: Engine = "plain") -> Taps:
    """With an `oracle`, each tensor's noise is measured in its unit."""
    units, unit = (oracle.rule.units, oracle.unit) if oracle else (0, None)
    with subject.steps(engine=engine) as steps:
        tapped = steps.ask(Stepper.tap, feeds, list(subject.graph.outputs), units, unit)
    values = {**tapped["values"], **feeds}
    return Taps(subject.graph, values, tapped["noise"], oracle.coarsest if oracle else "float32", tapped["steps"])


def tap_flat(subject: Subject, feeds: Tensors, oracle: Oracle) -> Taps:
    """Taps whose graph has its branches and loops laid flat, pass by pass."""
    if isinstance(subject, OnnxFile):
        return tap(opened(subject, feeds), feeds, oracle)
    taps, graph = tap(subject, feeds, oracle), subject.graph
    attrs = {name: node.attrs for name, node in graph.by_name.items()}
    nodes = [{**step, "attrs": attrs.get(step["origin"], {})} for step in taps.steps]
    taps.graph = Graph.from_plain({"nodes": nodes, "inputs": graph.inputs, "outputs": graph.outputs}, graph.constants)
    return taps
