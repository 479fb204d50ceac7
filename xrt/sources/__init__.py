"""The models that xrt holds everything else against."""
