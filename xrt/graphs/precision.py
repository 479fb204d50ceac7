"""The number types that a graph computes in."""

from xrt.core.tensors import is_float
from xrt.graphs.graph import Graph, Node

_ONNX_TYPES = {1: "float32", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 11: "float64", 16: "bfloat16"}
_QUANTISED = ("Quantize", "Dequantize", "FakeQuant", "QLinear", "Integer", "QGemm", "QAttention", "NBits", "Bnb4")


def cast_type(node: Node) -> str:
    """What a Cast makes, or nothing if that is a rare type."""
    return str(node.attrs.get("DstT") or _ONNX_TYPES.get(node.attrs.get("to", 0), ""))


def narrowest_float(graph: Graph) -> str:
    """The coarsest float type that a graph computes in."""
    seen = {dtype for node in graph.walk() for dtype in ([cast_type(node)] if node.op == "Cast" else node.dtypes)}
    seen |= {constant.dtype for constant in graph.constants.values()}
    return next((dtype for dtype in ("bfloat16", "float16") if dtype in seen), "float32")


def is_quantiser(node: Node) -> bool:
    return any(part in node.op for part in _QUANTISED)


def is_quantised(graph: Graph) -> bool:
    return any(map(is_quantiser, graph.walk()))


def storage_unit(graph: Graph) -> str | None:
    """int8, which stands for any integer grid, float16 or bfloat16, if the graph was converted to it as a whole."""
    if is_quantised(graph):
        return "int8"
    sizes: dict[str, int] = {}
    for constant in graph.constants.values():
        if is_float(constant.dtype):
            sizes[constant.dtype] = sizes.get(constant.dtype, 0) + constant.size
    # One weight kept in half precision is a fault; a conversion leaves little in float32.
    return next(
        (t for t in ("float16", "bfloat16") if sizes.get(t, 0) > 0.9 * sum(sizes.values()) and _computes_in(graph, t)),
        None,
    )


def _computes_in(graph: Graph, dtype: str) -> bool:
    halves = [name for name, constant in graph.constants.items() if constant.dtype == dtype]
    return len(halves) > 1 or any(node.op != "Cast" for name in halves for node in graph.consumers.get(name, ()))
