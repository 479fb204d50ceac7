import numpy as np
import pytest
from PIL import Image

from xrt.core.cases import Port
from xrt.core.errors import UsageError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture
def picture(read, tmp_path):
    def run(shape, pixels=PIXELS, dtype="float32", saving=None, **more):
        Image.fromarray(pixels).save(tmp_path / "a.png", **(saving or {}))
        given = read("a.png", inputs=[Port("x", dtype, shape)], **more)
        return given.cases[0].feeds["x"], given.notes[0]

    return run


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((None, 6, 8, 3), PIXELS[None]),
        ((1, 3, 6, 8), PIXELS.transpose(2, 0, 1)[None]),
        ((None, None, None, 3), PIXELS[None]),
        ((6, 8, 3), PIXELS),
    ],
)
def test_pixels_arrive_in_the_layout_of_the_input(picture, shape, expected):
    array, note = picture(shape)

    np.testing.assert_array_equal(array, expected.astype(np.float32), strict=True)
    assert "not resized" in note and "left at 0 to 255" in note


def test_resizing_and_scaling_are_reported(picture):
    array, note = picture((None, 3, 4, 1), np.full((6, 8, 3), 255, np.uint8), ranges={"x": (-1, 1)})

    np.testing.assert_array_equal(array, np.ones((1, 3, 4, 1)))
    assert "converted to grey; resized from 8x6 to 4x3 (bilinear, no crop)" in note and "to -1 to 1" in note


def test_shape_sizes_an_image_where_the_model_does_not(picture):
    assert picture((None, None, None, 3), shapes={"x": (1, 5, 5, 3)})[0].shape == (1, 5, 5, 3)


def test_a_photo_is_turned_upright(picture):
    exif = Image.Exif()
    exif[0x0112] = 3

    array, note = picture((None, 6, 8, 3), dtype="uint8", saving={"exif": exif})

    np.testing.assert_array_equal(array[0], PIXELS[::-1, ::-1])
    assert "upright" in note


def test_sixteen_bits_are_not_clipped_silently(picture):
    with pytest.raises(UsageError, match="more than 8 bits"):
        picture((None, 6, 8, 1), np.full((6, 8), 40000, np.uint16))


def test_a_folder_of_images_is_one_batch_in_natural_order(read, tmp_path):
    (tmp_path / "photos").mkdir()
    for shade in (10, 9, 100):
        Image.new("RGB", (shade, 5), (shade,) * 3).save(tmp_path / f"photos/{shade}.png")

    (case,) = read("photos", inputs=[Port("x", "float32", (None, 4, 4, 3))]).cases

    assert case.feeds["x"][:, 0, 0, 0].tolist() == [9, 10, 100]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("suffix", ["png", "ppm"])
def test_deep_colour_is_not_reduced_silently(read, dtype, suffix):
    import tensorflow as tf

    top = np.iinfo(dtype).max
    pixels = np.full((2, 2, 3), top, dtype)
    data = tf.io.encode_png(pixels).numpy() if suffix == "png" else b"P6 2 2 %d\n" % top + pixels.tobytes()
    given = read(f"a.{suffix}", data, [Port("x", "uint8", (None, 2, 2, 3))])

    assert (given.cases[0].feeds["x"] == 255).all()
    assert ("reduced from 16 bits a channel to 8" in given.notes[0]) == (dtype == "uint16")
