"""Record a finished check, and run its cases again with no TensorFlow."""
