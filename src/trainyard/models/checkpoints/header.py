"""Reads the header of a safetensors file, without importing PyTorch."""

import io
import json
from typing import Any, BinaryIO

SAFETENSORS_METADATA_KEY = "__metadata__"
TRAINYARD_METADATA_KEY = "trainyard"
LENGTH_PREFIX_BYTES = 8

_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


def read_header(stream: BinaryIO) -> bytes:
    """Return the safetensors header including its length prefix. Raise `ValueError` if the length is invalid."""
    stream.seek(0)
    length_prefix = stream.read(LENGTH_PREFIX_BYTES)
    if (length := int.from_bytes(length_prefix, "little")) > _MAX_HEADER_BYTES:
        raise ValueError(f"the safetensors header length {length} exceeds {_MAX_HEADER_BYTES} bytes")
    return length_prefix + stream.read(length)


def read_metadata_json(stream: BinaryIO) -> str | None:
    """Return the serialized `CheckpointMetadata` in `stream`, or None if trainyard did not write the file."""
    try:
        return json.loads(read_header(stream)[LENGTH_PREFIX_BYTES:])[SAFETENSORS_METADATA_KEY][TRAINYARD_METADATA_KEY]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def parse_metadata_values(content: bytes) -> dict[str, Any]:
    """Return the unvalidated fields of the `CheckpointMetadata` in `content`, which must match its recorded digest."""
    return json.loads(read_metadata_json(io.BytesIO(content)) or "{}")
