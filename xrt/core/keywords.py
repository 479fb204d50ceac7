"""The API's keywords. `python -m scripts.keywords` writes this file from `Options`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from xrt.core.acceptance import Acceptance
from xrt.core.options import StrPath

# PATH or NAME=PATH, arrays by input name, or the array for a model's only input.
Inputs = StrPath | Mapping[str, ArrayLike] | np.ndarray


class ExportOptions(TypedDict, total=False):
    """The options of `xrt export`, each named as its flag."""

    shape: Mapping[str, Sequence[int]]
    from_: str | Sequence[str]
    to: str | Sequence[str]
    stock: bool
    strict: bool
    python: StrPath | None
    out: StrPath | None
    signature: str | None
    opset: int
    timeout: float
    no_cache: bool
    trust: bool
    float32: bool


class CheckOptions(ExportOptions, total=False):
    """The options of `xrt check`, each named as its flag."""

    onnx: StrPath | None
    inputs: Inputs | Sequence[Inputs]
    only_inputs: bool
    on: str | Sequence[str]
    range: Mapping[str, tuple[float, float]]
    value: Mapping[str, Sequence[Any]]
    expect: Mapping[str, tuple[float, float]]
    map: Mapping[str, str]
    state: Mapping[str, str]
    thorough: bool
    atol: float | None
    rtol: float | None
    seed: int
    diagnosis_time: float
    accepted: Sequence[Acceptance]
    versions_from: StrPath | None
    pulse: int | None
    pulse_axis: int | None
    cost: bool
    labels: StrPath | None
    max_drop: float | None
    chunk: int | None
