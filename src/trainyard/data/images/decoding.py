"""Decode untrusted images under size limits, and compute their content digests and pixel statistics."""

import math
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageStat

from trainyard.data.images.preprocess import FORMATS, HighBitDepthImage, decode_image, get_exif_transpose, open_image
from trainyard.data.source import compute_digest64
from trainyard.errors import InputError

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 256 * 2**20

_SUPPORTED_EXTENSIONS = "jpe?g|jpe|jfif|mpo|a?png|webp|bmp|dib|gif|tiff?|p[pgbnf]m|avif"
#: These count as images, so that they are reported as unreadable instead of being silently ignored.
_UNSUPPORTED_EXTENSIONS = "heic|heif|jp2|j2k|jxl|dcm|dicom|exr|tga"
#: Matches an image file name, with an optional URL suffix such as `?w=640`. Group 1 is the stem.
IMAGE_NAME_PATTERN = re.compile(
    rf"(.*)\.(?:{_SUPPORTED_EXTENSIONS}|{_UNSUPPORTED_EXTENSIONS})(?:[?_~!:][^./]*)?", re.IGNORECASE | re.DOTALL
)

_AXIS_SWAPPING_TRANSPOSES = (
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
)
_MAX_SMALL_JPEG_PIXELS = 256 * 256
_JPEG_START_OF_SCAN = 0xDA
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_PERCENTILE_SAMPLE_SIZE = 2**16


class _UnsupportedTiffError(Exception):
    """The file has a TIFF signature, but Pillow cannot open it."""


class DecodedShape(NamedTuple):
    channels: int
    height: int
    width: int


class PixelStatistics(NamedTuple):
    """The distribution of the finite values of a `HighBitDepthImage`."""

    is_float: bool
    minimum: float
    maximum: float
    percentile_1: float
    percentile_99: float


class DecodedImage(NamedTuple):
    """A decoded image, with the measurements that determine the dataset's preprocessing.

    Attributes:
        image: The oriented image, before scaling and resizing.
        source_digest: A digest that is independent of the settings, file name, metadata and lossless file format.
        statistics: `None` for an 8-bit image, and for an image without finite values.
        foreground_intensity: The mean gray level of the visible pixels. NaN if the image is fully transparent, and
            `None` if it is fully opaque.
    """

    image: Image.Image | HighBitDepthImage
    source_digest: int
    statistics: PixelStatistics | None
    foreground_intensity: float | None


@contextmanager
def translate_decode_errors(origin: object) -> Iterator[None]:
    """Convert any exception from decoding an image into an `InputError` that names `origin`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise InputError(f"{origin} exceeds the limit of {MAX_PIXELS:,} pixels") from None
    except _UnsupportedTiffError:
        raise InputError(
            f"{origin} is corrupt, or is a TIFF variant that Pillow does not support, such as floating-point RGB"
        ) from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{origin} is corrupt, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # a corrupt file can raise any exception
        raise InputError(f"{origin} is a corrupt image: {error}") from None


def is_image(stream: BinaryIO) -> bool:
    """Return whether `stream` starts with the header of a supported image format."""
    try:
        Image.open(stream, formats=FORMATS)
    except Exception:  # an arbitrary file can raise any exception
        return False
    return True


def read_image_shape(content: bytes | np.ndarray) -> DecodedShape:
    """Return the shape of an encoded image or HWC array after EXIF orientation, without decoding the pixels."""
    if isinstance(content, np.ndarray):
        return DecodedShape(1 if content.shape[2] < 3 else 3, *content.shape[:2])
    image = _open_with_pixel_limit(content)
    # Check `info` first, because `getexif` decodes a whole PNG to search for a trailing EXIF chunk.
    has_swapped_axes = "exif" in image.info and get_exif_transpose(image) in _AXIS_SWAPPING_TRANSPOSES
    return DecodedShape(count_channels(image), *(image.size if has_swapped_axes else image.size[::-1]))


def count_channels(image: Image.Image | HighBitDepthImage) -> int:
    """Return 1 for a grayscale image and 3 for a color image. Alpha does not count."""
    if isinstance(image, HighBitDepthImage):
        return image.values.shape[2]
    return 1 if image.mode[0] in "1LIF" and image.mode != "LAB" else 3


def read_image(content: bytes | np.ndarray, preprocessing: Mapping[str, Any]) -> DecodedImage:
    """Decode and measure an encoded image or HWC array. Call this inside `translate_decode_errors`."""
    if isinstance(content, np.ndarray):
        image = _convert_array_to_image(content)
        digest = _compute_pixel_digest(image)
    else:
        image, digest = _decode_with_digest(content, preprocessing)
    statistics = _compute_pixel_statistics(image) if isinstance(image, HighBitDepthImage) else None
    return DecodedImage(image, digest, statistics, _compute_foreground_intensity(image))


def _open_with_pixel_limit(content: bytes) -> ImageFile.ImageFile:
    try:
        image = open_image(content)
    except Image.UnidentifiedImageError:
        if content.startswith((b"II*\0", b"MM\0*")):
            raise _UnsupportedTiffError from None
        raise
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _decode_with_digest(
    content: bytes, preprocessing: Mapping[str, Any]
) -> tuple[Image.Image | HighBitDepthImage, int]:
    """Return the decoded image and its source digest.

    A large JPEG may never be decoded at full resolution, so its digest covers the compressed scan data instead.
    """
    image_file = _open_with_pixel_limit(content)
    full_size = image_file.size
    image = decode_image(image_file, content, preprocessing)
    if isinstance(image, Image.Image) and image.getcolors(1):  # a solid color has the same digest at every size
        return image, _compute_pixel_digest(image.crop((0, 0, 1, 1)))
    is_jpeg = image_file.format in ("JPEG", "MPO")
    if is_jpeg and math.prod(full_size) > _MAX_SMALL_JPEG_PIXELS:
        return image, compute_digest64(_extract_jpeg_scan_data(content))
    if is_jpeg and image_file.size != full_size:
        full_image = decode_image(open_image(content), content, {**preprocessing, "height": max(full_size)})
        return image, _compute_pixel_digest(full_image)
    return image, _compute_pixel_digest(image)


def _extract_jpeg_scan_data(jpeg: bytes) -> memoryview:
    """Return the bytes from the first SOS marker to the EOI marker, which excludes metadata and thumbnails."""
    offset = 2
    while (offset := jpeg.index(b"\xff", offset)) and jpeg[offset + 1] != _JPEG_START_OF_SCAN:
        is_padding = jpeg[offset + 1] in (0x00, 0xFF)
        offset += 1 if is_padding else 2 + struct.unpack_from(">H", jpeg, offset + 2)[0]
    end = jpeg.find(_JPEG_END_OF_IMAGE, offset)
    return memoryview(jpeg)[offset : end if end > 0 else None]


def _compute_pixel_digest(image: Image.Image | HighBitDepthImage) -> int:
    if isinstance(image, HighBitDepthImage):
        alpha = b"" if image.alpha is None else image.alpha.tobytes()
        return compute_digest64(str(image.values.shape).encode(), image.values.astype("<f4").tobytes(), alpha)
    if image.has_transparency_data:
        image = image.convert("RGBA")
    if image.mode != "RGB" and (image.mode != "RGBA" or image.getchannel("A").getextrema() == (255, 255)):
        image = image.convert("RGB")
    return compute_digest64(str(image.size).encode(), image.tobytes())


def _convert_array_to_image(values: np.ndarray) -> Image.Image | HighBitDepthImage:
    if values.dtype == np.uint8:
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if values.shape[2] not in (1, 3):
        raise ValueError(f"raw {values.dtype} pixels must have 1 or 3 channels, not {values.shape[2]}")
    return HighBitDepthImage(values)


def _compute_pixel_statistics(image: HighBitDepthImage) -> PixelStatistics | None:
    values = image.values.ravel()
    is_float = values.dtype.kind == "f"
    if is_float and not len(values := values[np.isfinite(values)]):
        return None
    sample = np.sort(values[:: len(values) // _PERCENTILE_SAMPLE_SIZE | 1])
    tail_length = len(sample) // 100 + (len(sample) > 16)
    return PixelStatistics(
        is_float, float(values.min()), float(values.max()), float(sample[tail_length]), float(sample[-1 - tail_length])
    )


def _compute_foreground_intensity(image: Image.Image | HighBitDepthImage) -> float | None:
    if isinstance(image, HighBitDepthImage):
        if image.alpha is None or image.alpha.min() == 255:
            return None
        return float(image.values[image.alpha > 0].mean()) / 257 if image.alpha.any() else math.nan
    if not image.has_transparency_data:
        return None
    luminance, alpha = image.convert("RGBA").convert("LA").split()
    min_alpha, max_alpha = alpha.getextrema()
    if min_alpha == 255:
        return None
    return ImageStat.Stat(luminance, alpha).mean[0] if max_alpha else math.nan
