"""One folder for each runtime. They are reached only through the `xrt.runtimes` entry points."""
