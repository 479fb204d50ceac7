"""Read `--labels`: one class for each row of the user's inputs, or one-hot rows."""

from __future__ import annotations

import numpy as np

from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.core.options import StrPath
from xrt.core.tensors import Array
from xrt.readers import files

# A file with other columns or arrays too has its labels under one of these names.
_NAMES = ("labels", "label", "y", "target", "targets", "class", "classes")


def read_labels(path: StrPath) -> Array:
    """Any file that --inputs takes will do."""
    try:
        cases = files.read([path], [Port(_NAMES[0], "float64", None, _NAMES[1:])], [], {}).cases
    except UsageError as error:
        hint = "Give whole numbers, alone or under the name `label`: one class for each row, counted from 0."
        raise UsageError(f"--labels: {error.message}", hint) from error
    labels = np.concatenate([np.ravel(case.feeds[_NAMES[0]]) for case in cases])
    if not labels.size or (labels != np.rint(labels)).any():
        raise UsageError(f"--labels {path} holds no classes.", "Give whole numbers: one class for each row.")
    return labels
