"""Accounting on small graphs, with onnxruntime in this process so that a case takes milliseconds."""

import functools
import itertools

import numpy as np
import onnxruntime
import pytest

from tests.builders import saved_onnx
from xrt.formats.onnx.model import OnnxModel, parse
from xrt.judge.accounting.account import account
from xrt.judge.accounting.links import Link
from xrt.judge.accounting.probes import Interface

RNG = np.random.default_rng(0)
WEIGHTS = {
    "table": RNG.standard_normal((100, 4), np.float32),
    "w": RNG.standard_normal((4, 4), np.float32),
    "kernel": RNG.standard_normal((4, 2, 3), np.float32),
    "bias": RNG.standard_normal(4, np.float32),
}
PORTS = {"x": "float[N,4] x", "ids": "int64[N,T] ids", "wave": "float[N,2,T] wave", "word": "string[N] word"}


@functools.lru_cache(maxsize=16)
def _session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.path, options, providers=["CPUExecutionProvider"])


def _run(model, feeds, fetches):
    try:
        return dict(zip(fetches, _session(model).run(fetches, {p.name: feeds[p.name] for p in model.inputs})))
    except Exception:  # onnxruntime's errors share no other base class
        return None


def engine(model, trials, fetches, carry=None):
    return [_run(model, feeds, list(fetches)) for feeds in trials]


def graph_file(path, body, opset=18, **weights):
    """`body` reads some of `PORTS`, `WEIGHTS` and `weights`, and makes `y`."""
    words = set("".join(c if c.isalnum() else " " for c in body).split())
    inputs = ", ".join(text for name, text in PORTS.items() if name in words)
    used = {name: value for name, value in {**WEIGHTS, **weights}.items() if name in words}
    return saved_onnx(path, f"g ({inputs}) => (float[] y) {{ {body} }}", opset, **used)


def _example(ports, rows, length):
    shapes = {p.name: [size or (length if axis else rows) for axis, size in enumerate(p.shape)] for p in ports}
    rng = np.random.default_rng(rows)
    return {
        p.name: rng.integers(1, 20, shapes[p.name]) if p.dtype == "int64" else rng.standard_normal(shapes[p.name], "f")
        for p in ports
    }


@pytest.fixture
def hold(tmp_path):
    """Account for the second file against the first. Each is a path or the body of a graph."""
    numbers = itertools.count()

    def load(given, weights):
        folder = tmp_path / f"model{next(numbers)}"
        path = graph_file(folder.with_suffix(".onnx"), given, **weights) if isinstance(given, str) else given
        return OnnxModel.lighten(parse(path), path.parent, folder)

    def run(ours, theirs, limits=None, accepts=lambda calls: True, runs=engine, **weights):
        source, file = load(ours, weights), load(theirs, weights)
        inputs, outputs = (
            [Link(a.name, b.name) for a, b in zip(*ports)]
            for ports in ((source.inputs, file.inputs), (source.outputs, file.outputs))
        )
        examples = [_example(source.inputs, *sizes) for sizes in ((4, 16), (1, 8), (3, 12))]
        tests_nan = any(node.op == "IsNaN" for node in source.graph.nodes)
        return account(source, file, Interface(inputs, outputs, examples, (), limits or {}, tests_nan), runs, accepts)

    return run
