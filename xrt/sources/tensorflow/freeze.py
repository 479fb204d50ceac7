"""Freeze a graph in one pass: inline its calls, and turn variables into constants or explicit state.

TensorFlow's own freezer copies every weight into the GraphDef several times and drops writes to variables.
Here nodes are visited in program order, so a read sees the latest write and no weight is copied.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.errors import Stopped
from xrt.core.tensors import Array
from xrt.sources.tensorflow.frozen import AttrValue, Body, Frozen, Port, State, output_layout, tf_dtype, to_array
from xrt.sources.tensorflow.private import op_def
from xrt.workers.stepping import Step, needed_steps

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
TABLES = ("HashTableV2", "MutableHashTableV2", "HashTable")
_UPDATES = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub", "AssignAdd": "AddV2", "AssignSub": "Sub"}
_SCATTERS = {f"ResourceScatter{kind}": f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub")}
_REF_OPS = ("RefSwitch", "RefEnter", "RefIdentity", "RefMerge", "RefExit", "RefNextIteration")


@dataclass(eq=False)
class Variable:
    """Stands for a resource handle. `current` is the tensor that holds its value at this point of the program."""

    current: str
    value: Array
    writer: str | None = None


@dataclass
class _Scope:
    """One function being visited, and the list its steps go to."""

    steps: list[Step]
    prefix: str
    known: dict[str, Any]
    in_function: bool


def type_attr(array: Array) -> Any:
    return AttrValue(type=tf_dtype(array).as_datatype_enum)


def identity(name: str, source: str, port: Port) -> Step:
    return Step(
        name, "Identity", [source], [port.name], {"T": AttrValue(type=tf.as_dtype(port.dtype).as_datatype_enum)}
    )


def _source_node(reference: str) -> str:
    return reference.lstrip("^").split(":")[0]


def program_order(nodes: Iterable[Any], roots: Iterable[str] | None, fed: Iterable[str] = ()) -> list[Any]:
    """`roots` and their ancestors (all nodes by default), each after its inputs, bar a loop's back edges."""
    by_name = {node.name: node for node in nodes}
    stops = set(fed)
    order, seen = [], set()
    stack = [(name, False) for name in reversed(list(by_name if roots is None else roots))]
    while stack:
        name, ready = stack.pop()
        if ready:
            order.append(by_name[name])
        elif name in by_name and name not in seen:
            seen.add(name)
            stack.append((name, True))
            for reference in reversed(by_name[name].input):
                parent = _source_node(reference)
                if (reference if ":" in reference else f"{parent}:0") in stops:
                    continue
                back_edge = parent in by_name and by_name[parent].op.endswith("NextIteration")
                stack.insert(0 if back_edge else len(stack), (parent, False))
    return order


class Freezer:
    """`read_variable(node)` and `read_table(node)` fetch the contents of resources that live inside the graph."""

    def __init__(
        self,
        graph_def: Any,
        read_variable: Callable[[Any], Array] | None = None,
        read_table: Callable[[Any], tuple[Array, Array]] | None = None,
    ) -> None:
        self.frozen = Frozen()
        self._graph_def = graph_def
        self._functions = {function.signature.name: function for function in graph_def.library.function}
        self._read_variable, self._read_table = read_variable, read_table
        self._variables: list[Variable] = []
        self._taken: set[str] = set()
        # Only TensorFlow 1's branches and loops depend on control edges for their values.
        self._keep_controls = any(node.op in ("Switch", "RefSwitch", "Enter") for node in graph_def.node)

    def variable(self, name: str, value: Array) -> Variable:
        variable = Variable(self.constant(name, value), value)
        self.frozen.variables.add(variable.current)
        self._variables.append(variable)
        return variable

    def constant(self, name: str, value: Array) -> str:
        tensor = self._unique(name) + ":0"
        self.frozen.constants[tensor] = value
        return tensor

    def handle(self, name: str, handle: Any) -> str:
        tensor = self._unique(name) + ":0"
        self.frozen.handles[tensor] = handle
        return tensor

    def freeze(
        self, bound: Mapping[str, Any], inputs: list[Port], outputs: Sequence[tuple[Port, str]], whole: bool
    ) -> Frozen:
        """`bound` maps the graph's tensors to input names, constants and variables. `whole` visits every node."""
        frozen = self.frozen
        initial: dict[Variable, str] = {}
        scope = _Scope(frozen.steps, "", dict(bound), in_function=False)
        self._taken.update(port.name for port in inputs)
        roots = None if whole else [_source_node(tensor) for _, tensor in outputs if tensor not in bound]
        for node in program_order(self._graph_def.node, roots, bound):
            initial.update({v: v.current for v in self._variables[len(initial) :]})
            if f"{node.name}:0" not in bound:
                self._visit(node, scope)
        for port, tensor in outputs:
            value = self._value(self._resolve(tensor, scope))
            if value != port.name:
                frozen.steps.append(identity(self._unique("output"), value, port))
        for variable, before in initial.items():
            if variable.writer:
                after = self._add(scope, "state", "Identity", [variable.current], T=type_attr(variable.value))
                frozen.states.append(State(before, after, frozen.constants.pop(before), variable.writer))
        frozen.inputs, frozen.outputs = inputs, [port for port, _ in outputs]
        return frozen.pruned()

    def _unique(self, name: str) -> str:
        candidate, count = name, 0
        while candidate in self._taken:
            count += 1
            candidate = f"{name}_{count}"
        self._taken.add(candidate)
        return candidate

    def _resolve(self, reference: str, scope: _Scope) -> Any:
        if not scope.in_function and ":" not in reference:
            reference += ":0"
        # Only a loop's back edge is unknown here, and names outside functions do not change.
        return scope.known.get(reference, reference)

    @staticmethod
    def _value(operand: Any) -> str:
        return operand.current if isinstance(operand, Variable) else str(operand)

    def _add(self, scope: _Scope, name: str, op: str, inputs: list[str], **attrs: Any) -> str:
        name = self._unique(name)
        scope.steps.append(Step(name, op, inputs, [f"{name}:0"], attrs))
        return f"{name}:0"

    def _visit(self, node: Any, scope: _Scope) -> None:
        operands = [self._resolve(name, scope) for name in node.input if not name.startswith("^")]
        if node.op in CALLS or node.op in self._functions:
            results, names = self._call(node, operands, scope)
        elif op_def(node.op) is None:
            raise Stopped("cannot-run", f"node {node.name} has the op {node.op}, which this TensorFlow does not have")
        else:
            results = self._translate(node, operands, scope)
            names = [(arg, index) for arg, index, _ in output_layout(node.op, node.attr)]
        for position, (result, (arg, index)) in enumerate(zip(results, names)):
            scope.known[f"{node.name}:{arg}:{index}" if scope.in_function else f"{node.name}:{position}"] = result

    def _call(self, node: Any, operands: list[Any], scope: _Scope) -> tuple[list[Any], list[tuple[str, int]]]:
        function = self._functions[node.attr["f"].func.name if node.op in CALLS else node.op]
        self.frozen.compiled_calls |= "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
        prefix = "".join(f"{part}/" for part in (scope.prefix + node.name).split("/") if "PartitionedCall" not in part)
        results = self._inline(function, operands, scope.steps, prefix)
        if node.op in CALLS:
            return results, [("output", index) for index in range(len(results))]
        return results, [(arg.name, 0) for arg in function.signature.output_arg]

    def _inline(self, function: Any, operands: Sequence[Any], steps: list[Step], prefix: str) -> list[Any]:
        arguments = {arg.name: operand for arg, operand in zip(function.signature.input_arg, operands)}
        scope = _Scope(steps, prefix, arguments, in_function=True)
        for node in program_order(function.node_def, None):
            self._visit(node, scope)
        return [self._resolve(function.ret[arg.name], scope) for arg in function.signature.output_arg]

    def _held(self, node: Any, name: str, operands: list[Any], after: list[str], scope: _Scope) -> Any:
        """The constant, variable or table that a node stands for, or None if it computes something."""
        op = node.op
        if op == "Const":
            value = tf.make_ndarray(node.attr["value"].tensor)
            tensor = self.constant(name + "/value" if after else name, value)
            if after:
                tensor = self._add(scope, name, "Identity", [tensor], T=type_attr(value))
                scope.steps[-1].after = after
            return tensor
        if op in VARIABLES and self._read_variable:
            return self.variable(name, self._read_variable(node))
        if op in TABLES and self._read_table:
            tensor = self._unique(name) + ":0"
            self.frozen.tables[tensor] = self._read_table(node)
            return tensor
        if op not in ("Identity", "PlaceholderWithDefault") or after:
            return None
        if isinstance(first := operands[0], Variable):
            return first if node.attr["T"].type == tf.resource.as_datatype_enum else first.current
        return first if first in self.frozen.constants or first in self.frozen.handles else None

    def _translate(self, node: Any, operands: list[Any], scope: _Scope) -> list[Any]:
        name, op = scope.prefix + node.name, node.op
        after = self._controls(node, scope)
        self.frozen.placed |= bool(node.device) and op not in VARIABLES
        if held := self._held(node, name, operands, after, scope):
            return [held]
        if op in LOOPS or op in BRANCHES:
            return self._control_flow(node, name, operands, scope)
        if operands and isinstance(operands[0], Variable):
            results = self._on_variable(node, name, operands[0], [self._value(o) for o in operands[1:]], scope)
            if results is not None:
                return results
        if op.startswith("LookupTableFind"):
            self._export_table(operands[0], node)
        step = self._copy(node, name, list(map(self._value, operands)))
        step.after = after
        scope.steps.append(step)
        return list(step.outputs)

    def _controls(self, node: Any, scope: _Scope) -> list[str]:
        if not self._keep_controls or scope.in_function:
            return []
        found = [scope.known.get(f"{name[1:]}:0") for name in node.input if name.startswith("^")]
        return [tensor for tensor in found if isinstance(tensor, str) and tensor not in self.frozen.constants]

    def _copy(self, node: Any, name: str, inputs: list[str]) -> Step:
        op = node.op[3:] if node.op in _REF_OPS else node.op
        definition = op_def(op)
        # Attributes that this TensorFlow does not know were written by a newer one, at their defaults.
        attrs = {a.name: a.default_value for a in definition.attr if a.HasField("default_value")}
        attrs.update({a.name: node.attr[a.name] for a in definition.attr if a.name in node.attr})
        if op == "PlaceholderWithDefault":
            op, attrs = "Identity", {"T": attrs["dtype"]}
        name = self._unique(name)
        return Step(name, op, inputs, [f"{name}:{i}" for i in range(len(output_layout(op, attrs)))], attrs)

    def _export_table(self, tensor: str, node: Any) -> None:
        if tensor not in self.frozen.handles:
            return
        try:
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=self.frozen.handles[tensor], Tkeys=node.attr["Tin"].type, Tvalues=node.attr["Tout"].type
            )
        except tf.errors.OpError:
            return  # it stays a live handle, which can run but not convert
        del self.frozen.handles[tensor]
        self.frozen.tables[tensor] = (to_array(keys), to_array(values))

    def _on_variable(self, node: Any, name: str, variable: Variable, rest: list[str], scope: _Scope) -> Any:
        """The results of an op on a variable, or None if the op just reads a TensorFlow 1 reference."""
        op, value, dtype = node.op, variable.current, type_attr(variable.value)
        if op == "ReadVariableOp":
            return [value]
        if op in ("ResourceGather", "ResourceGatherNd"):
            types = {"Tparams": dtype, "Tindices": node.attr["Tindices"]}
            if op == "ResourceGatherNd":
                return [self._add(scope, name, "GatherNd", [value, *rest], **types)]
            batch = node.attr["batch_dims"].i if "batch_dims" in node.attr else 0
            axis = self.constant(f"{name}/axis", np.array(batch, np.int32))
            types.update(Taxis=AttrValue(type=tf.int32.as_datatype_enum), batch_dims=AttrValue(i=batch))
            return [self._add(scope, name, "GatherV2", [value, *rest, axis], **types)]
        if op == "VariableShape":
            out_type = output_layout(op, node.attr)[0][2]
            return [self.constant(name, np.array(variable.value.shape, tf.as_dtype(out_type).as_numpy_dtype))]
        if op in ("Switch", "Enter", "Identity") and node.attr["T"].type == tf.resource.as_datatype_enum:
            step = self._copy(node, name, [value, *rest])
            step.attrs["T"], step.after = dtype, self._controls(node, scope)
            scope.steps.append(step)
            return [Variable(output, variable.value) for output in step.outputs]
        if op in ("AssignVariableOp", "Assign"):
            written = rest[0]
        elif op in _UPDATES:
            written = self._add(scope, name, _UPDATES[op], [value, rest[0]], T=dtype)
        elif op in _SCATTERS or op.replace("Nd", "") in _SCATTERS:
            indices, index_type = rest[0], node.attr["Tindices"]
            if "Nd" not in op:
                last = self.constant(f"{name}/axis", np.array(-1, np.int32))
                tdim = AttrValue(type=tf.int32.as_datatype_enum)
                indices = self._add(scope, f"{name}/indices", "ExpandDims", [indices, last], T=index_type, Tdim=tdim)
            scatter = _SCATTERS[op.replace("Nd", "")]
            written = self._add(scope, name, scatter, [value, indices, rest[1]], T=dtype, Tindices=index_type)
        elif op_def(op).input_arg[0].type == tf.resource.as_datatype_enum:
            raise Stopped("cannot-run", f"node {name} uses a variable through {op}, which cannot be frozen")
        else:
            return None
        variable.current, variable.writer = written, op
        return [written]

    def _control_flow(self, node: Any, name: str, operands: list[Any], scope: _Scope) -> list[Any]:
        is_loop = node.op in LOOPS
        passed = operands if is_loop else operands[1:]
        step = self._copy(node, name, list(map(self._value, operands)))
        functions = {key: value.func.name for key, value in step.attrs.items() if value.HasField("func")}
        if "branches" in step.attrs:
            functions = {f"branches{i}": f.name for i, f in enumerate(step.attrs["branches"].list.func)}
        step.attrs = {key: copy.deepcopy(v) for key, v in step.attrs.items() if key not in (*functions, "branches")}
        inner: dict[str, list[Any]] = {}
        for key, function in functions.items():
            step.bodies[key], inner[key] = self._body(self._functions[function], passed, f"{step.name}/{key}")
        results: list[Any] = list(step.outputs)
        for index, operand in enumerate(passed):
            if isinstance(operand, Variable):
                _pass_by_value(step, index, operand, {key: bound[index] for key, bound in inner.items()})
                if is_loop:
                    results[index] = operand
        for body in step.bodies.values():
            body.steps = needed_steps(body.steps, body.inputs, body.outputs)
        scope.steps.append(step)
        return results

    def _body(self, function: Any, operands: Sequence[Any], prefix: str) -> tuple[Body, list[Any]]:
        body = Body([], [], [], [], [], [])
        bound: list[Any] = []
        for index, (arg, operand) in enumerate(zip(function.signature.input_arg, operands)):
            tensor = self._unique(f"{prefix}/{arg.name}") + ":0"
            body.inputs.append(tensor)
            if isinstance(operand, Variable):
                bound.append(Variable(tensor, operand.value))
                body.input_types.append(type_attr(operand.value).type)
                body.input_shapes.append(tf.TensorShape(operand.value.shape).as_proto())
            else:
                bound.append(tensor)
                body.input_types.append(arg.type)
                body.input_shapes.append(_argument_shape(function, index))
        for arg, result in zip(function.signature.output_arg, self._inline(function, bound, body.steps, prefix + "/")):
            body.outputs.append(self._value(result))
            body.output_types.append(type_attr(result.value).type if isinstance(result, Variable) else arg.type)
        return body, bound


def _pass_by_value(step: Step, index: int, variable: Variable, inner: dict[str, Variable]) -> None:
    """Make a loop or a branch take a variable's value, and hand out what its bodies, as `inner`, wrote to it."""
    is_loop, shapes = step.op in LOOPS, step.attrs["output_shapes"].list.shape
    code, shape = type_attr(variable.value).type, tf.TensorShape(variable.value.shape).as_proto()
    step.attrs["T" if is_loop else "Tin"].list.type[index] = code
    writer = next((each.writer for each in inner.values() if each.writer), None)
    if is_loop and shapes:
        shapes[index].CopyFrom(shape)
    if writer and not is_loop:
        step.outputs.append(f"{step.name}:{len(step.outputs)}")
        step.attrs["Tout"].list.type.append(code)
        if shapes:
            shapes.append(shape)
        for key, body in step.bodies.items():
            body.outputs.append(inner[key].current)
            body.output_types.append(code)
    if writer:
        variable.current, variable.writer = step.outputs[index if is_loop else -1], writer


def _argument_shape(function: Any, index: int) -> Any:
    if index in function.arg_attr and "_output_shapes" in function.arg_attr[index].attr:
        return function.arg_attr[index].attr["_output_shapes"].list.shape[0]
    shapes = function.attr["_input_shapes"].list.shape if "_input_shapes" in function.attr else ()
    return shapes[index] if index < len(shapes) else None


def freeze_function(function: Any, inputs: list[Port], outputs: list[Port]) -> Frozen:
    """Freeze a concrete function whose leading inputs and outputs are these ports. Its captures become constants."""
    freezer = Freezer(function.graph.as_graph_def())
    bound: dict[str, Any] = {tensor.name: port.name for tensor, port in zip(function.inputs, inputs)}
    by_handle = {id(variable.handle): variable for variable in function.variables}
    for placeholder, captured in zip(function.inputs[len(inputs) :], function.captured_inputs):
        if (variable := by_handle.get(id(captured))) is not None:
            name = variable.name.split(":")[0]
            bound[placeholder.name] = freezer.variable(name, to_array(tf.convert_to_tensor(variable.read_value())))
        elif captured.dtype == tf.resource:
            bound[placeholder.name] = freezer.handle(placeholder.op.name, captured)
        else:
            bound[placeholder.name] = freezer.constant(placeholder.op.name, to_array(captured))
    return freezer.freeze(bound, inputs, [(port, t.name) for port, t in zip(outputs, function.outputs)], whole=True)
