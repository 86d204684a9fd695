"""The record of a model's training images, which lets evaluation exclude them. This module does not import PyTorch.

The record reveals whether a model was trained on a given image. Checkpoints embed it, but an export keeps it in a
separate file that no server or client downloads.
"""

import base64
import hashlib
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from trainyard.errors import CorruptDataError, InputError
from trainyard.models.checkpoints.header import parse_metadata_values
from trainyard.schemas.results.model import MODEL_FILE, TRAINING_IMAGES_FILE
from trainyard.storage.documents import BaseResult
from trainyard.storage.model_repository import format_private_file_name, resolve_current_version
from trainyard.storage.path import PathNotFoundError, StoragePath
from trainyard.storage.reader import ArtifactReader

ImageHashes = NDArray[np.uint64]

MAX_TRAINING_HASHES = 12_000_000  # the most that fit in a safetensors header

#: With a million training hashes of this length, one test image in 280 million is a false match.
_TRAINING_HASH_BYTES = 6
_CHECKSUM_BYTES = 32


def pack_training_hashes(hashes: ImageHashes, inherited_hashes: str | None = None) -> str:
    """Encode the union of the training images' `hashes` and the packed `inherited_hashes` of the initial weights."""
    all_hashes = np.union1d(_truncate_hashes(hashes).ravel(), _unpack_hashes(inherited_hashes or "")).astype("<u8")
    if len(all_hashes) > MAX_TRAINING_HASHES:
        raise InputError(
            f"the training images have {len(all_hashes):,} hashes (one or two per image), "
            f"but a checkpoint can store at most {MAX_TRAINING_HASHES:,}"
        )
    return base64.b64encode(all_hashes.view(np.uint8).reshape(-1, 8)[:, :_TRAINING_HASH_BYTES].tobytes()).decode()


def match_training_hashes(hashes: ImageHashes, training_hashes: ImageHashes | str) -> NDArray[np.bool_]:
    """Return a mask of the `hashes` that occur in `training_hashes`, which may be packed."""
    unpacked_hashes = _unpack_hashes(training_hashes) if isinstance(training_hashes, str) else training_hashes
    return np.isin(_truncate_hashes(hashes), unpacked_hashes)


def encode_training_images_file(packed_hashes: str) -> bytes:
    """Return the content of `TRAINING_IMAGES_FILE`: the SHA-256 of the hashes, followed by the hashes."""
    hash_bytes = base64.b64decode(packed_hashes)
    return hashlib.sha256(hash_bytes).digest() + hash_bytes


def read_training_hashes(directory: StoragePath) -> ImageHashes | None:
    """Return the hashes of the training images, or None if the model in `directory` has no record of them.

    `directory` is an output of evaluate or export, a version directory, or a published location, of any format.
    """
    artifact = ArtifactReader.open(resolve_current_version(directory), BaseResult)
    packed_hashes = read_training_images_file(artifact)
    if packed_hashes is None and MODEL_FILE in artifact.result.files:
        packed_hashes = parse_metadata_values(artifact.read(MODEL_FILE)).get("trained_on")
    return None if packed_hashes is None else _unpack_hashes(packed_hashes)


def read_training_images_file(artifact: ArtifactReader[BaseResult]) -> str | None:
    """Return the packed hashes in the `TRAINING_IMAGES_FILE` of an export or a version, or None if it has none."""
    if artifact.result.kind == "version":
        file_name = format_private_file_name(artifact.location.name, TRAINING_IMAGES_FILE)
        file = artifact.location.parent.parent / file_name
        with suppress(PathNotFoundError):
            return _decode_training_images_file(file.read(), file)
    if TRAINING_IMAGES_FILE in artifact.result.files:
        return _decode_training_images_file(artifact.read(TRAINING_IMAGES_FILE), artifact.location)
    return None


def find_training_images_file(model_file: StoragePath, content: bytes) -> str | None:
    """Return the packed hashes for `model_file`, if it is in its export or version and still has that `content`."""
    try:
        artifact = ArtifactReader.open(model_file.parent, BaseResult)
    except InputError:  # the file was copied to a directory without a result of trainyard
        return None
    is_unchanged = artifact.result.files.get(model_file.name) == hashlib.sha256(content).hexdigest()
    return read_training_images_file(artifact) if is_unchanged else None


def _decode_training_images_file(content: bytes, origin: object) -> str:
    checksum, hash_bytes = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if hashlib.sha256(hash_bytes).digest() != checksum:
        raise CorruptDataError(f"{origin} is corrupt: the training image hashes do not match their checksum")
    return base64.b64encode(hash_bytes).decode()


def _truncate_hashes(hashes: ImageHashes) -> ImageHashes:
    return hashes & np.uint64(2 ** (8 * _TRAINING_HASH_BYTES) - 1)


def _unpack_hashes(packed_hashes: str) -> ImageHashes:
    hash_bytes = np.frombuffer(base64.b64decode(packed_hashes), np.uint8).reshape(-1, _TRAINING_HASH_BYTES)
    return np.pad(hash_bytes, ((0, 0), (0, 8 - _TRAINING_HASH_BYTES))).view("<u8")[:, 0]
