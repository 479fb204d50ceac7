"""Show a sequence, a map or an optional value as one tensor, so that all but the runtimes deal in arrays alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrt.core.tensors import STRING, Array, as_strings, dtype_name, numpy_dtype


@dataclass(frozen=True)
class Container:
    """`kinds` go from the outside in. Each sequence is an axis, and so is a map, with its `keys` in this order."""

    kinds: tuple[str, ...]
    dtype: str
    keys: tuple[Any, ...] = ()

    def pack(self, array: Array, depth: int = 0) -> Any:
        """The value that a runtime takes for `array`."""
        kind = self.kinds[depth] if depth < len(self.kinds) else None
        if kind == "sequence":
            return [self.pack(np.asarray(item, array.dtype), depth + 1) for item in array]
        if kind == "map":
            values = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in array.tolist()]
            return dict(zip(self.keys or range(len(values)), values))
        return self.pack(array, depth + 1) if kind else array

    def unpack(self, value: Any) -> Array:
        """An absent value has no elements. Items of different shapes are padded with zeros."""
        dtype = numpy_dtype(self.dtype)
        if isinstance(value, dict):
            keys = self.keys if value.keys() == set(self.keys) else sorted(value)
            value = np.array([value[key] for key in keys], dtype)
        elif isinstance(value, list) and value:
            value = _stacked([self.unpack(item) for item in value])
        elif value is None or isinstance(value, list):
            value = np.zeros(0, dtype)
        array = np.asarray(value)
        return as_strings(array) if dtype_name(array) == STRING else array


def packed(feeds: Mapping[str, Any], containers: Mapping[str, Container]) -> dict[str, Any]:
    return {name: containers[name].pack(value) if name in containers else value for name, value in feeds.items()}


def _stacked(items: list[Array]) -> Array:
    rank = max(item.ndim for item in items)
    items = [item.reshape((1,) * (rank - item.ndim) + item.shape) for item in items]
    shape = (len(items), *map(max, zip(*(item.shape for item in items))))
    stack = np.full(shape, b"" if items[0].dtype == object else 0, items[0].dtype)
    for index, item in enumerate(items):
        corner: Any = (index, *map(slice, item.shape), ...)
        stack[corner] = item
    return stack
