"""One harness for the mendings of single ops: TensorFlow against the mended file and the unmended one.

On ordinary values the mended file is right. On special ones it is right wherever the unmended one is.
"""

import contextlib

import hypothesis
import hypothesis.strategies as st
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from tests.builders import saved_function
from tests.export.test_mendings import FUNCTIONS, SYMBOLIC
from xrt.core import targets
from xrt.core.errors import Stopped
from xrt.core.options import Options
from xrt.formats.onnx import exporting
from xrt.sources import forms
from xrt.sources.subject import TfModel
from xrt.workers.runner import Clock
from xrt.workers.session import Session, Status

OTHER_TYPES = {"float32": "float64", "int32": "int64"}
SPECIAL = {
    "f": [0.0, -0.0, 1.0, -1.0, 0.5, 30.0, -30.0, np.inf, -np.inf, np.nan],
    "i": [0, 1, -1, 127, -128],
    "u": [0, 255],
}
TOLERANCE = {"float16": 1e-2, "float32": 2e-4, "float64": 2e-4}


def cases():
    for number, (name, function, sample, *dynamic) in enumerate(FUNCTIONS + SYMBOLIC):
        for dtype in filter(None, (sample.dtype.name, OTHER_TYPES.get(sample.dtype.name))):
            yield pytest.param(
                function, sample.astype(dtype), dynamic[0] if dynamic else (0,), id=f"{name}-{number}-{dtype}"
            )


def right(got, wanted):
    """Element by element, for each output."""
    if got is None:
        return [np.zeros(array.shape, bool) for array in wanted]
    marks = []
    for ours, theirs in zip(got, wanted):
        limit = TOLERANCE.get(theirs.dtype.name, 0)
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1) if limit else 0
        same = ours.shape == theirs.shape
        marks.append(np.isclose(ours, theirs, limit, limit * size, True) if same else np.zeros(theirs.shape, bool))
    return marks


def runners(source, path, mend, stack):
    """A function of `x` for each runtime, and for onnxruntime with and without threads. It gives None for a refusal."""
    try:
        blocked = exporting.convert(source, path, mend=mend)["blockers"]
    except Stopped:
        blocked = True
    if blocked:
        return [lambda _: None] * 3
    names = [port.name for port in source.outputs]
    tract = stack.enter_context(exporting.open_file(source.session, path).runner(targets.parse_target("tract")))

    def ort(threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        return lambda x: onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(names, {"x": x})

    def refusing(run):
        def tried(x):
            with contextlib.suppress(Exception):
                return run(x)

        return tried

    return [*map(refusing, [ort(1), ort(4), lambda x: [*tract.once({"x": x}, names).values()]])]


@pytest.mark.parametrize(("function", "sample", "dynamic"), list(cases()))
def test_a_mending_is_right_and_never_worse_than_none(function, sample, dynamic, workers, tmp_path, request):
    def named(x):
        return {f"y{index:02}": y for index, y in enumerate(tf.nest.flatten(function(x)))}

    usual = request.node.callspec.id.endswith(("32", "16", "8"))
    try:
        named(tf.constant(sample))
    except (TypeError, ValueError, tf.errors.OpError):
        pytest.skip("TensorFlow has no such op for this type")
    shape = [None if axis in dynamic else size for axis, size in enumerate(sample.shape)]
    session = Session(Options(), workers, tmp_path, tmp_path, tmp_path, Status(lambda _: None), Clock(120))
    source = TfModel(
        session, forms.identify(saved_function(tmp_path / "m", named, x=(shape, sample.dtype.name)), False)
    )

    with contextlib.ExitStack() as stack:
        mended, plain = (runners(source, tmp_path / f"{mend}.onnx", mend, stack) for mend in (True, False))

        @hypothesis.settings(max_examples=10, phases=["generate"])
        @hypothesis.given(
            st.tuples(*[st.integers(0, 3)] * sample.ndim),
            st.integers(0, 2**16),
            st.sets(st.sampled_from(SPECIAL[sample.dtype.kind]), max_size=2),
        )
        def holds(more, seed, special):
            rng = np.random.default_rng(seed)
            x = rng.choice(
                sample.ravel(),
                [size + extra * (axis in dynamic) for axis, (size, extra) in enumerate(zip(sample.shape, more))],
            )
            for value in special:
                if np.isnan(value) and request.node.callspec.id.startswith(("saturation", "segments")):
                    continue  # these take a maximum, and what TensorFlow's makes of a NaN depends on the order
                x[rng.random(x.shape) < 0.05] = value
            try:
                wanted = [y.numpy() for y in named(tf.constant(x)).values()]
            except tf.errors.OpError:
                return
            for runtime, ours, theirs in zip(("ort", "ort with threads", "tract"), mended, plain):
                for index, (good, before) in enumerate(zip(right(ours(x), wanted), right(theirs(x), wanted))):
                    assert good.all() or ((not usual or special) and not (before & ~good).any()), (
                        runtime,
                        index,
                        special,
                    )

        holds()
