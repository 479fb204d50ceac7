"""The number types that a graph computes in."""

from xrt.core.tensors import is_float
from xrt.graphs.graph import Graph


def narrowest_float(graph: Graph) -> str:
    """The coarsest float type that a graph computes in."""
    seen = {dtype for node in graph.walk() for dtype in node.dtypes}
    seen |= {constant.dtype for constant in graph.constants.values()}
    codes = {node.attrs.get("to") for node in graph.walk() if node.op == "Cast"}
    seen |= {name for name, code in (("float16", 10), ("bfloat16", 16)) if code in codes}
    return next((dtype for dtype in ("bfloat16", "float16") if dtype in seen), "float32")


def storage_unit(graph: Graph) -> str | None:
    """int8, float16 or bfloat16, if the graph was converted to it as a whole."""
    if any("Quantize" in node.op or node.op.startswith("QLinear") or "Integer" in node.op for node in graph.walk()):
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
