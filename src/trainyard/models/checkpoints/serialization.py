"""The file format of checkpoints and exported weights: safetensors with embedded metadata and a SHA-256 digest.

Tensors are streamed one at a time. The safetensors library accepts only a path or the complete content and keeps
several copies of it, which needs too much memory for a large checkpoint.
"""

import hashlib
import io
import json
import math
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, BinaryIO, Self

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from trainyard.errors import CorruptDataError, TransientError
from trainyard.models.checkpoints.header import (
    LENGTH_PREFIX_BYTES,
    SAFETENSORS_METADATA_KEY,
    TRAINYARD_METADATA_KEY,
    read_header,
    read_metadata_json,
)
from trainyard.models.spec import ModelSpec
from trainyard.schemas.results.model import SourceDigests
from trainyard.schemas.results.prepare import DataInfo, Preprocessing
from trainyard.schemas.results.training import TrainingHistory
from trainyard.storage.documents import VersionedDocument
from trainyard.storage.redaction import redact_settings

#: The name prefix of the tensors that are training state rather than model weights.
TRAINER_PREFIX = "trainer/"
#: A serialized checkpoint above this size is buffered in a temporary file instead of in memory.
MAX_IN_MEMORY_BYTES = 32 * 2**20

_PLACEHOLDER_DIGEST = "0" * 64
_READ_CHUNK_BYTES = 2**20
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
#: Tensors are viewed as integers of the same element size, because NumPy does not support every PyTorch dtype.
_INTEGER_DTYPE_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class CheckpointMetadata(VersionedDocument):
    """The metadata in a checkpoint's header."""

    sha256: str = _PLACEHOLDER_DIGEST  # of the whole file, with this field set to the placeholder
    model: ModelSpec  # outside an export, its options keep any credentials that a custom network needs
    step: int = 0
    data: DataInfo | None = None
    recipe: Annotated[dict[str, Any] | None, AfterValidator(redact_settings)] = None
    history: TrainingHistory | None = None
    test_accuracy: float | None = None
    test_images: int | None = None
    temperature: float | None = None  # the softmax temperature that evaluate fitted on the validation split
    logit_offsets: list[float] = Field(default_factory=list)  # see `TemperatureScaling`; stored with `temperature`
    code: SourceDigests = Field(default_factory=dict)  # of a custom network, at training or evaluation time
    preprocessing: Preprocessing | None = None  # of the dataset that the model was trained or evaluated on
    #: The output of `pack_training_hashes`. An export stores it in `TRAINING_IMAGES_FILE` instead.
    trained_on: str | None = None
    #: Whether the initial weights were trained on images that `trained_on` does not list.
    has_unrecorded_images: bool = False
    unfinished: str | None = None  # the reason, if the run did not finish
    #: The license of the pretrained weights that training started from, by their name. None if it was not recorded.
    pretrained_licenses: dict[str, str] | None = None

    @property
    def title(self) -> str:
        return (self.recipe or {}).get("title") or self.model.network

    @property
    def served_preprocessing(self) -> Preprocessing:
        """The recorded preprocessing, or the defaults if the model has never run on a prepared dataset."""
        channels, height, width = self.model.image_shape
        return self.preprocessing or Preprocessing(channels=channels, height=height, width=width)

    @property
    def has_training_record(self) -> bool:
        """Whether `trained_on` lists every training image, apart from those of public pretrained weights."""
        return self.trained_on is not None and not self.has_unrecorded_images

    @property
    def is_adversarial(self) -> bool | None:
        """Whether the model was trained adversarially, or None if its recipe is unknown."""
        return bool(self.recipe.get("adversary")) if self.recipe else None


@dataclass(frozen=True)
class Checkpoint:
    """Model weights and optional training state, with their metadata. `tensors` may be loaded lazily."""

    metadata: CheckpointMetadata
    tensors: Mapping[str, Tensor]

    @property
    def model_tensors(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in self.tensors if not name.startswith(TRAINER_PREFIX)}

    @property
    def digest(self) -> str:
        """The digest of `model_tensors`, which is equal for a checkpoint and its export."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.model_tensors.items()):
            digest.update(name.encode())
            digest.update(_get_tensor_bytes(tensor))
        return digest.hexdigest()

    def with_metadata(self, **changes: object) -> "Checkpoint":
        return Checkpoint(self.metadata.model_copy(update=changes), self.tensors)

    def strip_training_state(self) -> "Checkpoint":
        return Checkpoint(self.metadata.model_copy(update={"history": None}), self.model_tensors)

    def load_into_memory(self) -> "Checkpoint":
        return Checkpoint(self.metadata, dict(self.tensors))

    def to_bytes(self) -> bytes:
        serialized = SerializedCheckpoint(self, io.BytesIO())  # must outlive the read, because it owns the stream
        return serialized.finalize_stream().read()


class SerializedCheckpoint:
    """Writes `checkpoint` to `stream` and defers the digest to `finalize_stream`. The instance owns `stream`."""

    def __init__(self, checkpoint: Checkpoint, stream: BinaryIO) -> None:
        weakref.finalize(self, _close_ignoring_errors, stream)
        self.metadata = checkpoint.metadata.model_copy(update={"sha256": _PLACEHOLDER_DIGEST})
        self._stream = stream
        write_tensors(stream, checkpoint.tensors, {TRAINYARD_METADATA_KEY: self.metadata.model_dump_json()})
        stream.flush()

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Serialize `checkpoint` to memory or to a temporary file, depending on its size."""
        with open_spool_stream(sum(tensor.nbytes for tensor in checkpoint.tensors.values())) as stream:
            return cls(checkpoint, stream)

    def finalize_stream(self) -> BinaryIO:
        """Write the file's digest into the header, and return the stream rewound to its start."""
        stream = self._stream
        if self.metadata.sha256 == _PLACEHOLDER_DIGEST:
            digest = _compute_file_digest(stream, _PLACEHOLDER_DIGEST)
            self.metadata = self.metadata.model_copy(update={"sha256": digest})
            stream.seek(read_header(stream).index(_PLACEHOLDER_DIGEST.encode()))
            stream.write(digest.encode())
        stream.seek(0)
        return stream


@contextmanager
def open_spool_stream(size_bytes: int) -> Iterator[BinaryIO]:
    """Yield a buffer for `size_bytes` that stays open on exit. Raise `TransientError` if a disk buffer fails."""
    if size_bytes <= MAX_IN_MEMORY_BYTES:
        yield io.BytesIO()
        return
    try:
        yield tempfile.TemporaryFile()  # noqa: SIM115
    except OSError as error:
        raise TransientError(
            f"cannot buffer a checkpoint of {size_bytes / 2**20:,.0f} MiB in {tempfile.gettempdir()}: "
            f"{error.strerror}. Free disk space there, or set TMPDIR"
        ) from None


def _close_ignoring_errors(stream: BinaryIO) -> None:
    with suppress(OSError):  # close() flushes the buffer, which fails again on a full disk
        stream.close()


def parse_checkpoint_metadata(content: bytes, origin: object) -> CheckpointMetadata | None:
    """Return the metadata in the file `content`, or None if trainyard did not write the file."""
    return _read_metadata(io.BytesIO(content), origin)


def deserialize_checkpoint(content: bytes, origin: object) -> Checkpoint:
    """Verify the file `content` and load all of its tensors."""
    return open_checkpoint_stream(io.BytesIO(content), origin).load_into_memory()


def open_checkpoint_stream(stream: BinaryIO, origin: object) -> Checkpoint:
    """Verify the file in `stream`, and return a checkpoint that owns `stream` and reads tensors on access.

    Raises:
        CorruptDataError: The file is truncated or does not match its digest. The message names `origin`.
    """
    with suppress(ValueError):
        metadata = _read_metadata(stream, origin)
        if metadata and _compute_file_digest(stream, metadata.sha256) == metadata.sha256:
            return Checkpoint(metadata, LazyTensorMapping(stream))
    stream.close()
    raise CorruptDataError(f"{origin} is corrupt: the file is truncated or does not match its digest")


def _read_metadata(stream: BinaryIO, origin: object) -> CheckpointMetadata | None:
    metadata_json = read_metadata_json(stream)
    return None if metadata_json is None else CheckpointMetadata.parse_document(metadata_json, origin)


def _compute_file_digest(stream: BinaryIO, embedded_digest: str) -> str:
    """Return the SHA-256 of `stream`, with `embedded_digest` in its header replaced by the placeholder."""
    digest = hashlib.sha256(read_header(stream).replace(embedded_digest.encode(), _PLACEHOLDER_DIGEST.encode(), 1))
    while chunk := stream.read(_READ_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()


def write_tensors(stream: BinaryIO, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write `tensors` and `metadata` to `stream` in the safetensors format."""
    # Descending element size keeps every tensor aligned.
    sorted_tensors = sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0]))
    entries: dict[str, object] = {SAFETENSORS_METADATA_KEY: metadata}
    offset = 0
    for name, tensor in sorted_tensors:
        offsets = [offset, offset + tensor.nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        offset += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % LENGTH_PREFIX_BYTES)
    stream.write(len(header).to_bytes(LENGTH_PREFIX_BYTES, "little") + header)
    for _, tensor in sorted_tensors:
        stream.write(_get_tensor_bytes(tensor))


class LazyTensorMapping(Mapping[str, Tensor]):
    """Reads a tensor from a safetensors `stream` on each access, and closes `stream` when garbage collected.

    The constructor raises `ValueError` if the header is invalid.
    """

    def __init__(self, stream: BinaryIO) -> None:
        weakref.finalize(self, stream.close)
        self._stream = stream
        header = read_header(stream)
        self._data_offset = len(header)
        self._entries: dict[str, Any] = json.loads(header[LENGTH_PREFIX_BYTES:])
        self._entries.pop(SAFETENSORS_METADATA_KEY, None)
        data_bytes = stream.seek(0, io.SEEK_END) - self._data_offset
        try:
            is_valid = all(map(_is_valid_entry, self._entries.values())) and _is_contiguous(self._entries, data_bytes)
        except (KeyError, TypeError):
            is_valid = False
        if not is_valid:
            raise ValueError("the safetensors header does not describe the tensor data")

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        tensor = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]])
        self._stream.seek(self._data_offset + entry["data_offsets"][0])
        if self._stream.readinto(_get_tensor_bytes(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
            raise OSError(f"the checkpoint file was truncated while the tensor {name} was being read")
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _get_tensor_bytes(tensor: Tensor) -> memoryview:
    """Return the row-major bytes of `tensor`, as a view if it is a contiguous CPU tensor.

    NumPy makes any necessary copy. PyTorch would start a second OpenMP thread pool on the checkpoint writer's thread,
    which permanently slows the thread pool of the training loop.
    """
    values = tensor.detach().cpu().view(_INTEGER_DTYPE_BY_SIZE[tensor.element_size()]).numpy()
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _is_valid_entry(entry: Mapping[str, Any]) -> bool:
    start, stop = entry["data_offsets"]
    has_valid_integers = all(type(value) is int and 0 <= value < 2**48 for value in (start, stop, *entry["shape"]))
    return has_valid_integers and stop - start == math.prod(entry["shape"]) * _DTYPES[entry["dtype"]].itemsize


def _is_contiguous(entries: Mapping[str, Any], data_bytes: int) -> bool:
    """Return whether `entries` partition `data_bytes`. With overlapping tensors, a small file could exhaust memory."""
    ranges = sorted(entry["data_offsets"] for entry in entries.values())
    return [0, *(stop for _, stop in ranges)] == [*(start for start, _ in ranges), data_bytes]
