"""The ONNX format: reading, validating, cutting and editing a file, and exporting one."""
