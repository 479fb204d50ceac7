"""Read the operands that the user gave, which may be only some of them."""

from __future__ import annotations

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from tokenize import TokenError

import numpy as np

from xrt.cases.generate import require_sane
from xrt.core.cases import Case, Port, require_port
from xrt.core.errors import UsageError
from xrt.core.options import Options
from xrt.core.tensors import Array, dtype_name
from xrt.readers import files
from xrt.readers.fit import fixed_value

_OPERAND = "operand of the op"


def stored_dtypes(options: Options) -> dict[str, str]:
    """The types in NumPy files, which choose the op's. A file that cannot be read is reported when it is read."""
    found: dict[str, str] = {}
    for argument in options.inputs:
        if isinstance(argument, Mapping):
            found |= {name: dtype_name(array) for name, array in argument.items() if isinstance(array, np.ndarray)}
            continue
        name, path = files.split_argument(argument)
        with contextlib.suppress(
            OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, TokenError
        ):
            if path.suffix == ".npy":
                found[name or "arr_0"] = dtype_name(np.load(path, mmap_mode="r"))
            elif path.suffix == ".npz":
                with zipfile.ZipFile(path) as archive:
                    for member in archive.namelist():
                        with archive.open(member) as file:
                            np.lib.format.read_magic(file)
                            dtype = np.lib.format.read_array_header_1_0(file)[2]
                        found[name or os.path.splitext(member)[0]] = dtype_name(np.empty(0, dtype))
    return found


def wishes(options: Options, ports: Sequence[Port]) -> tuple[dict[str, list[int]], dict[str, list[float]]]:
    """--shape and --range, by the operands' own names."""
    shapes = {require_port(n, ports, "--shape", _OPERAND).name: list(shape) for n, shape in options.shape.items()}
    ranges = {require_port(n, ports, "--range", _OPERAND).name: list(ends) for n, ends in options.range.items()}
    for name, shape in shapes.items():
        require_sane(name, shape)
    if endless := [name for name, ends in ranges.items() if not all(map(math.isfinite, ends))]:
        raise UsageError(f"--range {endless[0]} has no end.", "Give both bounds.")
    return shapes, ranges


def read(options: Options, ports: Sequence[Port], outputs: Sequence[Port]) -> tuple[list[Case], list[str]]:
    """The user's cases, and notes on how they were read."""
    fixed: dict[str, Array] = {}
    for name, items in options.value.items():
        port = require_port(name, ports, "--value", _OPERAND)
        fixed[port.name] = fixed_value(items, port, options.shape.get(name))
    if not options.inputs:
        return [Case("--value", (fixed,), given=True)] if fixed else [], []
    try:
        given = files.read(options.inputs, ports, outputs, fixed)
        return list(given.cases), given.notes
    except UsageError as incomplete:
        # The reader fills a case from `fixed`, so a marker there shows which operands a file leaves out.
        absent = np.empty(0)
        given = files.read(options.inputs, ports, outputs, {port.name: absent for port in ports} | fixed)
        cases = [
            Case(case.name, ({n: a for n, a in case.feeds.items() if a is not absent},), True, stored=case.stored)
            for case in given.cases
        ]
        if any(case.feeds.keys() <= fixed.keys() for case in cases):
            raise incomplete from None
        return cases, given.notes
