"""From an image file of any depth, transparency and shape to pixels."""

import io

import numpy as np
import pytest
from PIL import Image

from raypipe.data.images import ImageTransform, read_image_bytes
from raypipe.errors import ConfigError

RAMP = np.linspace(0, 255, 256).round().reshape(16, 16)


def pixels_of(image, file_format, size=16, resample=Image.Resampling.BILINEAR):
    """The first channel of the image's pixels, from 0 to 255, after it has been through a file."""
    cell = image
    if file_format:
        buffer = io.BytesIO()
        image.save(buffer, file_format)
        cell = buffer.getvalue()
    transform = ImageTransform(size, 1.0, resample, mean=(0, 0, 0), std=(1, 1, 1))
    return (transform.compute_pixels(read_image_bytes(cell, None, "here"), None)[0] * 255).round()


@pytest.mark.parametrize(
    ("dtype", "white", "file_format"),
    [
        (np.uint16, 65535, "PNG"),
        (np.uint16, 65535, "PPM"),
        (np.int32, 65535, "TIFF"),
        (np.int32, 255, "TIFF"),
        (np.float32, 1, "TIFF"),
        (np.float32, 255, "TIFF"),
        (np.float32, 1, None),
        (np.uint8, 255, "PPM"),
    ],
)
def test_a_ramp_stays_a_ramp_at_any_depth(dtype, white, file_format):
    image = Image.fromarray((RAMP * white / 255).astype(dtype))
    np.testing.assert_array_equal(pixels_of(image, file_format), RAMP)


def test_a_dark_16_bit_image_stays_dark():
    assert pixels_of(Image.fromarray(RAMP.astype(np.uint16)), "PPM").max() == 0


@pytest.mark.parametrize("values", [RAMP - 128, RAMP * 1e6, RAMP * np.nan], ids=["negative", "huge", "NaN"])
def test_values_of_an_unknown_range_are_refused(values):
    with pytest.raises(ConfigError, match="not from 0 to 1, 255 or 65535"):
        pixels_of(Image.fromarray(values.astype(np.float32)), "TIFF")


@pytest.mark.parametrize("shade", [0, 255])
@pytest.mark.parametrize(("mode", "file_format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF")])
def test_a_square_on_a_transparent_ground_is_visible(mode, file_format, shade):
    values = np.full((16, 16, 4), shade, np.uint8)
    values[..., 3] = 0
    values[4:12, 4:12, 3] = 255
    expected = np.where(values[..., 3], shade, 255 - shade)
    np.testing.assert_array_equal(pixels_of(Image.fromarray(values).convert(mode), file_format), expected)


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])
@pytest.mark.parametrize("shape", [(2, 30_000), (30_000, 2), (50, 1001), (3, 77)])
def test_a_long_image_gives_the_crop_of_the_resized_whole(shape, resample):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    width, height = (side * 8 // min(shape) for side in image.size)
    left, top = (width - 8) // 2, (height - 8) // 2
    expected = np.asarray(image.resize((width, height), resample))[top : top + 8, left : left + 8]
    np.testing.assert_allclose(pixels_of(image, "PNG", 8, resample), expected, atol=1)  # rounding to 8 bits


def test_a_long_image_is_never_resized_whole():
    buffer = io.BytesIO()
    Image.new("L", (30_000, 2), 51).save(buffer, "PNG")
    transform = ImageTransform(224, 1.0, Image.Resampling.BILINEAR, mean=(0,), std=(1,))
    blocks_before = Image.core.get_stats()["allocated_blocks"]
    for seed in range(3):
        np.testing.assert_allclose(transform.compute_pixels(buffer.getvalue(), np.random.default_rng(seed)), 0.2)
    # PIL allocates in blocks of 16 MiB, and the resized whole would take 59 of them each time.
    assert Image.core.get_stats()["allocated_blocks"] - blocks_before < 59
