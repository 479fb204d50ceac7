"""The request loop, and the requests that every loaded graph answers in the same way."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import io
import itertools
import json
import os
import queue
import re
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from xrt.core import spill
from xrt.core.errors import Stopped, UsageError
from xrt.core.tensors import Array, Tensors
from xrt.workers.requests import Call
from xrt.workers.wire import create, decode, encode

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_FULL = (errno.ENOSPC, errno.EFBIG, *([errno.EDQUOT] if os.name == "posix" else []))
# How allocators in C++, Rust, CUDA and TensorFlow say so.
OUT_OF_MEMORY = re.compile(
    r"out[ _]of[ _]memory|bad_alloc|bad allocation|_ALLOC_FAILED|failed to allocate memory|OOM when allocating"
    r"|memory allocation of \d+ bytes failed",
    re.IGNORECASE,
)
_loaded: dict[int, Any] = {}
_handles = itertools.count()


def load(opener: Call[Any]) -> int:
    handle = next(_handles)
    _loaded[handle] = opener.make()
    return handle


def run(
    handle: int, calls: Sequence[Tensors], fetches: Sequence[str], carry: Mapping[str, str]
) -> list[dict[str, Array]]:
    """Make consecutive calls from a fresh state, feeding each output in `carry` back to its input."""
    model = _loaded[handle]
    if hasattr(model, "reset"):
        model.reset()
    results, carried = [], {}  # type: (list[dict[str, Array]], dict[str, Any])
    for feeds in calls:
        outputs = model.run({**feeds, **carried}, list(dict.fromkeys([*fetches, *carry])))
        carried = {target: outputs[source] for source, target in carry.items()}
        results.append({name: outputs[name] for name in fetches})
    return results


def ask(handle: int, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return getattr(_loaded[handle], method)(*args, **kwargs)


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
        spill.release()
        if not request.get("quiet"):
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()


def _listen(requests: BinaryIO, pending: queue.SimpleQueue[bytes]) -> None:
    for line in requests:
        pending.put(line)
    # The coordinator is gone, perhaps killed. Leave at once, even in the middle of a hung model.
    os._exit(0)


def _answer(request: dict[str, Any], scratch: str) -> Any:
    if request.get("quiet"):
        return decode(request["call"], io.BytesIO()).make()
    if request["directory"]:
        os.chdir(request["directory"])
    with open(os.path.join(scratch, "request"), "rb") as file:
        wanted = decode(request["call"], file)
    result = wanted.make()
    with create(os.path.join(scratch, "reply")) as file:
        return encode(result, file)


def _system_error(error: BaseException, ours: bool) -> dict[str, Any] | None:
    if isinstance(error, OSError) and (ours or error.errno is not None):
        return {"status": "system", "errno": error.errno, "message": error.strerror or str(error)}
    # A library reports a full disk in its own words, and must not be blamed for it.
    full = next((code for code in _FULL if os.strerror(code) in str(error)), None)
    if full or (isinstance(error, OSError) and " requested and " in str(error)):  # NumPy's short write
        return {"status": "system", "errno": full or errno.ENOSPC, "message": os.strerror(full or errno.ENOSPC)}
    return None


def _describe(error: BaseException) -> dict[str, Any]:
    if isinstance(error, UsageError):
        return {"status": "usage", "message": error.message, "hint": error.hint}
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        return {"status": "killed", "message": "it ran out of memory"}
    if isinstance(error, Stopped):
        return {"status": error.status, "message": error.message}
    ours = traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_PACKAGE + os.sep)
    if system := _system_error(error, ours):
        return system
    if ours and isinstance(error, ModuleNotFoundError):
        return {"status": "absent", "message": f"{error.name} is not installed"}
    # A runtime must not be blamed for a slip in the code that drives it.
    if ours and type(error).__module__ == "builtins":
        return {"status": "bug", "message": traceback.format_exc()}
    return {"status": "cannot-run", "message": getattr(error, "message", None) or str(error) or type(error).__name__}
