"""The ONNX format: reading, validating, cutting and editing a file, and exporting one."""

from xrt.extend import Format

FORMAT = Format("onnx", ".onnx")
