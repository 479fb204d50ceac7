"""Find a gradient op's forward op in TensorFlow's registry, and trace a real backward pass through both."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from xrt.core.tensors import Array, Tensors, dtype_name
from xrt.sources.tensorflow import private
from xrt.sources.tensorflow.frozen import to_array, to_tensor
from xrt.sources.tensorflow.ops.calls import Call, obstacle

UPSTREAM = "grad_"
# Kernels that the registry of one TensorFlow or another does not use, with their forward op and whether its output
# comes before the upstream gradient among their operands.
_UNREGISTERED = {"EluGrad": ("Elu", False), "SeluGrad": ("Selu", False), "InvGrad": ("Inv", True)}


def is_gradient(op: str) -> bool:
    return re.search(r"Grad(?![a-z])|Backprop|Quant.*Gradient$", op) is not None


def _mentions(function: Any, depth: int = 1) -> set[str]:
    """The names that a gradient function uses, with those of the helpers that it calls."""
    names = set(getattr(getattr(function, "__code__", None), "co_names", ()))
    helpers = [function.__globals__.get(name) for name in names if name.startswith("_")] if depth else []
    return names.union(*(_mentions(helper, depth - 1) for helper in helpers))


def forward_candidates(op: str) -> list[str]:
    """Ops whose registered gradient may use `op`, the likeliest first. Only a trace can confirm one."""
    if op in _UNREGISTERED:
        return [_UNREGISTERED[op][0]]
    found = [
        forward
        for forward, function in private.gradient_functions().items()
        if forward != op and hasattr(tf.raw_ops, forward) and not obstacle(forward)
        if any(name.replace("_", "") == op.lower() for name in _mentions(function))
    ]
    return sorted(found, key=lambda name: (is_gradient(name), -difflib.SequenceMatcher(None, name, op).ratio(), name))


def _ancestors(tensors: Iterable[Any]) -> set[Any]:
    seen, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [tensor.op for tensor in node.inputs]
    return seen


@dataclass
class Backward:
    """The symbolic tensors of one forward and backward pass. `node` is the gradient op that was asked for."""

    outputs: dict[str, Any]
    # By forward operand. With a `node`, only those that pass through it.
    gradients: dict[str, Any]
    # The outputs whose upstream gradient is used. The rest are treated as constants.
    used: list[str]
    node: Any


def differentiate(forward: Call, values: Mapping[str, Any], op: str | None) -> Backward:
    """Inside a trace. `values` holds the operands, and the upstream gradient of each output under `UPSTREAM`."""
    operands = {name: values[name] for name in forward.operands}
    outputs = forward.apply(operands)
    upstream = {name: values[UPSTREAM + name] for name in outputs if UPSTREAM + name in values}
    if op in _UNREGISTERED:
        return _by_table(op, forward, operands, outputs, upstream)
    free = [name for name, tensor in operands.items() if tensor.dtype.is_floating or tensor.dtype.is_complex]
    found = tf.gradients([outputs[n] for n in upstream], [operands[n] for n in free], list(upstream.values()))
    gradients = {name: tf.convert_to_tensor(value) for name, value in zip(free, found) if value is not None}
    return _backward(outputs, gradients, upstream, op)


def _backward(outputs: dict[str, Any], gradients: dict[str, Any], upstream: dict[str, Any], op: str | None) -> Backward:
    own, reached = next(iter(outputs.values())).op, _ancestors(gradients.values())
    node = next((n for n in own.graph.get_operations() if n.type == op and n is not own and n in reached), None)
    used = [name for name, tensor in upstream.items() if tensor.op in reached]
    if op:
        gradients = {name: value for name, value in gradients.items() if node in _ancestors([value])}
    return Backward(outputs, gradients, used, node)


def _by_table(op: str, forward: Call, operands: Mapping[str, Any], outputs: Any, upstream: Any) -> Backward:
    call, pair = Call(op, forward.attrs), [*outputs.values(), *upstream.values()]
    (gradient,) = call.apply(dict(zip(call.operands, pair if _UNREGISTERED[op][1] else pair[::-1]))).values()
    return Backward(outputs, dict.fromkeys(operands, gradient), list(upstream), gradient.op)


def call_of(node: Any) -> Call:
    attrs = {attr.name: node.get_attr(attr.name) for attr in private.op_def(node.type).attr}
    return Call(node.type, {name: v.name if isinstance(v, tf.DType) else v for name, v in attrs.items()})


@dataclass
class Pass:
    """The values of one forward and backward pass."""

    forward: Call
    # The forward operands and the upstream gradients.
    values: dict[str, Array]
    gradients: dict[str, Array]
    used: list[str]
    call: Call | None
    operands: dict[str, Array]
    # What each of those operands is: ("value", its name in `values`), ("output", a forward output) or ("derived", "").
    roles: dict[str, tuple[str, str]]


def run_pass(forward: Call, values: Tensors, op: str | None) -> Pass:
    traced: dict[str, Any] = {}

    def trace(*tensors: Any) -> Any:
        inputs = dict(zip(values, tensors))
        backward = traced["backward"] = differentiate(forward, inputs, op)
        call = traced["call"] = call_of(backward.node) if backward.node is not None else None
        operands = dict(zip(call.operands, backward.node.inputs)) if call else {}
        known = {tensor.name: ("value", name) for name, tensor in inputs.items()}
        known.update({tensor.name: ("output", name) for name, tensor in backward.outputs.items()})
        traced["roles"] = {name: known.get(_origin(t).name, ("derived", "")) for name, t in operands.items()}
        return backward.gradients, operands

    specs = [tf.TensorSpec(array.shape, dtype_name(array)) for array in values.values()]
    with private.optimiser_options({"disable_meta_optimizer": True}):
        results = tf.compat.v1.wrap_function(trace, specs)(*map(to_tensor, values.values()))
    gradients, operands = ({name: to_array(tensor) for name, tensor in part.items()} for part in results)
    ordered = {name: operands[name] for name in traced["roles"]}
    return Pass(forward, dict(values), gradients, traced["backward"].used, traced["call"], ordered, traced["roles"])


def _origin(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor
