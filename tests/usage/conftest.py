import numpy as np
import pytest

from tests.builders import saved_onnx

WEIGHTS = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)


def dense(path, last="Sigmoid"):
    text = f"g (float[N,3] x) => (float[N,2] y) {{ z = MatMul(x, w) \n y = {last}(z) }}"
    return saved_onnx(path, text, w=WEIGHTS)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A repository as the working folder, with a healthy model and one that has lost its sigmoid."""
    (tmp_path / ".git").mkdir()
    dense(tmp_path / "good.onnx")
    dense(tmp_path / "lost.onnx", "Identity")
    monkeypatch.chdir(tmp_path)
    return tmp_path
