"""`xrt op`: compare one TensorFlow op, or its gradient, across modes and devices."""
