"""An append-only temporary file that keeps the memory use of prepare independent of the dataset size."""

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

from trainyard.storage.path import StorageError


class Spool:
    """A thread-safe temporary file. The file is unlinked, so its space is freed even if the process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed by the finalizer below
        self._lock = threading.Lock()
        self._size = 0
        weakref.finalize(self, self._file.close)

    def append(self, chunks: Iterable[bytes | memoryview]) -> "SpoolSlice":
        """Write `chunks` contiguously at the end of the file, and return their byte range."""
        with self._lock:
            offset = self._size
            for chunk in chunks:
                self._write_all(memoryview(chunk))
            return SpoolSlice(self, offset, self._size - offset)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        os.preadv(self._file.fileno(), [buffer], offset)

    def _write_all(self, chunk: memoryview) -> None:
        try:
            while chunk:
                bytes_written = self._file.write(chunk)
                self._size += bytes_written
                chunk = chunk[bytes_written:]
        except OSError as error:
            raise StorageError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to another directory"
            ) from None


class SpoolSlice(NamedTuple):
    """A byte range of a `Spool`, with the `read` and `open` methods of a `StoragePath`."""

    spool: Spool
    offset: int
    size: int

    def read(self) -> bytes:
        return self.spool.read(self.offset, self.size)

    def open(self) -> BinaryIO:
        return io.BufferedReader(_SpoolSliceReader(self))


class _SpoolSliceReader(io.RawIOBase):
    def __init__(self, spool_slice: SpoolSlice) -> None:
        self._slice = spool_slice
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._slice.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        spool, offset, size = self._slice
        content = spool.read(offset + self._position, max(0, min(len(buffer), size - self._position)))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
