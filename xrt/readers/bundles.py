"""Tell what a path holds, and read it with that format's reader. A folder is one case or a folder of them."""

import errno
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from natsort import natsorted

from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.core.tensors import STRING, as_strings
from xrt.core.wording import counted, listed
from xrt.readers import arrays, documents, images, sounds, tables
from xrt.readers.assemble import Bundle, keys_of
from xrt.readers.wanted import UNNAMED, Wanted

FORMATS = "a .npy, .npz, .json, .jsonl, .csv, .parquet, image, sound or ONNX tensor file, or a folder of them"
_KINDS = {
    **dict.fromkeys((".npy", ".npz"), "numpy"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat"), "table"),
    **dict.fromkeys(images.SUFFIXES, "image"),
    **dict.fromkeys(sounds.SUFFIXES, "sound"),
    ".parquet": "parquet",
    ".pb": "tensor",
}
_CONVERT = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".feather"), "Save it as CSV."),
    **dict.fromkeys((".bin", ".raw"), "Raw numbers have no type or shape: read them with NumPy and use numpy.save."),
}
# In a folder these are usually notes, labels or the model itself.
_BESIDE_DATA = {"table": (".txt", ".dat"), "bytes": (".onnx",)}
_PREPARED = _KINDS.keys() - {*sounds.SUFFIXES, ".parquet", ".txt", ".dat"}
_NPY, _ZIP, _LFS = b"\x93NUMPY", b"PK\x03\x04", b"version https://git-lfs"
_CLUTTER = re.compile(r"\..*|~\$.*|__MACOSX|Thumbs\.db|desktop\.ini|(README|LICENSE)(\..*)?", re.I)


def _kind(path: Path, wanted: Wanted) -> str | None:
    suffix = path.suffix.lower()
    kind = _KINDS.get(suffix)
    takes_bytes = wanted.only is not None and wanted.only.dtype == STRING
    return "bytes" if takes_bytes and (kind in (None, "image", "sound") or suffix in (".txt", ".dat")) else kind


def _batch(paths: Sequence[Path], kind: str, origin: Path, wanted: Wanted) -> list[Bundle]:
    """Files that are one row each."""
    if not (port := wanted.only):
        raise UsageError(
            f"{origin} can fill one input, and the model has {listed(wanted.required or wanted.inputs) or 'none'}.",
            f"Say which, with --inputs NAME={origin}.",
        )
    if kind == "sound":
        return [Bundle(str(path), {port.name: array}) for path in paths for array in sounds.read(path, port, wanted)]
    if kind == "image":
        found = images.read(paths, origin, port, wanted)
        names = [origin] if len(found) == 1 else paths
        return [Bundle(str(name), {port.name: array}) for name, array in zip(names, found)]
    wanted.notes.append(f"{origin}: the bytes of {counted(len(paths), 'file')} went to {port.name}, a string each.")
    rows = as_strings([path.read_bytes() for path in paths])
    return [Bundle(str(origin), {port.name: rows.reshape(-1, *[1] * (len(port.shape or ()) - 1))})]


def _written(path: Path, found: Sequence[Mapping[str, Any]]) -> list[Bundle]:
    names = [str(path)] if len(found) == 1 else [f"{path} case {number}" for number in range(1, len(found) + 1)]
    return [Bundle(name, values, frozenset(values)) for name, values in zip(names, found)]


def _file(path: Path, wanted: Wanted) -> list[Bundle]:
    with path.open("rb") as file:
        head = file.read(len(_LFS))
    kind = _kind(path, wanted)
    if head.startswith(_LFS):
        raise UsageError(f"{path} is a Git LFS pointer, not the data.", "Run `git lfs pull`.")
    if kind == "bytes":
        return _batch([path], kind, path, wanted)
    if not head:
        raise UsageError(f"{path} is empty.", "Save or copy it again.")
    zipped = head.startswith(_ZIP) and kind in ("numpy", None) and path.suffix.lower() not in _CONVERT
    if zipped or head.startswith(_NPY):
        return [Bundle(str(path), arrays.read_numpy(path, zipped))]
    if kind == "numpy":
        raise UsageError(f"{path} is no .npy or .npz file, or is truncated.", "Save it with numpy.savez.")
    if kind in ("image", "sound"):
        return _batch([path], kind, path, wanted)
    if kind == "tensor":
        name, array = arrays.read_tensor(path)
        return [Bundle(str(path), {name if wanted.find(name) else UNNAMED: array})]
    if kind == "table":
        return _written(path, [tables.read(path, wanted)])
    if kind in ("json", "parquet"):
        return _written(path, (documents.read if kind == "json" else documents.read_parquet)(path, wanted))
    raise UsageError(f"{path} is in no format that xrt reads.", _CONVERT.get(path.suffix.lower(), f"Give {FORMATS}."))


def read_for(port: Port, key: str, path: Path, wanted: Wanted) -> list[Bundle]:
    """The values that a path holds for one port, under `key`, with any outputs stored beside them."""
    narrow = Wanted([port], wanted.outputs if key == port.name else (), ranges=wanted.ranges, notes=wanted.notes)
    found = []
    for bundle in read(path, narrow):
        names = list(bundle.values)
        keys = {port.name: names[0]} if len(names) == 1 else keys_of(bundle, narrow)
        keys[key] = keys.pop(port.name)
        values = {ours: bundle.values[theirs] for ours, theirs in keys.items()}
        found.append(Bundle(bundle.origin, values, frozenset(values if bundle.written else ())))
    return found


def join(origin: str | None, sides: Mapping[str, Sequence[Bundle]]) -> list[Bundle]:
    """The k-th bundle of each side make one case. A side with only one serves them all."""
    count = max(map(len, sides.values()), default=0)
    if any(len(side) not in (1, count) for side in sides.values()):
        counts = listed(f"{len(side)} for {name}" for name, side in sides.items())
        raise UsageError(f"--inputs gives unequal numbers of cases: {counts}.", "Give each as many, or just one.")
    joined = []
    for index in range(count):
        parts = [side[index % len(side)] for side in sides.values()]
        values = {key: value for part in parts for key, value in part.values.items()}
        name = origin if origin and count == 1 else ", ".join(dict.fromkeys(part.origin for part in parts))
        joined.append(Bundle(name, values, frozenset().union(*(part.written for part in parts))))
    return joined


def _folder(folder: Path, wanted: Wanted, above: frozenset[Path]) -> list[Bundle]:
    entries = natsorted(entry for entry in folder.iterdir() if not _CLUTTER.fullmatch(entry.name))
    if any(arrays.TENSOR_FILE.fullmatch(entry.name) for entry in entries):
        return [Bundle(str(folder), arrays.read_test_data_set(folder, wanted))]
    named = {entry: match for entry in entries if (match := wanted.find(entry.stem))}
    keys = [key for key, _ in named.values()]
    if named and len(set(keys)) == len(keys) and not wanted.lacks(keys):
        wanted.note_unused(folder, [entry.name for entry in entries if entry not in named], 4)
        return join(str(folder), {key: read_for(port, key, entry, wanted) for entry, (key, port) in named.items()})
    return _entries(folder, entries, wanted, above)


def _entries(folder: Path, entries: Sequence[Path], wanted: Wanted, above: frozenset[Path]) -> list[Bundle]:
    found, skipped = [], []
    # Beside other data, these are what it was made from.
    raw = ("sound", "parquet") if any(entry.suffix.lower() in _PREPARED for entry in entries) else ()
    rows: dict[str, list[Path]] = {}
    for entry in entries:
        kind = _kind(entry, wanted)
        if entry.is_dir():
            if entry.resolve() not in above:  # a link can lead back up
                found += _folder(entry, wanted, above | {entry.resolve()})
        elif not entry.exists():
            raise UsageError(f"{entry} is a link to a file that does not exist.", "Fetch the file, or remove the link.")
        elif kind in (None, *raw) or not entry.is_file() or entry.suffix.lower() in _BESIDE_DATA.get(kind or "", ()):
            skipped.append(entry.name)
        elif kind in ("image", "bytes"):
            rows.setdefault(kind, []).append(entry)
        else:
            found += _file(entry, wanted)
    if skipped:
        wanted.notes.append(f"{folder}: skipped {listed(skipped, 4)}.")
    return found + [bundle for kind, paths in rows.items() for bundle in _batch(paths, kind, folder, wanted)]


def read(path: Path, wanted: Wanted) -> list[Bundle]:
    try:
        found = _folder(path, wanted, frozenset([path.resolve()])) if path.is_dir() else _file(path, wanted)
    except MemoryError as error:
        raise UsageError(f"{path} does not fit in memory.", "Save it as .npy, which is read in parts.") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UsageError(f"There is no room to unpack {path}.", "Free some space, or set TMPDIR.") from error
        cause = error.strerror if error.errno != errno.EINVAL and error.strerror else "it is damaged"
        raise UsageError(f"{error.filename or path} cannot be read: {cause}.", "Check the file.") from error
    if not found:
        raise UsageError(f"{path} holds no inputs that xrt reads.", f"Give {FORMATS}.")
    return found
