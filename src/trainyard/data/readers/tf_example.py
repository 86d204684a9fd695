"""Parse TFRecord framing and `tf.train.Example` messages without TensorFlow, and extract images and labels.

Throughout this module, `origin` identifies the record in error messages.
"""

import io
import math
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, get_args

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from trainyard.data.images.decoding import MAX_PIXELS
from trainyard.data.labels.tabular import normalize_integer, select_record_key
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import PrepareSettings, RawType

MAX_RECORD_BYTES = 256 * 2**20
_RECORD_HEADER = struct.Struct("<QI")  # the payload length and its checksum
_RECORD_FOOTER = struct.Struct("<I")  # the payload checksum

# The subset of tensorflow/core/example/example.proto and TensorProto that image datasets use.
# The wire format encodes a map as a repeated entry message.
_SCHEMA = """
name: "example.proto"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "integers" number: 3 type_name: "Integers" }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES }
  field { name: "value" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Axis" field { name: "size" number: 1 type: TYPE_INT64 } }
message_type { name: "Shape" field { name: "axes" number: 2 label: LABEL_REPEATED type_name: "Axis" } }
message_type {
  name: "Tensor"
  field { name: "type" number: 1 type: TYPE_INT32 }
  field { name: "shape" number: 2 type_name: "Shape" }
  field { name: "content" number: 4 type: TYPE_BYTES }
}
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))
_Tensor: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Tensor"))
_DTYPE_BY_TENSOR_TYPE = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 9: "<i8", 17: "<u2", 19: "<f2"}

_DIMENSION_KEYS = (("height", "rows", "h"), ("width", "cols", "columns", "w"), ("depth", "channels", "channel", "c"))
#: Matches the keys of features that are neither the image nor the label.
_METADATA_KEY_PATTERN = re.compile(
    r"height|width|depth|channel|rows|cols|shape|type|format|name|^id$|/id$|key|colou?rspace|sha"
)
_IMAGE_SIGNATURE_PATTERN = re.compile(
    rb"\x89PNG\r\n\x1a\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|\xff\xd8\xff[\xe0-\xef\xdb]", re.DOTALL
)

#: The features of one example, by key. Each value is a list of bytes, integers or floats.
Features = dict[str, list[Any]]


class CorruptRecordError(InputError):
    """A record's payload is corrupt, but its framing is intact, so the next record can still be read."""


def compute_masked_crc32c(content: bytes) -> int:
    """Return the checksum that TFRecord framing uses."""
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def iter_record_offsets(file: BinaryIO) -> Iterator[int]:
    """Yield the offset of each record. The caller must call `read_record` before requesting the next offset."""
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    while (offset := file.tell()) < file_size:
        yield offset


def read_record(file: BinaryIO, origin: object) -> Features:
    """Read the example at the current position of `file`, and verify both checksums.

    Raises:
        CorruptRecordError: The payload is corrupt. `file` is positioned at the next record.
        InputError: The framing is corrupt or truncated, or the record exceeds `MAX_RECORD_BYTES`.
    """
    header = _read_exactly(file, _RECORD_HEADER.size, origin)
    length, length_checksum = _RECORD_HEADER.unpack(header)
    if length_checksum != compute_masked_crc32c(header[:8]):
        raise InputError(f"{origin} is corrupt or not a TFRecord: the length checksum does not match")
    if length > MAX_RECORD_BYTES:
        raise InputError(f"{origin} is larger than the limit of {MAX_RECORD_BYTES // 2**20} MiB")
    payload = _read_exactly(file, length, origin)
    (payload_checksum,) = _RECORD_FOOTER.unpack(_read_exactly(file, _RECORD_FOOTER.size, origin))
    if payload_checksum != compute_masked_crc32c(payload):
        raise CorruptRecordError(f"{origin} is corrupt: the payload checksum does not match")
    try:
        entries = _Example.FromString(payload).features.entries
    except DecodeError:
        raise CorruptRecordError(f"{origin} is not a tf.train.Example") from None
    return {
        entry.key.decode(errors="replace"): list(
            entry.value.bytes.value or entry.value.integers.value or entry.value.floats.value
        )
        for entry in entries
    }


def extract_label(features: Features, settings: PrepareSettings, origin: str) -> str:
    """Return the example's class index or class name as text. A one-hot label is converted to its index."""
    image_key = _select_image_key(features, settings, origin)
    plausible_keys = [
        key for key, values in features.items() if key != image_key and values and not _METADATA_KEY_PATTERN.search(key)
    ]
    key = select_record_key("label_key", settings.label_key, plausible_keys, features, origin)
    values = features[key]
    if len(values) > 1 and values.count(1) == 1 and values.count(0) == len(values) - 1:
        return str(values.index(1))
    if len(values) == 1 and not isinstance(values[0], bytes):
        return normalize_integer(str(values[0]))
    if len(values) == 1 and (name := values[0].decode(errors="replace").strip()).isprintable() and "\ufffd" not in name:
        return name
    raise InputError(
        f"{origin} must have one number or name in the feature {key!r}; if another feature is the label, set label_key"
    )


def extract_class_name(features: Features) -> str | None:
    """Return the class name that accompanies an integer label, as in ImageNet's records, or `None`."""
    values = _find_feature(features, ("image/class/text", "class_name", "label_name", "label_text"))
    return values[0].decode(errors="replace") if len(values) == 1 and isinstance(values[0], bytes) else None


def extract_image(features: Features, settings: PrepareSettings, origin: str) -> bytes | np.ndarray:
    """Return the example's encoded image, or its raw pixels as an HWC array.

    Raw pixels may be a list of numbers, a serialized tensor or a byte buffer. `settings.raw_shape` and
    `settings.raw_type` override the shape and dtype that the example declares.
    """
    key = _select_image_key(features, settings, origin)
    values = features[key]
    shape = settings.raw_shape or _find_declared_shape(features)
    if len(values) != 1 or not isinstance(values[0], bytes):
        pixels = np.array(values)
        if pixels.dtype.kind not in "if" or not len(pixels):
            raise InputError(f"{origin} has no image in the feature {key!r}; set image_key")
        is_uint8_range = pixels.dtype.kind == "i" and pixels.min() >= 0 and pixels.max() <= 255
        # Integers are uint8 unless a dtype is declared. Inferring the dtype per image would rescale dark images.
        dtype_name = settings.raw_type or _find_declared_dtype(features)
        if pixels.dtype.kind == "i" and not is_uint8_range and dtype_name in (None, "uint8"):
            raise InputError(f"{origin} has values from {pixels.min()} to {pixels.max()}; set raw_type, such as uint16")
        return _reshape_to_hwc(pixels.astype(dtype_name or ("uint8" if is_uint8_range else "float32")), shape, origin)

    content = values[0]
    if _IMAGE_SIGNATURE_PATTERN.match(content):
        return content
    if (tensor := _parse_tensor(content)) is not None:
        return _reshape_to_hwc(tensor.ravel(), tensor.shape, origin)
    element_count = math.prod(shape)
    if not shape or len(content) % element_count:
        if not ("raw" in key or settings.raw_shape or settings.raw_type or _is_square_image_size(len(content))):
            return content  # possibly an image format that the signature pattern does not cover
        raise InputError(
            f"{origin} has no encoded image, and its {len(content):,} bytes are not raw pixels of shape {shape}; "
            "set raw_shape=HEIGHT,WIDTH,CHANNELS and raw_type"
        )
    dtype_name = settings.raw_type or _find_declared_dtype(features)
    bytes_per_element = len(content) // element_count
    if not dtype_name and bytes_per_element not in ((1,) if len(shape) == 3 else (1, 3)):
        raise InputError(
            f"{origin} has {bytes_per_element} bytes per element of shape {shape}, which could be channels, integers "
            "or floats; set raw_type, such as uint8, uint16 or float32"
        )
    dtype = np.dtype(dtype_name or "uint8").newbyteorder("<")
    if bytes_per_element % dtype.itemsize:
        raise InputError(f"{origin} has {len(content):,} bytes, which are not {dtype_name} pixels of shape {shape}")
    return _reshape_to_hwc(np.frombuffer(content, dtype), shape, origin)


def _read_exactly(file: BinaryIO, size: int, origin: object) -> bytes:
    if len(content := file.read(size)) < size:
        raise InputError(f"{origin} is truncated")
    return content


def _parse_tensor(content: bytes) -> np.ndarray | None:
    """Parse the output of `tf.io.serialize_tensor`, up to rank 3. Return `None` for any other content."""
    try:
        tensor = _Tensor.FromString(content)
    except DecodeError:
        return None
    shape = [axis.size for axis in tensor.shape.axes]
    if tensor.type not in _DTYPE_BY_TENSOR_TYPE or min(shape, default=0) < 1:
        return None
    dtype = np.dtype(_DTYPE_BY_TENSOR_TYPE[tensor.type])
    if len(shape) > 3 or math.prod(shape) * dtype.itemsize != len(tensor.content):
        return None
    return np.frombuffer(tensor.content, dtype).reshape(shape)


def _select_image_key(features: Features, settings: PrepareSettings, origin: str) -> str:
    """Select the image feature. Without a conventional key, only features near the maximum size are plausible."""
    sizes = {
        key: len(values[0]) if len(values) == 1 and isinstance(values[0], bytes) else len(values)
        for key, values in features.items()
    }
    plausible_keys = [
        key
        for key, size in sizes.items()
        if size > 1 and 2 * size >= max(sizes.values()) and not _METADATA_KEY_PATTERN.search(key)
    ]
    return select_record_key("image_key", settings.image_key, plausible_keys, features, origin)


def _find_feature(features: Features, names: tuple[str, ...]) -> list[Any]:
    """Return the values of the first of `names` that exists, with or without an image prefix, or an empty list."""
    keys = (prefix + name for name in names for prefix in ("", "image/", "image_", "img_"))
    return next((features[key] for key in keys if key in features), [])


def _find_declared_shape(features: Features) -> tuple[int, ...]:
    shape = _find_feature(features, ("shape",)) or [
        size for names in _DIMENSION_KEYS for size in _find_feature(features, names)[:1]
    ]
    return tuple(shape) if len(shape) in (2, 3) and all(type(size) is int and size > 0 for size in shape) else ()


def _find_declared_dtype(features: Features) -> str | None:
    values = _find_feature(features, ("dtype", "type"))
    return next((name for name in get_args(RawType) if values == [name.encode()]), None)


def _is_square_image_size(byte_count: int) -> bool:
    """Return whether `byte_count` is the size of a square uint8 image with one or three channels."""
    return byte_count > 16 and any(
        math.isqrt(byte_count // channels) ** 2 * channels == byte_count for channels in (1, 3)
    )


def _reshape_to_hwc(values: np.ndarray, shape: tuple[int, ...], origin: str) -> np.ndarray:
    """Reshape flat `values` to HWC. A `shape` whose last dimension exceeds 4, such as `(3, 32, 32)`, is CHW."""
    if len(shape) == 2 and len(values) % (shape[0] * shape[1]) == 0:
        shape = (*shape, len(values) // (shape[0] * shape[1]))
    if len(shape) != 3 or not 0 < len(values) == math.prod(shape) or min(shape[0], shape[2]) > 4:
        raise InputError(
            f"{origin} has {len(values):,} {values.dtype} values, which are not an image of shape {shape}; "
            "set raw_shape=HEIGHT,WIDTH,CHANNELS and raw_type"
        )
    image = values.reshape(shape) if shape[2] <= 4 else values.reshape(shape).transpose(1, 2, 0)
    if image.shape[0] * image.shape[1] > MAX_PIXELS:
        raise InputError(f"{origin} exceeds the limit of {MAX_PIXELS:,} pixels")
    return image
