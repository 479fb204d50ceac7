"""The OpenVINO adapter."""

from __future__ import annotations

from typing import Any

import numpy as np
import openvino

from xrt.core.errors import Stopped
from xrt.extend import About, LoadRequest, Setup

_HINT = "INFERENCE_PRECISION_HINT"
_UNITS = {"bf16": "bfloat16", "f16": "float16"}


def about() -> About:
    return About(openvino.__version__.partition("-")[0])


class Session:
    def __init__(self, request: LoadRequest) -> None:
        self._outputs = request.outputs
        self._compiled = openvino.Core().compile_model(request.path, "CPU", {_HINT: "f32"} if request.mode else {})
        # It drops an input that nothing reads.
        self._inputs = {name for port in self._compiled.inputs for name in port.names}

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        if not all(isinstance(value, np.ndarray) for value in feeds.values()):
            raise Stopped("unsupported", "it takes only tensors, and this model has a sequence or a map for an input")
        results = self._compiled({name: value for name, value in feeds.items() if name in self._inputs})
        return {name: np.array(results[index]) for index, name in enumerate(self._outputs)}

    def setup(self) -> Setup:
        """Where the processor has a narrower float, it takes that in silence."""
        unit = _UNITS.get(self._compiled.get_property(_HINT).get_type_name())
        return Setup(unit=unit, advice=f'compile with {{"{_HINT}": "f32"}}, which --on openvino:f32 checks')


def load(request: LoadRequest) -> Session:
    return Session(request)
