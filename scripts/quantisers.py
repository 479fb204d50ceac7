"""Every way that `onnxruntime.quantization` makes a file, and faults to plant in the result."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
Rows = dict[str, np.ndarray]
Quantiser = Callable[[Path, Path, Rows], Any]


def static(**options: Any) -> Quantiser:
    """A string names a member of the quantiser's enums."""

    def make(source: Path, path: Path, rows: Rows) -> None:
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            batches = iter([rows])

            def get_next(self) -> Rows | None:
                return next(self.batches, None)

        quantization.quantize_static(source, path, Reader(), **_members(options))
        _with_new_types(path)

    return make


def _with_new_types(path: Path) -> None:
    """The quantiser writes 4-bit types without the IR version that they need."""
    model = onnx.load(path)
    if any(tensor.data_type in (onnx.TensorProto.INT4, onnx.TensorProto.UINT4) for tensor in model.graph.initializer):
        model.ir_version = max(model.ir_version, 10)
        onnx.save(model, path)


def _members(options: dict[str, Any]) -> dict[str, Any]:
    from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType

    known = {
        name: value for kind in (CalibrationMethod, QuantFormat, QuantType) for name, value in kind.__members__.items()
    }
    return {key: known[value] if isinstance(value, str) else value for key, value in options.items()}


def dynamic(**options: Any) -> Quantiser:
    def make(source: Path, path: Path, _: Rows) -> None:
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(source, path, **_members(options))

    return make


def blocks(**options: Any) -> Quantiser:
    def make(source: Path, path: Path, _: Rows) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **_members(options))
        quantiser.process()
        onnx.save(quantiser.model.model, path)
        _with_new_types(path)

    return make


def bnb4(source: Path, path: Path, _: Rows) -> None:
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 16)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def half(source: Path, path: Path, _: Rows) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
    model.topological_sort()
    onnx.save(model.model, path)


UNSIGNED = {"activation_type": "QUInt8", "weight_type": "QUInt8"}
MODES: dict[str, Quantiser] = {
    "qdq": static(),
    "qdq-per-channel": static(per_channel=True),
    "qdq-uint8": static(**UNSIGNED),
    "qdq-reduced": static(per_channel=True, reduce_range=True),
    "qdq-symmetric": static(extra_options={"ActivationSymmetric": True}),
    "qdq-percentile": static(calibrate_method="Percentile"),
    "qdq-entropy": static(calibrate_method="Entropy"),
    "qdq-int16": static(activation_type="QUInt16"),
    "qdq-int4": static(activation_type="QUInt8", weight_type="QInt4"),
    "operator": static(quant_format="QOperator", **UNSIGNED),
    "operator-per-channel": static(quant_format="QOperator", activation_type="QUInt8", per_channel=True),
    "dynamic": dynamic(),
    "dynamic-uint8": dynamic(weight_type="QUInt8"),
    "dynamic-per-channel": dynamic(per_channel=True),
    "blocks": blocks(),
    "blocks-qdq": blocks(quant_format="QDQ", is_symmetric=True),
    "blocks-bnb4": bnb4,
    "float16": half,
}


def _edit(
    path: Path, pick: Callable[[onnx.ModelProto], onnx.NodeProto], slot: int, change: Any, shared: bool
) -> list[str]:
    """Change one node's scale or zero point: for all that share it, or for that node alone. Returns those nodes."""
    model = onnx.load(path)
    node, stored = pick(model), {tensor.name: tensor for tensor in model.graph.initializer}
    name, old = node.input[slot], numpy_helper.to_array(stored[node.input[slot]])
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(change(old)).astype(old.dtype), f"{name}_2"))
    nodes = [other for other in model.graph.node if name in other.input] if shared else [node]
    for each in nodes:
        each.input[slot] = f"{name}_2"
    onnx.save(model, path)
    return [each.name for each in nodes]


def _weight(model: onnx.ModelProto) -> onnx.NodeProto:
    matrices = {tensor.name for tensor in model.graph.initializer if np.prod(tensor.dims) > 32 and len(tensor.dims) > 1}
    nodes = [n for n in model.graph.node if n.op_type == "DequantizeLinear" and n.input[0] in matrices]
    return nodes[len(nodes) // 2]


def _activation(model: onnx.ModelProto) -> onnx.NodeProto:
    """What reads the result of a product in the middle of the model."""
    makers = {name: node for node in model.graph.node for name in node.output}

    def maker(node: onnx.NodeProto) -> onnx.NodeProto:
        return makers.get(node.input[0] if node.input else "", onnx.NodeProto())

    readers = [n for n in model.graph.node if n.op_type == "DequantizeLinear"]
    nodes = [n for n in readers if maker(maker(n)).op_type in ("MatMul", "Gemm", "Conv")]
    return nodes[(len(nodes) - 1) // 2]


def _moved(zero: np.ndarray) -> np.ndarray:
    return zero.astype(int) + np.where(zero > 0, -40, 40)


# Each takes a file of the mode `qdq-reduced`, and gives the nodes that it spoilt.
FAULTS: dict[str, Callable[[Path], list[str]]] = {
    "weight-scale": lambda path: _edit(path, _weight, 1, lambda scale: 1.5 * scale, False),
    "weight-zero-point": lambda path: _edit(path, _weight, 2, lambda zero: zero + 5, False),
    "activation-scale": lambda path: _edit(path, _activation, 1, lambda scale: 1.5 * scale, False),
    "activation-zero-point": lambda path: _edit(path, _activation, 2, _moved, False),
    "narrow-calibration": lambda path: _edit(path, _activation, 1, lambda scale: scale / 16, True),
    "wide-calibration": lambda path: _edit(path, _activation, 1, lambda scale: scale * 200, True),
}
