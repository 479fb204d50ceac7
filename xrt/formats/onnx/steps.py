"""Step through an ONNX file node by node.

The kernels are those that a runtime lends, with no optimiser, or those of `onnx.reference`.
"""

from __future__ import annotations

import importlib
import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from xrt.core.containers import packed
from xrt.core.errors import Stopped
from xrt.core.tensors import STRING, as_strings, dtype_name
from xrt.formats.onnx.containers import containers, unwrapped
from xrt.formats.onnx.walk import all_tensors, reads, subgraphs
from xrt.workers.stepping import Step, StepOptions, Stepper

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
# Where each integer product has its weight and that weight's zero point.
_INTEGER_PRODUCTS = {"MatMulInteger": (1, 3), "ConvInteger": (1, 3), "QLinearMatMul": (3, 5), "QLinearConv": (3, 5)}


class _Initializers(Mapping[str, Any]):
    def __init__(self, graph: onnx.GraphProto, folder: str) -> None:
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._folder = folder

    def __getitem__(self, name: str) -> Any:
        copy = onnx.TensorProto()
        copy.CopyFrom(self._tensors[name])  # reading external data would keep it in the tensor
        array = numpy_helper.to_array(copy, self._folder)
        return as_strings(array) if dtype_name(array) == STRING else array

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def retype(graph: onnx.GraphProto, kinds: Collection[int], wide: int, weights: bool = True) -> None:
    """Make every type among `kinds` that a graph names `wide`."""

    def convert(tensor: onnx.TensorProto) -> None:
        if tensor.data_type in kinds:
            values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(wide))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))

    for node in graph.node:
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1, np.float32))))
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i in kinds:
                attribute.i = wide
            elif attribute.HasField("t"):
                convert(attribute.t)
        for _, inner in subgraphs(node):
            retype(inner, kinds, wide)
    for tensor in graph.initializer if weights else ():
        convert(tensor)
    for value in [*graph.input, *graph.output, *graph.value_info]:
        if value.type.tensor_type.elem_type in kinds:
            value.type.tensor_type.elem_type = wide


def _load_inner_weights(model: onnx.ModelProto, folder: str) -> None:
    """A single node is run from memory, where its bodies and functions cannot reach external data."""
    for tensor in itertools.islice(all_tensors(model), len(model.graph.initializer), None):
        if external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor, folder), tensor.name))


def _opaque_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """The types of maps and optional values, which a value alone does not show."""
    if not containers(model.graph) and not any(node.op_type.startswith("Optional") for node in model.graph.node):
        return {}
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.value_info, *graph.output, *graph.input)
    return {value.name: value.type for value in values if {"map", "optional"} & set(unwrapped(value.type)[0])}


def _declare(name: str, value: Any, known: onnx.TypeProto | None) -> onnx.ValueInfoProto:
    if known is not None:
        return helper.make_value_info(name, known)
    sample = (value[0] if value else np.zeros(0, np.float32)) if isinstance(value, list) else value
    code = helper.np_dtype_to_tensor_dtype(sample.dtype)
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, code, None)
    return helper.make_tensor_value_info(name, code, [None] * sample.ndim)


def _unsigned(operands: list[Any], weight: int, zero: int) -> list[Any]:
    """The same product with a uint8 weight."""
    if (operands[0].dtype, operands[weight].dtype) != (np.uint8, np.int8):
        return operands
    operands = operands + [None] * (zero + 1 - len(operands))
    for slot in (weight, zero):
        signed = np.int8(0) if operands[slot] is None else operands[slot]
        operands[slot] = np.asarray(signed.astype(np.int16) + 128, np.uint8)
    return operands


class OnnxSteps(Stepper):
    channel_axis = 1

    def __init__(self, path: str, kernels: str, options: StepOptions) -> None:
        self._kernels = kernels
        self._model = onnx.load(path, load_external_data=False)
        _load_inner_weights(self._model, os.path.dirname(path))
        self._containers, self._types = containers(self._model.graph), _opaque_types(self._model)
        self._reference = options.engine == "reference" or options.float64
        self._exact = options.engine == "exact"
        if options.float64:  # its weights are widened as they are read
            retype(self._model.graph, _FLOATS, onnx.TensorProto.DOUBLE, weights=False)
        steps = [Step(n.name, n.op_type, reads(n), list(n.output), {"node": n}) for n in self._model.graph.node]
        super().__init__(steps, _Initializers(self._model.graph, os.path.dirname(path)), options)

    def evaluate(self, steps: Sequence[Step], values: dict[str, Any], fetches: Sequence[str]) -> list[Any]:
        return super().evaluate(steps, packed(values, self._containers), fetches)

    def shown(self, name: str, value: Any) -> Any:
        return self._containers[name].unpack(value) if name in self._containers else self.array(value)

    def is_unordered(self, step: Step) -> bool:
        return any(a.name == "sorted" and not a.i for a in step.attrs["node"].attribute)

    def _standalone(self, step: Step, operands: list[Any]) -> tuple[onnx.NodeProto, dict[str, Any]]:
        """The node and its feeds, under names that let like nodes share a session."""
        node = onnx.NodeProto()
        node.CopyFrom(step.attrs["node"])
        names = step.inputs
        if self._exact and step.op in _INTEGER_PRODUCTS:
            operands = _unsigned(operands, *_INTEGER_PRODUCTS[step.op])
            node.input[:] = ["" if operand is None else "given" for operand in operands]
        if not any(subgraphs(node)):
            names = node.input[:] = [f"in{i}" if name else "" for i, name in enumerate(node.input)]
            node.output[:] = [f"out{i}" if name else "" for i, name in enumerate(node.output)]
            node.name = ""
        return node, {name: value for name, value in zip(names, operands) if name}

    def execute(self, step: Step, operands: list[Any]) -> list[Any]:
        node, feeds = self._standalone(step, operands)
        if self.float64 and step.op == "Resize":  # its scales are float32 whatever the data's type
            feeds.update({n: v.astype(np.float32) for n, v in feeds.items() if n == "in2"})
        wanted, origins = [name for name in node.output if name], dict(zip(node.input, step.inputs))
        inputs = [_declare(name, value, self._types.get(origins.get(name, name))) for name, value in feeds.items()]
        graph = helper.make_graph([node], "step", inputs, [onnx.ValueInfoProto(name=n) for n in wanted])
        calls = any(subgraphs(node)) or any(function.name == node.op_type for function in self._model.functions)
        functions = self._model.functions if calls else []  # they may hold weights
        model = helper.make_model(graph, opset_imports=self._model.opset_import, functions=functions)
        model.ir_version = max(self._model.ir_version, 4)
        results = dict(zip(wanted, self._compute(step, model, feeds)))
        return [results.get(name) for name in node.output]

    def _compute(self, step: Step, model: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any]:
        if self._reference:
            from onnx.reference import ReferenceEvaluator

            with np.errstate(all="ignore"):
                results: Any = ReferenceEvaluator(model).run(None, feeds)
            return [value if isinstance(value, list) else np.asarray(value) for value in results]
        try:
            return list(importlib.import_module(self._kernels).compute(model, feeds))
        except Stopped as stop:
            raise Stopped(stop.status, f"node '{step.name}': {stop.message}") from stop
