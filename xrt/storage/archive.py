"""The files of `record/`: a JSON document, its tensors, and an index with the format and checksums."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

from xrt.core.errors import UsageError
from xrt.core.tensors import pack, unpack

FORMAT = 1
FOLDER = "record"
FILES = _INDEX, _DOCUMENT, _TENSORS = [f"{FOLDER}/{name}" for name in ("index.json", "run.json", "tensors.bin")]
_CHUNK_BYTES = 1 << 22


def checksum(path: Path) -> str:
    """A CRC is enough against a bad copy, and cheap enough to take of a large model in every check."""
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
        return f"{file.tell()}:{value:08x}"


def damaged(run: Path, reason: str) -> UsageError:
    return UsageError(f"The run folder {run} is damaged: {reason}.", "Copy it again, or repeat the check.")


def save(run: Path, document: Any) -> None:
    (run / FOLDER).mkdir(exist_ok=True)
    with (run / _TENSORS).open("wb") as tensors:
        plain = pack(document, tensors)
    (run / _DOCUMENT).write_text(json.dumps(plain, separators=(",", ":")), encoding="utf-8")
    index = {"format": FORMAT, "checksums": {name: checksum(run / name) for name in (_DOCUMENT, _TENSORS)}}
    (run / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _index(run: Path) -> Any:
    if not run.is_dir():
        state = "is no folder" if run.exists() else "does not exist"
        raise UsageError(f"{run} {state}.", "Give the run folder of a check, such as exports/my_model.")
    if not (run / FOLDER).exists():
        raise UsageError(
            f"{run} holds no recorded check: it has no {FOLDER} folder.",
            "Give the whole run folder of an `xrt check` that ran its cases; other commands record none.",
        )
    try:
        index = json.loads((run / _INDEX).read_bytes())
        if index["format"] > FORMAT:
            raise UsageError(
                f"{run} was recorded by a newer xrt, in format {index['format']}; this one reads format {FORMAT}.",
                "Upgrade xrt here.",
            )
        if index["format"] != FORMAT:
            raise ValueError(index["format"])
        return {name: index["checksums"][name] for name in (_DOCUMENT, _TENSORS)}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(run, f"{_INDEX} cannot be read") from error


def load(run: Path) -> Any:
    try:
        expected = _index(run)
        if changed := [name for name in expected if checksum(run / name) != expected[name]]:
            raise damaged(run, f"{changed[0]} does not match its checksum")
        with (run / _TENSORS).open("rb") as tensors:
            return unpack(json.loads((run / _DOCUMENT).read_bytes()), tensors)
    except FileNotFoundError as error:
        raise damaged(run, f"{FOLDER}/{Path(error.filename).name} is missing") from error
    except OSError as error:
        raise UsageError(f"{error.filename or run} cannot be read: {error.strerror}.", "Check the copy.") from error
    except (ValueError, TypeError, AttributeError, EOFError) as error:
        raise damaged(run, "its record cannot be read") from error
