"""Learn which ops blocked a conversion. tf2onnx only logs them, and then reports success."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any


class _Listener(logging.Handler):
    def __init__(self, found: list[dict[str, Any]]) -> None:
        super().__init__(logging.ERROR)
        self._found = found

    def emit(self, record: logging.LogRecord) -> None:
        text, arguments = str(record.msg), record.args if isinstance(record.args, tuple) else ()
        if text.startswith("Tensorflow op [") and len(arguments) == 2:
            self._found.append({"node": arguments[0], "op": arguments[1], "reason": "tf2onnx has no rule for it"})
        elif text.startswith("Failed to convert node") and arguments:
            error = record.exc_info[1] if record.exc_info else "its rule failed"
            self._found.append({"node": arguments[0], "op": None, "reason": str(error)})


@contextlib.contextmanager
def listening() -> Iterator[list[dict[str, Any]]]:
    found: list[dict[str, Any]] = []
    logger, listener = logging.getLogger("tf2onnx"), _Listener(found)
    logger.addHandler(listener)
    try:
        yield found
    finally:
        logger.removeHandler(listener)
