import shutil
import sys

import pytest

from tests.plugins.build import build


@pytest.fixture(scope="session")
def fake_device(tmp_path_factory):
    """A plugin that adds the device FAKE:0, on which Relu is wrong."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    return build("fake_device", tmp_path_factory.mktemp("plugin"))
