"""A frozen set of 72 realistic wrong ONNX files, each with its source, a healthy twin and an input that shows it.

A model wrote the entries without reading xrt's source or running a check on any of them. Do not change an entry
because of how xrt does on it: the first score stands for models that xrt has never seen. Write a new set instead.
"""
