"""Tell what kind of model a path holds, and refuse a bad or unsafe one, without loading it."""

from __future__ import annotations

import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xrt.core.errors import UsageError

# The largest published Keras models are tens of gigabytes, and weights barely compress.
MAX_UNPACKED_BYTES = 64 * 2**30
# Zero-filled weights do compress, so the ratio is held only against archives that unpack to more than this.
MAX_RATIO, RATIO_FROM_BYTES = 200, 2**30
MAX_CONFIG_BYTES = 256 * 2**20

_FORMS = "a SavedModel folder, a .keras, .h5, frozen .pb or .onnx file, or file.py:function"
_COPY_AGAIN = "Copy or save the model again."
_SAVE_WHOLE = (
    "Rebuild the model in Python, load the weights, and check it as file.py:function or save it with model.save()."
)
_HDF5, _ZIP, _LFS = b"\x89HDF\r\n\x1a\n", b"PK", b"version https://git-lfs"
_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow", "builtins")
_MODEL_LIBRARIES = ("keras_hub", "keras_nlp", "keras_cv")
# Classes that run stored bytecode, unpickle, or load another file.
_CODE_CLASSES = ("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer", "JaxLayer", "FlaxLayer")
# Keras imports whatever a config names, and these parts of it download, write or execute.
_UNSAFE_MODULES = re.compile(r"\.(utils|saving|config|datasets|callbacks|io|export)(\.|$)")


@dataclass(frozen=True)
class Form:
    """`kind` is saved-model, keras, frozen, builder or onnx."""

    kind: str
    path: Path
    name: str
    function: str | None = None
    keras: int | None = None
    # Modules that must be imported before Keras can find the file's classes.
    modules: tuple[str, ...] = ()
    # Files that its config names, such as a vocabulary, which Keras reads as it loads.
    files: tuple[Path, ...] = ()


def model_name(model: str | os.PathLike[str]) -> str:
    text = os.fspath(model)
    if builder := re.fullmatch(r"(.*\.py):(\w+)", text):
        return f"{Path(builder[1]).stem}.{builder[2]}"
    path = Path(os.path.abspath(text))
    if path.name in ("saved_model.pb", "saved_model.pbtxt"):
        path = path.parent
    return (path.name if path.is_dir() else path.stem) or "model"


def identify(model: str | os.PathLike[str], trust: bool) -> Form:
    text, name = os.fspath(model), model_name(model)
    builder = re.fullmatch(r"(.*\.py):(\w+)", text)
    path = Path(builder[1] if builder else text)
    if not path.exists():
        raise UsageError(f"{path} does not exist.", f"Give {_FORMS}.")
    if builder:
        return Form("builder", path, name, function=builder[2])
    if path.name in ("saved_model.pb", "saved_model.pbtxt"):
        path = path.parent
    try:
        return _folder(path, name) if path.is_dir() else _file(path, name, trust)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.", _COPY_AGAIN) from error


def require_file(path: Path, option: str) -> None:
    if not path.is_file():
        raise UsageError(
            f"{option} {path} {'is not a file' if path.exists() else 'does not exist'}.", "Check the path."
        )
    if not os.access(path, os.R_OK):
        raise UsageError(f"{option} {path} cannot be read.", "Check its permissions.")


def check_archive(archive: zipfile.ZipFile, path: Path) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > MAX_UNPACKED_BYTES or unpacked > max(RATIO_FROM_BYTES, MAX_RATIO * path.stat().st_size):
        raise UsageError(
            f"{path} would unpack to {unpacked / 2**30:.1f} GiB. The limit is {MAX_UNPACKED_BYTES >> 30} GiB, "
            f"and above {RATIO_FROM_BYTES >> 30} GiB at most {MAX_RATIO} times the archive's size.",
            "If it is genuine, save it without compression, or in parts.",
        )


def _folder(path: Path, name: str) -> Form:
    for graph in (path / "saved_model.pb", path / "saved_model.pbtxt"):
        if graph.is_file():
            _head(graph)
            return Form("saved-model", path, name)
    entries = sorted(path.iterdir())
    inside = [
        e for e in entries if e.suffix in (".keras", ".h5", ".hdf5", ".onnx", ".pb") or (e / "saved_model.pb").exists()
    ]
    if any(entry.name == "checkpoint" or entry.suffix == ".index" for entry in entries):
        raise UsageError(f"{path} is a checkpoint: it holds weights but no model.", _SAVE_WHOLE)
    raise UsageError(
        f"{path} is {'no SavedModel: it has no saved_model.pb' if entries else 'an empty folder'}.",
        f"Did you mean {inside[0]}?" if inside else f"Give {_FORMS}.",
    )


def _head(path: Path) -> bytes:
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file.", f"Give {_FORMS}.")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise UsageError(f"{path} is empty.", _COPY_AGAIN)
    if head.startswith(_LFS):
        raise UsageError(f"{path} is a Git LFS pointer, not the model.", "Run `git lfs pull`.")
    return head


def _file(path: Path, name: str, trust: bool) -> Form:
    head, suffix = _head(path), path.suffix.lower()
    if head.startswith(_HDF5) or (head.startswith(_ZIP) and suffix in (".keras", ".h5", ".hdf5")):
        version, config = _read_hdf5(path) if head.startswith(_HDF5) else _read_zip(path)
        return _keras_form(path, name, version, config, trust)
    if suffix in (".keras", ".h5", ".hdf5"):
        raise UsageError(f"{path} is no Keras file: it is neither a zip archive nor HDF5.", _COPY_AGAIN)
    if suffix in (".onnx", ".pb"):
        return Form("onnx" if suffix == ".onnx" else "frozen", path, name)
    if suffix == ".py":
        raise UsageError(f"{path} needs the name of a function that returns the model.", f"Write {path}:function.")
    if suffix == ".json":
        raise UsageError(f"{path} is JSON: at most a Keras architecture, with no weights.", _SAVE_WHOLE)
    raise UsageError(f"{path} is no model that xrt reads.", f"Give {_FORMS}.")


def _read_hdf5(path: Path) -> tuple[str, Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            version, config = file.attrs.get("keras_version", "1"), file.attrs.get("model_config")
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is truncated or damaged.", _COPY_AGAIN) from error
    if config is None:
        raise UsageError(f"{path} is a weights-only file: it holds no model architecture.", _SAVE_WHOLE)
    return version.decode(errors="replace") if isinstance(version, bytes) else str(version), config


def _read_zip(path: Path) -> tuple[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_archive(archive, path)
            if any(archive.getinfo(name).file_size > MAX_CONFIG_BYTES for name in ("config.json", "metadata.json")):
                raise UsageError(f"{path} has a config of over {MAX_CONFIG_BYTES >> 20} MiB.", _COPY_AGAIN)
            return str(json.loads(archive.read("metadata.json"))["keras_version"]), archive.read("config.json")
    except KeyError as error:
        raise UsageError(f"{path} is a zip archive but no Keras model: its config is missing.", _COPY_AGAIN) from error
    except (zipfile.BadZipFile, zlib.error, ValueError, TypeError, EOFError, RuntimeError) as error:
        raise UsageError(f"{path} is truncated or damaged.", _COPY_AGAIN) from error


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item


def _stored_code(item: dict[str, Any]) -> str | None:
    names = [str(item.get(key)).rpartition(">")[2] for key in ("class_name", "registered_name")]
    if kind := next((name for name in names if name in _CODE_CLASSES), None):
        return f"a {kind.strip('_')} layer"
    if item.get("function_type") == "lambda":
        return "a lambda"
    module = item.get("module")
    if isinstance(module, str) and "class_name" in item:
        if module.split(".")[0] not in _KERAS_PACKAGES + _MODEL_LIBRARIES or _UNSAFE_MODULES.search(module):
            return f"an import of {module}"
        if module == "builtins" and item.get("config") in ("eval", "exec", "open", "compile", "__import__"):
            return f"a call of {item['config']}"
    return None


def _keras_form(path: Path, name: str, version: str, text: Any, trust: bool) -> Form:
    try:
        objects, major = list(_objects(json.loads(text))), int(version.split(".")[0])
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} has a damaged model config.", _COPY_AGAIN) from error
    if major < 2:
        raise UsageError(f"{path} is a Keras 1 file, which no current Keras loads.", _SAVE_WHOLE)
    if not trust and (code := next(filter(None, map(_stored_code, objects)), None)):
        raise UsageError(
            f"{path} stores code that loading would run ({code}).", "Pass --trust if you trust the file's author."
        )
    modules = {item["module"] for item in objects if isinstance(item.get("module"), str) and "class_name" in item}
    roots = {module.split(".")[0] if module.startswith(_MODEL_LIBRARIES) else module for module in modules}
    needed = sorted(module for module in roots if module.split(".")[0] not in (*_KERAS_PACKAGES, "__main__"))
    return Form("keras", path, name, keras=major, modules=tuple(needed), files=_named_files(objects))


def _named_files(objects: list[dict[str, Any]]) -> tuple[Path, ...]:
    texts = {value for item in objects for value in item.values() if isinstance(value, str)}
    return tuple(Path(text) for text in sorted(texts) if os.path.isfile(text))
