import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from strop.graph import InputError, Quantization
from strop.runtime import TensorInfo
from strop.tools.images import ImageReader, Preprocessing

PIXELS = np.arange(2 * 5 * 3, dtype=np.uint8).reshape(2, 5, 3) * 8


def spec(shape, dtype=np.uint8, quantization=None):
    return TensorInfo("x", tuple(shape), np.dtype(dtype), quantization)


@pytest.fixture
def read(tmp_path):
    def read(picture, tensor, metadata=None, save=None, **preprocessing):
        picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
        picture.save(tmp_path / "picture.png", **save or {})
        array = ImageReader(tensor, Preprocessing(**preprocessing), metadata).read(tmp_path / "picture.png")
        assert array.dtype == tensor.dtype and array.flags.c_contiguous
        return array

    return read


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 2, 5, 3), PIXELS[None]),
        (("n", 3, "h", "w"), PIXELS.transpose(2, 0, 1)[None]),
        (("n", "h", "w", 3), PIXELS[None]),
        ((2, 5, 3), PIXELS),
        ((3, 2, 5), PIXELS.transpose(2, 0, 1)),
        ((2, 2, 5, 3), np.stack([PIXELS] * 2)),
    ],
)
def test_layout_is_told_from_the_shape(read, shape, expected):
    np.testing.assert_array_equal(read(PIXELS, spec(shape)), expected, strict=True)


@pytest.mark.parametrize("shape", [(1, 25), (1, 5, 5), (5, 5), (1, 5, 5, 1), (1, 1, 5, 5)])
def test_grey_inputs_of_every_rank(read, shape):
    grey = np.arange(25, dtype=np.uint8).reshape(5, 5)
    np.testing.assert_array_equal(read(np.dstack([grey] * 3), spec(shape)), grey.reshape(shape), strict=True)


def test_layout_settles_an_ambiguous_shape(read):
    square = np.arange(27, dtype=np.uint8).reshape(3, 3, 3)
    np.testing.assert_array_equal(read(square, spec((1, 3, 3, 3)), layout="nchw")[0], square.transpose(2, 0, 1))


def test_exif_orientation_is_applied(read):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = read(np.rot90(PIXELS).copy(), spec((1, "h", "w", 3)), save={"exif": exif})
    np.testing.assert_array_equal(upright[0], PIXELS)


def test_grey_palette_and_16_bit_pictures_read_like_rgb(read):
    grey = PIXELS[..., 0].copy()
    for picture in (grey, Image.fromarray(grey).convert("P"), grey.astype(np.uint16) * 257):
        np.testing.assert_array_equal(read(picture, spec((2, 5, 3))), np.dstack([grey] * 3))


def test_transparency_shows_white_unless_the_model_takes_alpha(read):
    rgba = np.array([[[0, 0, 0, 0], [10, 20, 30, 255]]], np.uint8)
    assert read(rgba, spec((1, 1, 2, 3))).tolist() == [[[[255, 255, 255], [10, 20, 30]]]]
    np.testing.assert_array_equal(read(rgba, spec((1, 1, 2, 4)))[0], rgba)
    palette = Image.new("P", (2, 1))
    assert (read(palette, spec((1, 1, 2, 3)), save={"transparency": 0}) == 255).all()


def test_crop_keeps_the_centre_and_pad_adds_borders(read):
    stripes = np.repeat(np.array([[10, 10, 20, 20, 30, 30]], np.uint8), 2, axis=0)
    assert read(stripes, spec((2, 2)), fit="crop").tolist() == [[20, 20]] * 2
    np.testing.assert_array_equal(read(stripes, spec((6, 6)), fit="pad"), np.pad(stripes, [(2, 2), (0, 0)]))
    assert ImageReader(spec((2, 2)), Preprocessing(fit="crop")).window((6, 2)) == (2, 0, 4, 2)
    assert ImageReader(spec((6, 6)), Preprocessing(fit="pad")).window((6, 2)) == (0, -2, 6, 4)


def test_a_free_width_follows_the_proportions(read):
    assert read(PIXELS, spec((1, 3, 8, "w"))).shape == (1, 3, 8, 20)
    assert read(PIXELS, spec((1, 3, "h", "w")), size=(7, 9)).shape == (1, 3, 7, 9)


def test_given_normalization_beats_metadata_which_beats_the_guess(read):
    tensor, metadata = spec((2, 5, 3), np.float32), {"mean": [10], "std": [2]}
    np.testing.assert_allclose(read(PIXELS, tensor), PIXELS / 127.5 - 1, atol=1e-6)
    np.testing.assert_allclose(read(PIXELS, tensor, metadata), PIXELS / 2 - 5)
    np.testing.assert_allclose(read(PIXELS, tensor, metadata, mean=[1, 2, 3], bgr=True), PIXELS[..., ::-1] - [1, 2, 3])
    assert "assumed" in str(ImageReader(tensor)) and "from the model" in str(ImageReader(tensor, None, metadata))


def test_quantized_inputs(read):
    tensor = spec((2, 5, 3), np.int8, Quantization(0.5, -100))
    np.testing.assert_array_equal(read(PIXELS, tensor), PIXELS.astype(int) - 128)
    np.testing.assert_array_equal(read(PIXELS, tensor, normalize="none"), np.minimum(PIXELS.astype(int) * 2 - 100, 127))


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(["resize", "crop", "pad"]))
def test_any_picture_fits(tmp_path_factory, width, height, fit):
    path = tmp_path_factory.getbasetemp() / "any.png"
    Image.new("RGB", (width, height), "white").save(path)
    array = ImageReader(spec((1, 7, 5, 3)), Preprocessing(fit=fit)).read(path)
    assert array.shape == (1, 7, 5, 3) and array.max() == 255


@pytest.mark.parametrize(
    ("shape", "preprocessing", "message"),
    [
        ((1, 640), {}, "does not take a picture"),
        ((1, 8, 8, 3), {"layout": "nchw"}, "as nchw"),
        ((1, 8, 8, 3), {"size": (4, 4)}, "fixed size"),
        ((1, 8, 8, 3), {"mean": [1, 2]}, "one finite value, or 3"),
        ((1, 8, 8, 3), {"std": [0]}, "must not be 0"),
        ((1, 8, 8, 3), {"fit": "squash"}, "resize, crop, pad"),
    ],
)
def test_impossible_requests_are_named(shape, preprocessing, message):
    with pytest.raises(InputError, match=message):
        ImageReader(spec(shape), Preprocessing(**preprocessing))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".gif", ".bmp", ".tiff", ".webp"])
def test_a_cut_off_picture_is_an_input_error(tmp_path, suffix):
    path = tmp_path / f"cut{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match="cannot read"):
        ImageReader(spec((1, 8, 8, 3))).read(path)
