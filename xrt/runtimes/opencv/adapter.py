"""The OpenCV adapter."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

from xrt.extend import About, LoadRequest, Stopped


def about() -> About:
    return About(cv2.__version__)


class Session:
    def __init__(self, request: LoadRequest) -> None:
        self._outputs, self._net = list(request.outputs), cv2.dnn.readNetFromONNX(request.path)

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        if not all(isinstance(value, np.ndarray) for value in feeds.values()):
            raise Stopped("unsupported", "it takes only tensors, and this model has a sequence or a map for an input")
        if any(value.dtype == object for value in feeds.values()):
            raise Stopped("unsupported", "OpenCV cannot take string tensors")
        for name, value in feeds.items():
            # Left to itself, it takes the last of three axes for an image's channels.
            self._net.setInput(cv2.Mat(np.ascontiguousarray(value), wrap_channels=False), name)
        return dict(zip(self._outputs, map(np.array, self._net.forward(self._outputs))))


def load(request: LoadRequest) -> Session:
    return Session(request)
