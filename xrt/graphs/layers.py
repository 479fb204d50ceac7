"""Name the Keras layer that a node belongs to, from its name scopes."""

from __future__ import annotations

import re
from collections.abc import Iterable

_NUMBER = re.compile(r"_\d+$")
_CALL = re.compile(r"(Stateful)?PartitionedCall(_\d+)?")


def scopes(node: str) -> list[str]:
    parts = re.sub(r"^.*#\d+/", "", node).split("/")[:-1]
    return [part for part in parts if part and not _CALL.fullmatch(part)]


class Layers:
    """`known` are layer names from the model or its variables; `nodes` are all the graph's node names.

    `rooted` says that the outermost scope is the model itself.
    """

    def __init__(self, known: Iterable[str], nodes: Iterable[str], rooted: bool = False) -> None:
        self._known = set(known)
        paths = [path for path in map(scopes, nodes) if path]
        roots = {path[0] for path in paths}
        self._root = roots.pop() if len(roots) == 1 and (rooted or any(len(path) > 1 for path in paths)) else None
        # Keras 3 adds a number to every scope, so layer `dense` is `dense_1` and `dense_1` is `dense_1_2`.
        parts = {part for path in paths for part in path[:2]}
        stripped = sum(bool(_NUMBER.search(part)) and _NUMBER.sub("", part) in self._known for part in parts)
        exact = sum(part in self._known for part in parts)
        self._numbered = bool(parts) and all(_NUMBER.search(part) for part in parts) and stripped >= exact

    def of(self, node: str) -> str | None:
        path = scopes(node)
        path = path[1:] if path and path[0] == self._root else path
        if self._numbered:
            path = [_NUMBER.sub("", part) for part in path]
        known = [part for part in path if part in self._known and not part.endswith("_cell")]
        return known[-1] if known else path[0] if path else None
