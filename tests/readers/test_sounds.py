import wave

import numpy as np
import pytest

from xrt.core.cases import Port
from xrt.core.errors import UsageError

SAMPLES = np.random.default_rng(0).integers(-(2**15), 2**15, (10, 2)).astype("<i2")
STEREO = (SAMPLES / 2**15).astype(np.float32)
MONO = STEREO.mean(1)


@pytest.fixture
def recorded(read, tmp_path):
    with wave.open(str(tmp_path / "a.WAV"), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(SAMPLES.tobytes())
    return lambda shape, dtype="float32", name="a.WAV": read(name, inputs=[Port("x", dtype, shape)])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((None,), MONO),
        ((None, None), MONO[None]),
        ((None, 2), STEREO),
        ((1, None, 1), MONO[None, :, None]),
        ((None, 2, None), STEREO.T[None]),
        ((None, 4), np.pad(MONO, (0, 2)).reshape(3, 4)),
    ],
)
def test_samples_arrive_in_the_layout_of_the_input(recorded, shape, expected):
    given = recorded(shape)

    np.testing.assert_array_equal(given.cases[0].feeds["x"], expected, strict=True)
    assert "10 samples at 8000 Hz" in given.notes[0]


def test_an_int16_input_gets_the_stored_values(recorded):
    np.testing.assert_array_equal(recorded((None, 2), "int16").cases[0].feeds["x"], SAMPLES, strict=True)


def test_a_string_input_still_gets_the_bytes(recorded, tmp_path):
    assert recorded((None,), "string").cases[0].feeds["x"].tolist() == [(tmp_path / "a.WAV").read_bytes()]


def test_features_and_damage_are_refused_with_the_cause(recorded, tmp_path):
    (tmp_path / "b.wav").write_bytes(b"RIFF and nothing more")

    with pytest.raises(UsageError, match="no float or int16 waveform"):
        recorded((None, 49, 10))
    with pytest.raises(UsageError, match="is damaged"):
        recorded((None, None), name="b.wav")


def test_a_recording_beside_its_features_is_skipped(recorded, tmp_path):
    np.save(tmp_path / "features.npy", np.ones((1, 49, 10), np.float32))

    given = recorded((None, 49, 10), name=".")

    assert len(given.cases) == 1 and "skipped a.WAV" in given.notes[0]
