"""Live experiments: a source and an ONNX file in their workers, and the cases that run through both."""
