"""Tests of image decoding, preprocessing, and the selection of dataset-wide preprocessing defaults."""

import json
import re
import struct
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from tests.fixtures.image_sources import encode_image, write_files
from trainyard.data.images import preprocess
from trainyard.data.images.decoding import DecodedShape, read_image, read_image_shape, translate_decode_errors
from trainyard.data.images.preprocessing_defaults import select_shape
from trainyard.data.prepared_dataset import SPLITS
from trainyard.errors import InputError
from trainyard.schemas.results.prepare import Preprocessing
from trainyard.schemas.settings.prepare import PrepareSettings

NOISE = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
RAMP = np.arange(256).reshape(16, 16) / 255  # every 8-bit gray level, scaled to [0, 1]
FIT_MODES = ["crop", "pad", "stretch"]
ORIENTATION_TAG = 0x0112
PHOTOMETRIC_WHITE_IS_ZERO, PHOTOMETRIC_BLACK_IS_ZERO, PHOTOMETRIC_RGB = range(3)


def decode_and_preprocess(content, shape=None, fit="crop"):
    with translate_decode_errors("test image"):
        preprocessing = Preprocessing(**(shape or read_image_shape(content))._asdict(), fit=fit).model_dump()
        return preprocess.preprocess_image(read_image(content, preprocessing).image, preprocessing)


def encode_16_bit_png(values):
    """Encode a multi-channel HWC array. Pillow can write 16-bit PNG only in grayscale."""

    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def encode_tiff(values, photometric=PHOTOMETRIC_BLACK_IS_ZERO, deflate=False):
    """Encode a single-strip TIFF with the dtype and byte order of `values`."""
    height, width, channels = np.atleast_3d(values).shape
    byte_order = ">" if values.dtype.byteorder == ">" else "<"
    strip = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: photometric, 273: 200}
    tags |= {277: channels, 278: height, 279: len(strip), 339: "?uif".index(values.dtype.kind)}
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"MM" if byte_order == ">" else b"II") + struct.pack(f"{byte_order}HIH", 42, 8, len(tags))
    return (header + entries).ljust(200, b"\0") + strip


def quantize(intensity, max_value, dtype="<u2"):
    return (intensity * max_value).round().astype(dtype)


def expand_to_rgb(values):
    return np.dstack([values] * 3)


def encode_transparent_png(gray_level, alpha):
    """Encode a solid `gray_level` with a 16x16 `alpha` channel in [0, 1]."""
    return encode_image(np.dstack([np.full((16, 16, 3), gray_level, np.uint8), quantize(alpha, 255, "u1")]))


@pytest.fixture
def prepare_images(run_prepare, tmp_path):
    """Return a function that prepares encoded images and returns the stored pixels.

    The function also asserts that `load_picture` reproduces each stored image.
    """

    def prepare_images(*contents, **settings):
        files = {f"{'ab'[index % 2]}/{index}.png": content for index, content in enumerate(contents)}
        source = write_files(tmp_path / "source", files)
        dataset = run_prepare("folder", source, **settings)
        stored_names = [name for split in SPLITS for name in dataset.read_image_names(split)]
        images = dict(zip(stored_names, dataset.load_splits(*SPLITS)[0], strict=True))
        preprocessing = json.loads(dataset.metadata.preprocessing.model_dump_json())
        for name in files:
            assert np.array_equal(images[name], preprocess.load_picture(source / name, preprocessing))
        return [images[name] for name in files]

    return prepare_images


#: Each function encodes a 16x16 array of intensities in [0, 1].
ENCODERS = {
    "10-bit": lambda x: encode_image(quantize(x, 1023)),
    "12-bit": lambda x: encode_tiff(quantize(x, 4095, ">u2")),
    "16-bit": lambda x: encode_image(quantize(x, 65535)),
    "narrow-range": lambda x: encode_image(quantize(x, 510) + 30000),
    "int16": lambda x: encode_tiff(quantize(x, 4080, "<i2") - 1024),
    "int32": lambda x: encode_tiff(quantize(x, 10**6, "<i4")),
    "10-bit-rgb": lambda x: encode_16_bit_png(expand_to_rgb(quantize(x, 1023))),
    "12-bit-alpha": lambda x: encode_16_bit_png(np.dstack([quantize(x, 4095), np.full((16, 16), 65535)])),
    "12-bit-rgb-tiff": lambda x: encode_tiff(expand_to_rgb(quantize(x, 4095)), PHOTOMETRIC_RGB),
    "12-bit-rgb-tiff-deflate": lambda x: encode_tiff(expand_to_rgb(quantize(x, 4095)), PHOTOMETRIC_RGB, deflate=True),
    "12-bit-ppm": lambda x: b"P6 16 16 65535 " + expand_to_rgb(quantize(x, 4095)).astype(">u2").tobytes(),
    "10-bit-pgm": lambda x: b"P5 16 16 1023 " + quantize(x, 1023, ">u2").tobytes(),
    "float32-0-to-1": lambda x: encode_tiff(x.astype("<f4")),
    "float32-0-to-255": lambda x: encode_tiff((255 * x).astype("<f4")),
    "float32-zero-centered": lambda x: encode_tiff((6 * x - 3).astype("<f4")),
    "float32-small-magnitude": lambda x: encode_tiff((1e-6 * x).astype("<f4")),
    "float32-with-nan": lambda x: encode_tiff(np.where(x == 0, np.nan, x).astype("<f4")),
    "float64": encode_tiff,
    "float64-deflate": lambda x: encode_tiff(x, deflate=True),
    "white-is-zero-8-bit": lambda x: encode_tiff(quantize(1 - x, 255, "u1"), PHOTOMETRIC_WHITE_IS_ZERO),
    "white-is-zero-12-bit": lambda x: encode_tiff(quantize(1 - x, 4095), PHOTOMETRIC_WHITE_IS_ZERO),
    "white-is-zero-big-endian": lambda x: encode_tiff(quantize(1 - x, 65535, ">u2"), PHOTOMETRIC_WHITE_IS_ZERO),
    "white-is-zero-float32": lambda x: encode_tiff((1 - x).astype("<f4"), PHOTOMETRIC_WHITE_IS_ZERO),
    "white-on-transparent": lambda x: encode_transparent_png(255, x),
    "black-on-transparent": lambda x: encode_transparent_png(0, 1 - x),
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_all_images_share_one_intensity_scale(prepare_images, encoding):
    bright, dim = prepare_images(ENCODERS[encoding](RAMP), ENCODERS[encoding](RAMP / 2))
    np.testing.assert_allclose(bright[-1], 255 * RAMP, atol=1)
    np.testing.assert_allclose(dim[-1], 255 * RAMP / 2, atol=1)


@pytest.mark.parametrize("settings", [{}, {"image_size": "5,7"}, {"image_size": 8, "fit": "pad", "channels": 1}])
def test_mixed_format_dataset_matches_load_picture_and_keeps_contrast(prepare_images, settings):
    images = prepare_images(
        encode_image(Image.fromarray(NOISE).resize((600, 400)), "JPEG"),
        encode_image(NOISE[..., 0]),
        encode_image(quantize(RAMP, 4095)),
        encode_transparent_png(255, RAMP),
        encode_transparent_png(0, RAMP),
        **settings,
    )
    assert all(np.ptp(image) > 64 for image in images)


def test_preprocess_module_imports_only_pillow_and_numpy():
    imports = set(re.findall(r"^\s*(?:from|import) (\w+)", Path(preprocess.__file__).read_text(), re.MULTILINE))
    assert imports - sys.stdlib_module_names == {"PIL", "numpy"}


def test_float_rgb_tiff_is_reported_as_unsupported():
    with pytest.raises(InputError, match="floating-point RGB"):
        decode_and_preprocess(encode_tiff(expand_to_rgb(RAMP).astype("<f4"), PHOTOMETRIC_RGB))


def test_outlier_pixel_requires_explicit_pixel_range(prepare_images):
    with_outlier = quantize(RAMP, 1023)
    with_outlier[0, 0] = 65535
    contents = encode_image(with_outlier), encode_image(quantize(RAMP.T, 1023))
    with pytest.raises(InputError, match=r"almost blank\. Set pixel_range="):
        prepare_images(*contents)
    np.testing.assert_allclose(prepare_images(*contents, pixel_range="0,1023")[1][0], 255 * RAMP.T, atol=1)


@pytest.mark.parametrize(
    ("contents", "settings"),
    [
        ([encode_transparent_png(255, RAMP), encode_image(NOISE)], {"background": "white"}),
        ([encode_transparent_png(0, 0 * RAMP), encode_transparent_png(99, 0 * RAMP)], {}),
        ([encode_tiff(RAMP), encode_tiff(RAMP.T.copy())], {"pixel_range": "0,65535"}),
    ],
    ids=["white-on-white", "fully-transparent", "pixel-range-too-wide"],
)
def test_preprocessing_that_blanks_images_is_rejected(prepare_images, contents, settings):
    with pytest.raises(InputError, match="would be stored blank"):
        prepare_images(*contents, **settings)


@pytest.mark.parametrize("mode", ["1", "P", "L", "I;16", "F"])
@pytest.mark.parametrize("fit", FIT_MODES)
def test_downscaling_is_antialiased(mode, fit):
    checkerboard = np.indices((63, 63)).sum(0) % 2
    image = {"I;16": quantize(checkerboard, 65535), "F": checkerboard.astype("f4")}.get(mode)
    image = Image.fromarray(quantize(checkerboard, 255, "u1")).convert(mode) if image is None else image
    pixels = decode_and_preprocess(encode_image(image, "TIFF"), DecodedShape(1, 7, 7), fit)
    np.testing.assert_allclose(pixels, 128, atol=3)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP"]),
    st.sampled_from([0x8825, 0x8769, 0x011A, 0x0128, 0xA005]),
    st.binary(min_size=10, max_size=40),
)
@example("JPEG", 0x011A, b"\x03\0\0\0\0\x01\0\0\0\0")  # an XResolution tag that Pillow fails on when opening
def test_malformed_exif_tag_does_not_affect_orientation(image_format, tag, payload):
    exif = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<HHHII", 2, ORIENTATION_TAG, 3, 1, 6)
    exif += struct.pack("<HH", tag, payload[0] % 13) + payload[2:]
    expected = np.rot90(decode_and_preprocess(encode_image(NOISE, image_format)), -1, (1, 2))
    assert np.array_equal(decode_and_preprocess(encode_image(NOISE, image_format, exif=exif)), expected)


@pytest.mark.parametrize(
    ("image", "image_format", "expected_rgb"),
    [
        (Image.new("L", (4, 4), 77), "PNG", [77, 77, 77]),
        (Image.new("1", (4, 4), 1), "PNG", [255, 255, 255]),
        (Image.new("I;16", (4, 4), 100 * 257), "PNG", [100, 100, 100]),
        (Image.new("I;16B", (4, 4), 100 * 257), "TIFF", [100, 100, 100]),
        (Image.new("I;16", (4, 4), 100 * 257), "PPM", [100, 100, 100]),
        (Image.new("F", (4, 4), 0.2), "TIFF", [51, 51, 51]),
        (Image.new("RGBA", (4, 4), (10, 20, 30, 255)), "PNG", [10, 20, 30]),
        (Image.new("RGBA", (4, 4), (10, 20, 30, 0)), "PNG", [255, 255, 255]),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", [127, 127, 127]),
        (Image.new("RGB", (4, 4), (200, 0, 50)).quantize(), "GIF", [200, 0, 50]),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", [255, 0, 0]),
    ],
)
def test_pillow_modes_convert_to_expected_rgb(image, image_format, expected_rgb):
    pixels = decode_and_preprocess(encode_image(image, image_format), DecodedShape(3, 4, 4))
    np.testing.assert_allclose(pixels[:, 1, 1], expected_rgb, atol=1)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(image_format, orientation, rotation_count):
    expected = np.linspace(0, 250, 60).astype(np.uint8).reshape(6, 10, 1).repeat(3, 2)
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    content = encode_image(np.rot90(expected, rotation_count), image_format, exif=exif, lossless=True, quality=100)
    np.testing.assert_allclose(decode_and_preprocess(content), expected.transpose(2, 0, 1), atol=2)


def test_fit_modes_crop_pad_and_stretch_a_wide_image():
    center_stripe = np.zeros((8, 32), np.uint8)
    center_stripe[:, 8:24] = 200
    cropped, padded, stretched = (
        decode_and_preprocess(encode_image(center_stripe), DecodedShape(1, 8, 8), fit)[0] for fit in FIT_MODES
    )
    assert (cropped == 200).all()
    assert (padded[0, 4], padded[4, 4], padded[4, 0]) == (0, 200, 0)
    assert (stretched[0, 4], stretched[0, 0]) == (200, 0)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(FIT_MODES), st.sampled_from([1, 3]))
def test_any_source_size_is_resized_to_target_shape(height, width, fit, channels):
    content = encode_image(Image.new("RGB", (width, height), "white"))
    pixels = decode_and_preprocess(content, DecodedShape(channels, 5, 7), fit)
    assert pixels.shape == (channels, 5, 7)
    assert pixels.max() == 255


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP"]), st.data())
def test_corrupt_image_decodes_or_raises_input_error(image_format, data):
    content = bytearray(encode_image(NOISE, image_format))
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(InputError):
        assert decode_and_preprocess(bytes(content), DecodedShape(3, 4, 4)).shape == (3, 4, 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [9000, 20000])
def test_decompression_bomb_is_rejected_from_header(size):
    with pytest.raises(InputError, match="limit of 80,000,000 pixels"):
        decode_and_preprocess(f"P5 {size} {size} 255 ".encode())


@pytest.mark.parametrize(
    ("source_shapes", "overrides", "expected"),
    [
        ([(1, 28, 20), (1, 28, 20)], {}, (1, 28, 20)),
        ([(1, 40, 90), (3, 50, 50), (1, 900, 700)], {}, (3, 50, 50)),
        ([(3, 3024, 4032)], {}, (3, 256, 256)),
        ([(3, 30, 30)], {"image_size": "8,12", "channels": "1"}, (1, 8, 12)),
    ],
    ids=["common-size", "median-size", "capped-size", "explicit-settings"],
)
def test_stored_shape_is_derived_from_source_shapes_and_settings(source_shapes, overrides, expected):
    settings = PrepareSettings.parse({"dataset": "folder", "source": "unused", **overrides})
    assert select_shape(np.array(source_shapes), settings, []) == DecodedShape(*expected)


@pytest.mark.parametrize(
    ("source_sizes", "earlier_size", "expected"),
    [
        ([(12, 12)] + [(13, 13)] * 99, (12, 12), (12, 12)),
        ([(32, 32)] * 20 + [(900, 900)] * 80, (32, 32), (32, 32)),
        ([(32, 200)] * 99 + [(40, 40)], (32, 200), (32, 200)),
        ([(400, 400)] * 99 + [(300, 500)], (400, 400), (400, 400)),
        ([(3024, 4032), (4032, 3024)], (256, 256), (256, 256)),
        ([(32, 32)] * 2 + [(900, 900)] * 98, (32, 32), (256, 256)),
        ([(30, 40), (40, 30)], (256, 256), (30, 30)),
        ([(32, 40), (40, 32)], (32, 200), (32, 32)),
        ([(32, 32)], (28, 28), (32, 32)),
    ],
)
def test_earlier_size_is_kept_only_while_it_suits_the_images(source_sizes, earlier_size, expected):
    settings = PrepareSettings.parse({"dataset": "folder", "source": "unused"})
    assert select_shape(np.array([(3, *size) for size in source_sizes]), settings, [earlier_size])[1:] == expected
