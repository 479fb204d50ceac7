"""One `tf.raw_ops` op with its attributes settled, called on flat, named operands."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from xrt.core.errors import UsageError
from xrt.core.tensors import Array, Tensors
from xrt.sources.tensorflow.frozen import to_array, to_tensor
from xrt.sources.tensorflow.private import op_def

_PREFERRED = ("float32", "int32", "int64", "complex64", "bool", "string", "uint8", "float64")
_SPELLINGS = {"float": "float32", "double": "float64", "half": "float16"}
_BOOLS = {"true": True, "1": True, "false": False, "0": False}
LIST_LENGTH = 2


def _dtype(text: str) -> str:
    text = text.lower().removeprefix("dt_").removeprefix("tf.")
    return str(tf.as_dtype(_SPELLINGS.get(text, text)).name)


_PARSERS: dict[str, Any] = {"int": int, "float": float, "string": str, "type": _dtype}
_PARSERS["bool"] = lambda text: _BOOLS[text.lower()]


def find(name: str) -> str:
    """The op's own name, once it is known to be one that can be compared."""
    name = name.removeprefix("tf.").removeprefix("raw_ops.")
    known = [op for op in dir(tf.raw_ops) if op[0] != "_" and op_def(op)]
    if name not in known:
        folded = {op.lower(): op for op in known}
        near = [folded[op] for op in difflib.get_close_matches(name.lower().replace("_", ""), folded, 4, 0.6)]
        hint = f"Did you mean {', '.join(near)}?" if near else "Give a name such as Exp or LRNGrad."
        raise UsageError(f"tf.raw_ops has no op named {name}.", hint)
    if reason := obstacle(name):
        raise UsageError(f"{name} cannot be compared alone: {reason}.", "Check a model that uses it with `xrt check`.")
    return name


def obstacle(op: str) -> str | None:
    definition = op_def(op)
    arguments = [*definition.input_arg, *definition.output_arg]
    handles = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
    if any(word in op for word in ("Random", "Multinomial", "TruncatedNormal", "Shuffle", "Sample")):
        return "it draws random numbers, which differ between devices by design"
    if op in ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"):
        return "it steers a loop or a branch"
    if any(argument.is_ref or argument.type in handles for argument in arguments):
        return "it works on a variable, a table or another handle"
    if definition.is_stateful or not definition.output_arg or not definition.input_arg:
        return "it is no pure function from operands to results"
    if any("func" in attr.type for attr in definition.attr) or any(a.type_list_attr for a in definition.input_arg):
        return "it takes a function or a list of mixed types"
    return None


def parse_attrs(op: str, texts: Mapping[str, str]) -> dict[str, Any]:
    kinds = {attr.name: attr.type for attr in op_def(op).attr}
    parsed = {}
    for name, text in texts.items():
        if name not in kinds:
            raise UsageError(f"--attr {name}: {op} has no such attribute.", f"It has {', '.join(kinds) or 'none'}.")
        kind = "list(int)" if kinds[name] == "shape" else kinds[name]
        try:
            parse = _PARSERS[kind.removeprefix("list(").removesuffix(")")]
            items = [item.strip(" '\"") for item in text.strip("[]() ").split(",") if item.strip()]
            parsed[name] = [parse(item) for item in items] if kind.startswith("list") else parse(text)
        except (KeyError, TypeError, ValueError):
            hint = "Write a list as 1,2,2,1, a bool as true and a type as float16."
            raise UsageError(f"--attr {name}={text} is no {kinds[name]}.", hint) from None
        allowed = _allowed(op, name)
        if kind in ("type", "string") and allowed and parsed[name] not in allowed:
            raise UsageError(
                f"--attr {name}={text}: {op} does not take that {kind}.", f"It takes {', '.join(allowed)}."
            )
    return parsed


def _allowed(op: str, name: str) -> list[str]:
    values = next(attr for attr in op_def(op).attr if attr.name == name).allowed_values.list
    return [tf.as_dtype(code).name for code in values.type] + [text.decode() for text in values.s]


def _implied(op: str) -> set[str]:
    """The attributes that TensorFlow reads off the operands."""
    return {name for argument in op_def(op).input_arg for name in (argument.type_attr, argument.number_attr)}


@functools.cache
def _keywords(op: str) -> dict[str, str]:
    """Each operand's and attribute's name in `tf.raw_ops`, which renames a few: reduction_indices is axis."""
    definition = op_def(op)
    own = [a.name for a in definition.input_arg] + [a.name for a in definition.attr if a.name not in _implied(op)]
    theirs = [name for name in inspect.signature(getattr(tf.raw_ops, op)).parameters if name not in own]
    kept = inspect.signature(getattr(tf.raw_ops, op)).parameters
    return {**{name: name for name in own}, **dict(zip([name for name in own if name not in kept], theirs))}


def _flat_names(op: str, argument: Any, attrs: Mapping[str, Any]) -> list[str]:
    name = _keywords(op)[argument.name]
    if not argument.number_attr:
        return [name]
    return [f"{name}_{index}" for index in range(attrs.get(argument.number_attr, LIST_LENGTH))]


@dataclass(frozen=True)
class Call:
    op: str
    # Types are held by name. Attributes that keep their defaults may be left out.
    attrs: dict[str, Any]

    @classmethod
    def of(cls, op: str, attrs: Mapping[str, Any], dtypes: Mapping[str, str]) -> Call:
        """Each type comes from `attrs`, else from the operands' `dtypes`, else it is the op's usual one."""
        definition, settled = op_def(op), dict(attrs)
        for attr in definition.attr:
            if attr.type != "type" or attr.name in settled:
                continue
            allowed = _allowed(op, attr.name)
            typed = [n for a in definition.input_arg if a.type_attr == attr.name for n in _flat_names(op, a, attrs)]
            choices = [dtypes[name] for name in typed if name in dtypes]
            choices += [tf.as_dtype(attr.default_value.type).name] if attr.HasField("default_value") else []
            settled[attr.name] = next(t for t in (*choices, *_PREFERRED, *allowed) if t in allowed or not allowed)
        return cls(op, settled)

    @property
    def operands(self) -> dict[str, str]:
        """Each operand's dtype. A list is spelt out as name_0, name_1 and so on."""
        return {
            name: self.attrs[argument.type_attr] if argument.type_attr else tf.as_dtype(argument.type).name
            for argument in op_def(self.op).input_arg
            for name in _flat_names(self.op, argument, self.attrs)
        }

    @property
    def unset(self) -> list[str]:
        required = [attr.name for attr in op_def(self.op).attr if not attr.HasField("default_value")]
        return [name for name in required if name not in self.attrs and name not in _implied(self.op)]

    def apply(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        definition, implied = op_def(self.op), _implied(self.op)
        arguments = {name: value for name, value in self.attrs.items() if name not in implied}
        for argument in definition.input_arg:
            values = [operands[name] for name in _flat_names(self.op, argument, self.attrs)]
            arguments[argument.name] = values if argument.number_attr else values[0]
        result = getattr(tf.raw_ops, self.op)(**{_keywords(self.op)[n]: v for n, v in arguments.items()})
        results: Sequence[Any] = [result] if len(definition.output_arg) == 1 else result
        named = {}
        for argument, value in zip(definition.output_arg, results):
            if isinstance(value, list):
                named.update({f"{argument.name}_{index}": item for index, item in enumerate(value)})
            else:
                named[argument.name] = value
        return named

    def run(self, operands: Tensors) -> dict[str, Array]:
        results = self.apply({name: to_tensor(array) for name, array in operands.items()})
        return {name: to_array(value) for name, value in results.items()}

    def __str__(self) -> str:
        shown = {name: value.decode() if isinstance(value, bytes) else value for name, value in self.attrs.items()}
        texts = [
            f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}" for name, value in shown.items()
        ]
        return f"{self.op}({', '.join(texts)})"
