"""The export role: tf2onnx, with the weights kept apart and mendings around it."""
