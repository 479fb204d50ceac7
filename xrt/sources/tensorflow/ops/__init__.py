"""The worker's side of `xrt op`: operands, real forward passes and finite differences."""
