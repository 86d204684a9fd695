"""Convert an image file to a model's input pixels with `load_picture(file, preprocessing)`.

`trainyard prepare` stores the output of this code, and each export includes a verbatim copy of this file, so the
file must import only the standard library, Pillow and NumPy.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

#: An allowlist, because some of Pillow's other decoders run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")

_EXIF_SIGNATURE = b"Exif\0\0"
_MASKED_EXIF_SIGNATURE = b"Mask\0\0"
_ORIENTATION_TAG = 0x0112
_PHOTOMETRIC_TAG = 0x0106
_WHITE_IS_ZERO = 0
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow can unpack two TIFF variants that it does not register: float64, and big-endian 16-bit WhiteIsZero.
TiffImagePlugin.OPEN_INFO.setdefault((b"II", 1, (3,), 1, (64,), ()), ("F", "F;64F"))
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


class HighBitDepthImage(NamedTuple):
    """An image with more than 8 bits per channel, whose values have not been scaled to 0-255."""

    values: np.ndarray  # (height, width, 1 or 3)
    white_is_zero: bool = False
    alpha: np.ndarray | None = None  # uint8, (height, width)


def load_picture(file: str | Path | bytes, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """Decode and preprocess one image exactly as `trainyard prepare` does.

    Args:
        file: The path or the content of an image file.
        preprocessing: The parsed content of `preprocessing.json`.

    Returns:
        A uint8 array of shape `(channels, height, width)`. Divide by 255 to get the model's input.
    """
    content = file if isinstance(file, bytes) else Path(file).read_bytes()
    return preprocess_image(decode_image(open_image(content), content, preprocessing), preprocessing)


def open_image(content: bytes) -> ImageFile.ImageFile:
    """Parse the header of an image in one of `FORMATS`, without decoding the pixels."""
    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.UnidentifiedImageError:
        if not content.startswith(b"\xff\xd8") or _EXIF_SIGNATURE not in content:
            raise
    # Pillow reads a JPEG's EXIF resolution while opening the file, and rejects the file if that tag has no value.
    # Open the file with the EXIF signature masked, and then restore the segment, which has the orientation.
    image = Image.open(io.BytesIO(content.replace(_EXIF_SIGNATURE, _MASKED_EXIF_SIGNATURE, 1)), formats=["JPEG"])
    for _, segment in getattr(image, "applist", []):
        if segment.startswith(_MASKED_EXIF_SIGNATURE):
            image.info["exif"] = _EXIF_SIGNATURE + segment.removeprefix(_MASKED_EXIF_SIGNATURE)
    return image


def get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose that the EXIF orientation requires, or `None`. Pillow itself orients TIFF images."""
    if image.format == "TIFF":
        return None
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # corrupt metadata can raise any exception, and does not affect the pixels
        return None


def decode_image(
    image: ImageFile.ImageFile, content: bytes, preprocessing: Mapping[str, Any]
) -> Image.Image | HighBitDepthImage:
    """Decode `image`, which was opened from `content`, and apply its EXIF orientation.

    A JPEG that is much larger than the target size is decoded at a reduced scale, which is far faster.
    """
    if _is_16_bit_color(image):
        values = _decode_16_bit_color(image, content)
        channel_count = 3 if values.shape[2] > 2 else 1
        alpha = (values[..., channel_count] >> 8).astype(np.uint8) if values.shape[2] > channel_count else None
        return HighBitDepthImage(values[..., :channel_count], alpha=alpha)
    white_is_zero = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO
    draft_size = preprocessing["jpeg_margin"] * max(preprocessing["height"], preprocessing["width"])
    image.draft(None, (draft_size, draft_size))
    oriented = _load_oriented(image)
    if image.mode[0] in "IF":
        # Pillow inverts WhiteIsZero images only up to 8 bits.
        return HighBitDepthImage(np.atleast_3d(np.asarray(oriented)), white_is_zero)
    return oriented


def preprocess_image(image: Image.Image | HighBitDepthImage, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """Scale `image` to 8 bits, composite it onto the background and resize it. Return a uint8 CHW array."""
    if isinstance(image, HighBitDepthImage):
        range_key = "float_range" if image.values.dtype.kind == "f" else "integer_range"
        image = _scale_to_8_bits(image, *preprocessing[range_key])
    if image.has_transparency_data:  # the color of a transparent pixel is arbitrary
        background = Image.new("RGBA", image.size, (preprocessing["background"],) * 3)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    mode = "L" if preprocessing["channels"] == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    size = preprocessing["width"], preprocessing["height"]
    if image.size != size:
        resize = {"crop": ImageOps.fit, "pad": _resize_and_pad, "stretch": Image.Image.resize}[preprocessing["fit"]]
        image = resize(image, size, Image.Resampling[preprocessing["resampling"].upper()])  # type: ignore[operator]
    planes = bytearray().join(image.tobytes("raw", band) for band in mode)  # faster than transposing an HWC array
    return np.frombuffer(planes, np.uint8).reshape(len(mode), *size[::-1])


def _load_oriented(image: Image.Image) -> Image.Image:
    image.load()
    transpose = get_exif_transpose(image)
    return image if transpose is None else image.transpose(transpose)


def _get_raw_mode(tile: Any) -> str:
    """Return Pillow's name for the pixel encoding of `tile`, such as `RGB;16B`."""
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return False
    tile: Any = image.tile[0]
    return tile.args[-1] > 255 if tile.codec_name == "ppm" else _get_raw_mode(tile).endswith((";16B", ";16L", ";16N"))


def _decode_16_bit_color(image: ImageFile.ImageFile, content: bytes) -> np.ndarray:
    """Return a uint16 HWC array.

    Pillow keeps only the high byte of each value. A second decode with the opposite byte order yields the low byte.
    """
    first_tile: Any = image.tile[0]
    if first_tile.codec_name == "ppm":
        values = np.frombuffer(content, ">u2", 3 * image.height * image.width, first_tile.offset)
        return (values * (65535 / first_tile.args[-1])).round().astype(np.uint16).reshape(image.height, -1, 3)

    def decode_as(raw_mode: str) -> np.ndarray:
        reopened = open_image(content)
        reopened.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in reopened.tile
        ]
        return np.asarray(_load_oriented(reopened), np.uint16)

    raw_mode = _get_raw_mode(first_tile)
    if raw_mode == "LA;16B":
        byte_planes = decode_as("RGBA")
        return byte_planes[..., ::2] << 8 | byte_planes[..., 1::2]
    swapped_raw_mode = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
    return decode_as(raw_mode) << 8 | decode_as(swapped_raw_mode)


def _scale_to_8_bits(image: HighBitDepthImage, low: float, high: float) -> Image.Image:
    """Map `low` to 0 and `high` to 255, clipping values outside that range."""
    normalized = np.nan_to_num(((image.values.astype(np.float64) - low) / (high - low)).clip(0, 1))
    pixels = (255 * (1 - normalized if image.white_is_zero else normalized)).round().astype(np.uint8)
    if image.alpha is not None:
        pixels = np.dstack([pixels, image.alpha])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _resize_and_pad(image: Image.Image, size: tuple[int, int], method: Image.Resampling) -> Image.Image:
    # `ImageOps.pad` fails on extreme aspect ratios, because it rounds the shorter dimension to zero.
    scale = min(size[0] / image.width, size[1] / image.height)
    resized = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), method)
    padded = Image.new(image.mode, size)
    padded.paste(resized, ((size[0] - resized.width) // 2, (size[1] - resized.height) // 2))
    return padded
