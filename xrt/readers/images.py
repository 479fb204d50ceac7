"""Decode images into an input's size, channels, layout and scale, and say what was done to them."""

import itertools
import math
import re
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from xrt.core import spill
from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.core.tensors import Array, is_float
from xrt.core.wording import counted, listed
from xrt.readers.wanted import Wanted

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from PIL.ImageFile import ImageFile

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Layout:
    """`axes` are those of one image: HWC, CHW or HW."""

    axes: str
    height: int | None
    width: int | None
    channels: int | None


def _layout(port: Port) -> Layout:
    shape = port.shape if port.shape is not None else (None,) * 4
    # With three axes, the first is the batch unless the last looks like channels.
    if len(shape) == 4 or (len(shape) == 3 and shape[0] in (None, 1) and shape[2] not in _MODES):
        shape = shape[1:]
    if len(shape) == 3 and shape[0] in _MODES and shape[2] not in _MODES:
        return Layout("CHW", shape[1], shape[2], shape[0])
    if len(shape) == 3 and shape[2] in (*_MODES, None):
        return Layout("HWC", *shape)
    if len(shape) == 2 and (shape != port.shape or shape[0] not in (None, 1)):
        return Layout("HW", shape[0], shape[1], 1)
    raise UsageError(
        f"An image does not fit {port}, which has no height, width and 1, 3 or 4 channels.",
        "Prepare it as your application does, and save it with numpy.save.",
    )


def _is_deep(file: "ImageFile") -> bool:
    """Pillow has no mode for deep colour, and only its decoder's arguments show that it drops the low bits."""
    return any(
        re.search(r";16[BLN]", str(arguments)) or (codec.startswith("ppm") and arguments[-1] > 255)
        for codec, _, _, arguments in cast("list[Any]", file.tile)
        if codec != "ppm_plain" or file.mode != "1"
    )


def _open(path: Path, steps: dict[str, None]) -> "Picture":
    from PIL import ExifTags, Image, ImageOps

    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as file:
                if getattr(file, "n_frames", 1) > 1:
                    steps["first frame only"] = None
                if _is_deep(file):
                    steps["reduced from 16 bits a channel to 8"] = None
                if file.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                    steps["turned upright by its EXIF tag"] = None
                image = ImageOps.exif_transpose(file)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UsageError(f"{path} has too many pixels to decode safely.", "Scale it down first.") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise UsageError(f"{path} is no image, or is damaged.", "Save it again as PNG or JPEG.") from error
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        raise UsageError(
            f"{path} has more than 8 bits a pixel, and there is no one way to scale those.",
            "Scale it as your application does, and save it with numpy.save.",
        )
    return image


def _decode(path: Path, layout: Layout, steps: dict[str, None], sizes: dict[str, None]) -> Array:
    """One image as height, width and channels, in 0 to 255."""
    from PIL import Image

    image = _open(path, steps)
    mode = _MODES[layout.channels or (1 if image.mode in ("1", "L", "LA") else 3)]
    if image.mode != mode:
        dropped = ", dropping transparency" if image.has_transparency_data and mode != "RGBA" else ""
        steps[f"converted to {'grey' if mode == 'L' else mode}{dropped}"] = None
        image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
    size = (layout.width or image.width, layout.height or image.height)
    if size != image.size:
        sizes[f"{image.width}x{image.height}"] = None
        image = image.resize(size, Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(size[1], size[0], -1)


def _scale(port: Port, wanted: Wanted) -> tuple[float, float, str]:
    """The factor and offset for pixel values, and those in words."""
    low, high = wanted.ranges.get(port.name, (0, 255))
    if not is_float(port.dtype):
        return 1, 0, "pixel values left at 0 to 255"
    if not math.isfinite(high - low) or port.name not in wanted.ranges:
        return 1, 0, f"pixel values left at 0 to 255 (--range {port.name}=0:1 would scale them)"
    return (high - low) / 255, low, f"pixel values scaled from 0 to 255 to {low:g} to {high:g}"


def read(paths: Sequence[Path], origin: Path, port: Port, wanted: Wanted) -> list[Array]:
    """One batch of all the images or, if the input leaves their size free, an array for each."""
    layout = _layout(port)
    factor, offset, scaling = _scale(port, wanted)
    steps: dict[str, None] = {}
    sizes: dict[str, None] = {}

    def row(path: Path) -> Array:
        pixels = _decode(path, layout, steps, sizes)
        pixels = {"HWC": pixels, "CHW": pixels.transpose(2, 0, 1), "HW": pixels[..., 0]}[layout.axes][None]
        return pixels if (factor, offset) == (1, 0) else (pixels * factor + offset).astype(np.float32)

    if layout.height and layout.width and layout.channels:
        first = row(paths[0])
        rows = itertools.chain([first], map(row, paths[1:]))
        arrays = [spill.gather(rows, (len(paths), *first.shape[1:]), first.dtype)]
    else:
        arrays = [row(path) for path in paths]
    if port.shape is not None and len(port.shape) == len(layout.axes):  # the model takes one image at a time
        arrays = [image for array in arrays for image in array]
    size = f"{layout.width or 'its width'}x{layout.height or 'its height'}"
    resizing = f"resized from {listed(sizes, 2)} to {size} (bilinear, no crop)" if sizes else "not resized"
    done = [*steps, resizing, *(["channels first"] if layout.axes == "CHW" else []), scaling]
    wanted.notes.append(f"{origin}: {counted(len(paths), 'image')} for {port.name}, {'; '.join(done)}.")
    return arrays
