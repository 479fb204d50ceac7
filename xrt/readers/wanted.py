"""What a reader knows about the model, and how names in a user's file are matched to it."""

import re
import unicodedata
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from xrt.core.cases import Port, match_port, plain_name
from xrt.core.tensors import STRING
from xrt.core.wording import listed

# The key of an array that its file gives no name, as in numpy.savez.
UNNAMED = "arr_0"
OUTPUT_SUFFIX = ":output"


@dataclass(frozen=True)
class Wanted:
    """`optional` inputs have a --value, so a file may leave them out. Readers add to `notes`."""

    inputs: Sequence[Port]
    outputs: Sequence[Port] = ()
    optional: frozenset[str] = frozenset()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def required(self) -> list[Port]:
        return [port for port in self.inputs if port.name not in self.optional]

    @property
    def only(self) -> Port | None:
        """The input that data with no name must be for."""
        ports = self.required or self.inputs
        return ports[0] if len(ports) == 1 else None

    @property
    def takes_text(self) -> bool:
        return any(port.dtype == STRING for port in self.inputs)

    def lacks(self, keys: Container[str]) -> list[Port]:
        return [port for port in self.required if port.name not in keys]

    def note_unused(self, origin: object, names: Sequence[str], most: int = 6) -> None:
        if names:
            self.notes.append(f"{origin}: no input or output of the model takes {listed(names, most)}.")

    def find(self, name: str) -> tuple[str, Port] | None:
        """The port that a name means, and its key: the port's name, marked if it is an output."""
        if not name.endswith(OUTPUT_SUFFIX):
            exact_output = any(port.name == name for port in self.outputs)
            port = _match(name, self.inputs)
            if port and (port.name == name or not exact_output):
                return port.name, port
        port = _match(name, self.outputs)
        return (output_key(port), port) if port else None


def output_key(port: Port) -> str:
    return port.name + OUTPUT_SUFFIX


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", plain_name(unicodedata.normalize("NFKC", name).strip()))


def _match(name: str, ports: Sequence[Port]) -> Port | None:
    for spelling in (name, name.removesuffix(OUTPUT_SUFFIX)):
        if port := match_port(spelling, ports):
            return port
    found = [port for port in ports if _loose(name) in map(_loose, (port.name, *port.aliases))]
    return found[0] if len(found) == 1 else None
