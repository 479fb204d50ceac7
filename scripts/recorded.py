"""The inputs that a check ran and the source's answers, read from the run folder that docs/replay.md describes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from scripts.direct import Arrays

FORMAT = 1


@dataclass(frozen=True)
class Case:
    """Consecutive calls, and the source's outputs for each, by the source's names."""

    calls: list[Arrays]
    wanted: list[Arrays]


def _array(tensors: Path, entry: dict[str, Any]) -> np.ndarray:
    with tensors.open("rb") as file:
        file.seek(entry["$at"])
        array = np.load(file)
        if entry["$dtype"] != "string":
            return array
        text, ends = np.load(file).tobytes(), np.cumsum(array)
    items = [text[end - size : end].decode(errors="replace") for size, end in zip(array.flat, ends)]
    return np.array(items, object).reshape(array.shape)


def _of_call(outputs: Arrays, index: int) -> Arrays:
    suffix = f" (call {index + 1})" if index else ""
    return {name: outputs[name + suffix] for name in outputs if name + suffix in outputs and " (call " not in name}


def cases(folder: Path) -> list[Case]:
    """Those that can fail a check: on an extreme case, a difference is only a warning. None ran if nothing is kept."""
    record = folder / "record"
    if not record.exists():
        return []
    if (found := json.loads((record / "index.json").read_text())["format"]) != FORMAT:
        raise ValueError(f"{record} is in format {found}, and this script reads format {FORMAT}")
    run = json.loads((record / "run.json").read_text())

    def arrays(entries: dict[str, Any]) -> Arrays:
        return {name: _array(record / "tensors.bin", entry) for name, entry in entries.items()}

    return [
        Case(
            [arrays(feeds) for feeds in case["calls"]],
            [_of_call(arrays(outputs), index) for index in range(len(case["calls"]))],
        )
        for case, outputs in zip(run["cases"], run["reference"], strict=True)
        if not case["extreme"]
    ]
