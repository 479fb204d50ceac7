"""Export exactly as the `tf2onnx.convert` command does, by running that command's own `main`."""

from __future__ import annotations

import zipfile

import onnx

from xrt.formats.onnx.export import attach, resave
from xrt.formats.onnx.export.private import ZIPPED_MODEL, numpy_product
from xrt.formats.onnx.walk import all_tensors


def convert(arguments: list[str], opset: int, path: str) -> None:
    with numpy_product():
        resave.run_command(arguments, opset, path)
    unzip(arguments, path)


def unzip(arguments: list[str], path: str) -> None:
    """The command writes a large model as a zip, with a file for each weight. Here they share `<path>.data`."""
    if "--large_model" not in arguments:
        return
    with zipfile.ZipFile(path) as archive, open(path + ".data", "wb") as data:
        model = onnx.load_model_from_string(archive.read(ZIPPED_MODEL))
        for tensor in all_tensors(model):
            if tensor.external_data:
                attach.store(tensor, archive.read(tensor.external_data[0].value), data)
    onnx.save(model, path, "protobuf")
