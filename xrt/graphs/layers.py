"""Name the Keras layer that a node belongs to, from its name scopes."""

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
        self._numbered = self._are_numbered({part for path in paths for part in path[:2]})

    def _are_numbered(self, parts: set[str]) -> bool:
        """Keras 3 adds a number to every scope, so layer `dense` is `dense_1` and `dense_1` is `dense_1_2`."""
        stripped = sum(_NUMBER.sub("", part) in self._known for part in parts)
        return bool(parts) and all(map(_NUMBER.search, parts)) and stripped >= len(parts & self._known)

    def of(self, node: str) -> str | None:
        path = scopes(node)
        path = path[1:] if path and path[0] == self._root else path
        if self._numbered:
            path = [_NUMBER.sub("", part) for part in path]
        known = [part for part in path if part in self._known and not part.endswith("_cell")]
        return known[-1] if known else path[0] if path else None
