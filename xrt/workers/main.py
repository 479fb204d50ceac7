"""Start a worker: `python main.py SCRATCH_DIR`. Run by path, so xrt need not be installed."""

from __future__ import annotations

import os
import sys
import types


def main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    # This folder has modules named like the runtimes, which must not shadow them.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry or ".") != os.path.realpath(here)]
    # A bare package stands in for `xrt/__init__.py`, whose imports an old environment may lack.
    package = types.ModuleType("xrt")
    package.__path__ = [os.path.dirname(here)]
    sys.modules["xrt"] = package

    # Libraries print to standard output and may read standard input, so messages use duplicates of both.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    os.environ["XRT_SCRATCH"] = sys.argv[1]  # for working files, as the coordinator removes it
    from xrt.workers.serve import serve

    serve(requests, replies, sys.argv[1])


if __name__ == "__main__":
    main()
