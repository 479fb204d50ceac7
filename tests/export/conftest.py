import numpy as np
import pytest

from tests.builders import saved_function


@pytest.fixture
def both(check):
    """Check a model on these inputs with stock tf2onnx and with xrt's own export."""

    def run(model, inputs, **options):
        options = {"inputs": [inputs], "only_inputs": True, "on": ["ort", "tract"], "diagnosis_time": 0, **options}
        return check(model, stock=True, **options), check(model, **options)

    return run


@pytest.fixture
def saved(tmp_path):
    """Save a function of `x`, with these axes dynamic, that returns one tensor or a list."""

    def save(function, x, dynamic=(0,)):
        import tensorflow as tf

        shape = [None if axis in dynamic else size for axis, size in enumerate(x.shape)]

        def named(x):
            return {f"y{index}": y for index, y in enumerate(tf.nest.flatten(function(x)))}

        return saved_function(tmp_path / "model", named, x=(shape, x.dtype.name))

    return save


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)
