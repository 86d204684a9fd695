"""Stores the checkpoints of a long attack, so that rerunning the same command resumes the attack."""

import hashlib
import io
import logging
import time

from safetensors.torch import load
from torch import Tensor

from trainyard.models.checkpoints.serialization import write_tensors
from trainyard.storage.path import PathNotFoundError, StorageError, StoragePath
from trainyard.storage.writer import ArtifactWriter

log = logging.getLogger(__name__)

CHECKPOINT_FILE_PATTERN = "unfinished-attack-*.safetensors"
SAVE_INTERVAL_SECONDS = 30.0
_KEY_LENGTH = 32
_CHECKSUM_BYTES = 32


class AttackCheckpointStore:
    """Named tensor dictionaries, stored in `directory`, or in `output` if `directory` is None.

    File names contain `key`, so an attack with different inputs or settings never loads these checkpoints. Each file
    ends with a SHA-256 checksum.
    """

    def __init__(self, output: ArtifactWriter, key: str, directory: StoragePath | None) -> None:
        self._output = output
        self._directory = directory or output.location
        self._key = key[:_KEY_LENGTH]
        self._stored_names: set[str] = set()
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
        if self._directory != output.location:
            self._directory.check_writable()

    @property
    def is_save_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def load(self, name: str) -> dict[str, Tensor] | None:
        """Return the checkpoint `name`, or None if its file is missing or corrupt."""
        path = self._directory / self._format_file_name(name)
        try:
            content = path.read()
        except PathNotFoundError:
            return None
        self._stored_names.add(name)
        payload, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() != checksum:
            log.warning("%s is corrupt (checksum mismatch); recomputing that part of the attack", path)
            return None
        return load(payload)

    def save(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Write the checkpoint `name`, and restart the save interval."""
        self._stored_names.add(name)
        content = encode_tensors(**tensors)
        content += hashlib.sha256(content).digest()
        if self._directory == self._output.location:
            self._output.write(self._format_file_name(name), content)
        else:
            (self._directory / self._format_file_name(name)).write(content)
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS

    def delete_all(self) -> None:
        """Delete the checkpoints. Committing the output deletes only those inside the output directory."""
        try:
            for name in self._stored_names:
                (self._directory / self._format_file_name(name)).delete()
        except StorageError as error:
            log.warning("the output is complete, but the attack checkpoints could not be deleted: %s", error)

    def _format_file_name(self, name: str) -> str:
        return CHECKPOINT_FILE_PATTERN.replace("*", f"{self._key}-{name}")


def encode_tensors(**tensors: Tensor) -> bytes:
    """Serialize `tensors` in the safetensors format."""
    stream = io.BytesIO()
    write_tensors(stream, tensors, metadata={})
    return stream.getvalue()
