"""Decode a recording into an input's channels and length, and say what was done to it."""

from pathlib import Path

import numpy as np

from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.core.tensors import Array, is_float
from xrt.core.wording import counted
from xrt.readers.wanted import Wanted

SUFFIXES = (".wav", ".flac", ".ogg")
_CHANNELS = (1, 2)


def _axes(port: Port) -> str:
    """N for rows, T for samples and C for channels."""
    shape = port.shape if port.shape is not None else (None, None)
    if (is_float(port.dtype) or port.dtype == "int16") and 0 < len(shape) <= 3:
        if len(shape) > 1 and shape[-1] in _CHANNELS:
            return "NTC"[-len(shape) :]
        if len(shape) < 3 or shape[1] in _CHANNELS:
            return ("T", "NT", "NCT")[len(shape) - 1]
    raise UsageError(
        f"A recording does not fit {port}, which is no float or int16 waveform of one or two channels.",
        "Compute its features as your application does, and save them with numpy.save.",
    )


def read(path: Path, port: Port, wanted: Wanted) -> list[Array]:
    """One array or, if the input has a fixed length and no rows, one for each window."""
    import soundfile

    axes = _axes(port)
    sizes = dict(zip(axes, port.shape or ()))
    try:
        clip, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise UsageError(f"{path} is no recording, or is damaged.", "Save it again as WAV.") from error
    if not clip.size:
        raise UsageError(f"{path} holds no samples.", "Record or copy it again.")
    done = [f"{counted(len(clip), 'sample')} at {rate} Hz for {port.name}, not resampled"]
    if clip.shape[1] != (channels := sizes.get("C") or 1):
        done.append("mixed down to one channel" if channels == 1 else "the same on both channels")
        clip = clip.mean(1, keepdims=True).repeat(channels, 1)
    if (length := sizes.get("T") or len(clip)) != len(clip):
        clip = np.pad(clip, ((0, silence := -len(clip) % length), (0, 0)))
        done.append(
            f"{counted(len(clip) // length, 'window')} of {length}" + ", filled up with silence" * bool(silence)
        )
    if port.dtype == "int16":
        clip = np.rint(clip * 2**15).clip(-(2**15), 2**15 - 1).astype(np.int16)
    wanted.notes.append(
        f"{path}: {'; '.join(done)}; {'16-bit values' if port.dtype == 'int16' else 'scaled to -1 to 1'}."
    )
    rows = clip.reshape(-1, length, channels)
    rows = rows.swapaxes(1, 2) if axes == "NCT" else rows if "C" in axes else rows[..., 0]
    return [rows] if "N" in axes else list(rows)
