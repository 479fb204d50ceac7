"""The files that a model reads beside its own, found without loading it."""

from __future__ import annotations

import mmap
from pathlib import Path

from xrt.sources.forms import Form

# Parts of the names of TensorFlow's ops that read a file whose path is in the graph, or is an input.
_READING_OPS = (b"TableFromTextFile", b"ReadFile", b"ImmutableConst", b"VocabRemapping", b"LineDataset")
# The key of the entry that names a tensor's external data, as protobuf encodes it.
_LOCATION = b"\x0a\x08location"


def _holds(path: Path, *texts: bytes) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(text) >= 0 for text in texts)
    except (OSError, ValueError):  # missing or empty, which whoever opens it will say
        return False


def external_data(path: Path) -> list[str]:
    """The data files that an ONNX file names inside its folder, and that exist."""
    if not path.is_file() or not _holds(path, _LOCATION):
        return []
    from xrt.formats.onnx import model, walk

    try:
        names = {name for tensor in walk.all_tensors(model.parse(path)) if (name := model.location(tensor))}
    except model.Unreadable:
        return []
    inside = [name for name in map(Path, names) if not name.is_absolute() and ".." not in name.parts]
    return sorted(name.as_posix() for name in inside if (path.parent / name).is_file())


def with_data(path: Path) -> list[Path]:
    return [path, *(path.parent / name for name in external_data(path))]


def files_of(form: Form) -> list[Path]:
    return with_data(form.path) if form.kind == "onnx" else [form.path, *form.files]


def reads_more(form: Form) -> bool:
    """Whether loading or running it may read files other than `files_of`: it has code, or an op that opens files."""
    if form.kind == "builder" or form.modules:
        return True
    graphs = {"frozen": [form.path], "saved-model": list(form.path.glob("saved_model.pb*"))}.get(form.kind, [])
    return any(_holds(graph, *_READING_OPS) for graph in graphs)
