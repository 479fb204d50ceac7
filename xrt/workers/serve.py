"""The request loop, and the requests that every runtime answers in the same way.

A runtime is a module with `load(graph, options)`, which returns an object with `run(feeds, fetches)`.
"""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import importlib
import itertools
import json
import os
import queue
import threading
import traceback
from typing import Any, BinaryIO

from xrt.core.errors import Stopped, UsageError
from xrt.core.tensors import Tensors
from xrt.workers.wire import decode, encode

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_FULL = (errno.ENOSPC, errno.EFBIG, *([errno.EDQUOT] if os.name == "posix" else []))
_loaded: dict[int, Any] = {}
_handles = itertools.count()


def load(runtime: str, graph: Any, options: dict[str, Any]) -> int:
    handle = next(_handles)
    _loaded[handle] = importlib.import_module(f"xrt.{runtime}").load(graph, options)
    return handle


def run(handle: int, calls: list[Tensors], fetches: list[str], carry: dict[str, str]) -> list[Tensors]:
    """Make consecutive calls from a fresh state, feeding each output in `carry` back to its input."""
    model = _loaded[handle]
    if hasattr(model, "reset"):
        model.reset()
    results, carried = [], {}  # type: (list[Tensors], dict[str, Any])
    for feeds in calls:
        outputs = model.run({**feeds, **carried}, list(dict.fromkeys([*fetches, *carry])))
        carried = {target: outputs[source] for source, target in carry.items()}
        results.append({name: outputs[name] for name in fetches})
    return results


def ask(handle: int, method: str, arguments: dict[str, Any]) -> Any:
    return getattr(_loaded[handle], method)(**arguments)


def release(handle: int) -> None:
    _loaded.pop(handle, None)


def serve(requests: BinaryIO, replies: BinaryIO, scratch: str) -> None:
    faulthandler.enable()
    pending: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, pending), daemon=True).start()
    while True:
        request = json.loads(pending.get())
        try:
            reply = {"result": _answer(request, scratch)}
        except (Exception, SystemExit) as error:
            with contextlib.suppress(OSError):  # the log may be on a full disk
                traceback.print_exc()
            reply = {"error": _describe(error)}
        if not request.get("quiet"):
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()


def _listen(requests: BinaryIO, pending: queue.SimpleQueue[bytes]) -> None:
    for line in requests:
        pending.put(line)
    # The coordinator is gone, perhaps killed. Leave at once, even in the middle of a hung model.
    os._exit(0)


def _answer(request: dict[str, Any], scratch: str) -> Any:
    module, _, name = request["do"].rpartition(".")
    function = getattr(importlib.import_module(f"xrt.{module}"), name)
    if request.get("quiet"):
        return function(**request["arguments"])
    if request["directory"]:
        os.chdir(request["directory"])
    with open(os.path.join(scratch, "request"), "rb") as file:
        arguments = decode(request["arguments"], file)
    result = function(**arguments)
    with open(os.path.join(scratch, "reply"), "wb") as file:
        return encode(result, file)


def _describe(error: BaseException) -> dict[str, Any]:
    if isinstance(error, UsageError):
        return {"status": "usage", "message": error.message, "hint": error.hint}
    if isinstance(error, Stopped):
        return {"status": error.status, "message": error.message}
    if isinstance(error, MemoryError):
        return {"status": "crashed", "message": "it ran out of memory"}
    ours = traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_PACKAGE + os.sep)
    if isinstance(error, OSError) and (ours or error.errno is not None):
        return {"status": "system", "errno": error.errno, "message": error.strerror or str(error)}
    # A library reports a full disk in its own words, and must not be blamed for it.
    full = next((code for code in _FULL if os.strerror(code) in str(error)), None)
    if full or (isinstance(error, OSError) and " requested and " in str(error)):  # NumPy's short write
        return {"status": "system", "errno": full or errno.ENOSPC, "message": os.strerror(full or errno.ENOSPC)}
    if ours and isinstance(error, ModuleNotFoundError):
        return {"status": "absent", "message": f"{error.name} is not installed"}
    # A runtime must not be blamed for a slip in the code that drives it.
    if ours and type(error).__module__ == "builtins":
        return {"status": "bug", "message": traceback.format_exc()}
    return {"status": "cannot-run", "message": getattr(error, "message", None) or str(error) or type(error).__name__}
