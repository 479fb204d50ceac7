import pytest

from xrt.core.cases import Port
from xrt.readers import files

X, Y = Port("x", "float32", (None, 3)), Port("y", "float32", (None, 2))


@pytest.fixture
def read(tmp_path):
    """Read a path, or first write `content` to a file of that name."""

    def run(name, content=None, inputs=(X,), outputs=(Y,), fixed=None, **more):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return files.read([tmp_path / name], inputs, outputs, fixed or {}, **more)

    return run
