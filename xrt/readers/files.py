"""Read the user's `--inputs` into cases."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xrt.core.cases import Case, Port
from xrt.core.errors import UsageError
from xrt.core.tensors import Array
from xrt.sources.forms import require_file

# A folder of a thousand cases would otherwise say the same thing a thousand times.
MAX_NOTES = 8


@dataclass
class Given:
    """The user's cases, and what was done to their data on the way in."""

    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def split_argument(argument: Any) -> tuple[str | None, Path]:
    """NAME=PATH, unless the whole text is a path that exists."""
    text = os.fspath(argument)
    name, equals, rest = text.partition("=")
    if not equals or os.path.exists(text):
        return None, Path(text)
    if not name or not rest:
        raise UsageError(f"--inputs {text} cannot be read.", "Write it as --inputs NAME=PATH.")
    return name, Path(os.path.expanduser(rest))  # a shell leaves a tilde alone after `=`


def input_paths(arguments: Sequence[Any]) -> list[Path]:
    """The files and folders behind --inputs, each checked to exist before anything slow starts."""
    paths = [split_argument(argument)[1] for argument in arguments if not isinstance(argument, Mapping)]
    for path in paths:
        if not path.is_dir():
            require_file(path, "--inputs")
    return paths


def _brief(notes: Sequence[str]) -> list[str]:
    """Notes that differ only in the file that they start with become one."""
    files: dict[str, list[str]] = {}
    for note in dict.fromkeys(notes):
        files.setdefault(note.partition(": ")[2] or note, []).append(note)
    merged = [
        same[0].replace(": ", f" and {len(same) - 1} more: ", 1) if same[1:] else same[0] for same in files.values()
    ]
    more = len(merged) - MAX_NOTES
    return merged if more <= 1 else [*merged[:MAX_NOTES], f"There are {more} more notes like these on your inputs."]


def read(
    arguments: Sequence[Any],
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    fixed: Mapping[str, Array],
    ranges: Mapping[str, tuple[float, float]] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
) -> Given:
    """Each PATH gives its own cases. The k-th of each NAME=PATH make up another. `fixed` fills what they leave out.

    `ranges` scale images. `shapes` give images a size, and data a batch size, where the model leaves those free.
    """
    if not arguments:
        return Given()
    from xrt.readers import assemble, bundles
    from xrt.readers.wanted import Wanted

    sized = [dataclasses.replace(p, shape=tuple(shapes[p.name])) if shapes and p.name in shapes else p for p in inputs]

    def cases_for(ports: Sequence[Port]) -> Given:
        wanted = Wanted(ports, outputs, frozenset(fixed), ranges or {})
        found: list[assemble.Bundle] = []
        by_name: dict[str, list[assemble.Bundle]] = {}
        for argument in arguments:
            if isinstance(argument, Mapping):
                found.append(assemble.Bundle(f"inputs {len(found) + 1}", argument))
                continue
            name, path = split_argument(argument)
            if name is None:
                found += bundles.read(path, wanted)
            elif named := wanted.find(name):
                by_name.setdefault(named[0], []).extend(bundles.read_for(named[1], named[0], path, wanted))
            else:
                raise UsageError(
                    f"--inputs {argument} names {name}, which is no input of the model.",
                    f"Choose from: {', '.join(map(str, inputs))}.",
                )
        found += bundles.join(None, by_name)
        return Given([case for each in found for case in assemble.cases(each, wanted, fixed)], _brief(wanted.notes))

    try:
        return cases_for(sized)
    except UsageError:
        if sized == list(inputs):
            raise
    return cases_for(inputs)  # --shape describes generated inputs; the user's own may have any that the model takes
