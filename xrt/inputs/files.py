"""Read the user's `--inputs` into cases."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from xrt.cases import Case, Port, match_port, require_port
from xrt.errors import UsageError
from xrt.forms import check_archive, require_file
from xrt.inputs.fit import fit
from xrt.tensors import Array


@dataclass
class Given:
    """The user's cases, and what was done to their data on the way in."""

    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def split_argument(argument: Any) -> tuple[str | None, Path]:
    """NAME=PATH, unless the whole text is a path that exists."""
    text = os.fspath(argument)
    name, equals, rest = text.partition("=")
    return (name, Path(rest)) if equals and not os.path.exists(text) else (None, Path(text))


def input_paths(arguments: Sequence[Any]) -> list[Path]:
    """The files behind --inputs, each checked to exist before anything slow starts."""
    paths = [split_argument(argument)[1] for argument in arguments if not isinstance(argument, Mapping)]
    for path in paths:
        require_file(path, "--inputs")
    return paths


def _load(path: Path) -> dict[str, Array]:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_archive(archive, path)
            with np.load(path, allow_pickle=False) as arrays:
                return {name: arrays[name] for name in arrays.files}
        with path.open("rb") as file:
            if file.read(6) != np.lib.format.MAGIC_PREFIX:
                raise UsageError(f"{path} is no .npy or .npz file, or is truncated.", "Save it with numpy.savez.")
        return {"arr_0": np.array(np.load(path, mmap_mode="r", allow_pickle=False))}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, TokenError) as error:
        if "pickle" in str(error).lower() or "Python objects" in str(error):
            raise UsageError(
                f"{path} holds pickled objects, and unpickling can run code.",
                "Save plain arrays; for text, use numpy.array(texts, dtype=str).",
            ) from error
        raise UsageError(f"{path} is truncated or damaged.", "Save it again with numpy.savez.") from error


def _assign(
    arrays: Mapping[str, Any], origin: str, inputs: Sequence[Port], outputs: Sequence[Port], notes: list[str]
) -> Case:
    named = {
        port.name: arrays[key] for key in arrays if not key.endswith(":output") and (port := match_port(key, inputs))
    }
    rest = {key: array for key, array in arrays.items() if key.endswith(":output") or not match_port(key, inputs)}
    if not named and list(arrays) == [f"arr_{i}" for i in range(len(inputs))]:
        named, rest = {port.name: array for port, array in zip(inputs, arrays.values())}, {}
    elif not named and len(inputs) == 1 and "input" in arrays:  # the name in tract's own io.npz files
        named = {inputs[0].name: rest.pop("input")}
    if missing := [port for port in inputs if port.name not in named]:
        raise UsageError(
            f"{origin} has no array for {', '.join(map(str, missing))} (it holds {', '.join(arrays) or 'nothing'}).",
            "Name each array after a model input, or use --inputs NAME=PATH.",
        )
    feeds = {port.name: fit(named[port.name], port, origin, notes) for port in inputs}
    stored = {}
    for key, array in rest.items():
        if port := match_port(key, outputs) or (outputs[0] if key == "output" and len(outputs) == 1 else None):
            stored[port.name] = np.asarray(array)
        else:
            notes.append(f"{origin}: the array {key} is no input or output of the model, and was not used.")
    return Case(origin, (feeds,), given=True, stored=stored)


def read(
    arguments: Sequence[Any], inputs: Sequence[Port], outputs: Sequence[Port], fixed: Mapping[str, Array]
) -> Given:
    """Each PATH is one case. The k-th NAME=PATH of each name make up another. `fixed` fills what a case leaves out."""
    given = Given()
    by_name: dict[str, list[tuple[Path, Array]]] = {}

    def add(arrays: Mapping[str, Any], origin: str) -> None:
        free = [port for port in inputs if port.name not in fixed or any(match_port(key, [port]) for key in arrays)]
        case = _assign(arrays, origin, free, outputs, given.notes)
        given.cases.append(Case(origin, ({**fixed, **case.feeds},), given=True, stored=case.stored))

    for argument in arguments:
        if isinstance(argument, Mapping):
            add(argument, f"inputs {len(given.cases) + 1}")
            continue
        name, path = split_argument(argument)
        arrays = _load(path)
        if name is None:
            add(arrays, str(path))
            continue
        port = require_port(name, inputs, f"--inputs {argument}", "input of the model")
        key = next(iter(arrays)) if len(arrays) == 1 else next((k for k in arrays if match_port(k, [port])), None)
        if key is None:
            raise UsageError(f"{path} holds {len(arrays)} arrays, none named {port.name}.", "Save the one array alone.")
        by_name.setdefault(port.name, []).append((path, arrays[key]))
    for index in range(max(map(len, by_name.values()), default=0)):
        chosen = {name: files[min(index, len(files) - 1)] for name, files in by_name.items()}
        add({name: array for name, (_, array) in chosen.items()}, ", ".join(str(path) for path, _ in chosen.values()))
    return given
