"""The TensorFlow worker. `start.begin` must run before any other module here is imported."""

from xrt.extend import Format

FORMAT = Format("tensorflow")
