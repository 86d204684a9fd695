"""The `StoragePath` interface, and its implementation for the local file system."""

import errno
import hashlib
import io
import os
import re
import secrets
import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, ClassVar, Self

from trainyard.errors import InputError, TransientError

CHUNK_BYTES = 2**20

_TEMPORARY_NAME_PATTERN = re.compile(r"\.[0-9a-f]{16}\.trainyard-partial")
_MAX_DELETE_ATTEMPTS = 5


class PathNotFoundError(InputError):
    """No file exists at a path."""


class StorageError(TransientError):
    """An operation on a file system or an object store failed."""


def generate_temporary_name() -> str:
    """Return a random name for a short-lived file. `is_temporary_name` recognizes one that a killed process leaves."""
    return f".{secrets.token_hex(8)}.trainyard-partial"


def is_temporary_name(name: str) -> bool:
    return bool(_TEMPORARY_NAME_PATTERN.fullmatch(name))


class StoragePath(ABC):
    """The path of a file or directory in a storage backend. `parse_storage_path` is the inverse of `str`.

    Reading a missing file raises `PathNotFoundError`, and a failure of the backend raises `StorageError`.
    """

    is_local: ClassVar[bool]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoragePath) and self.canonical_path == other.canonical_path

    def __hash__(self) -> int:
        return hash(self.canonical_path)

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @property
    @abstractmethod
    def canonical_path(self) -> str:
        """The normalized form that all equivalent paths have. Equality and hashing use this form."""

    @property
    def name(self) -> str:
        """The last segment of the path."""
        return str(self).rpartition("/")[2]

    @property
    @abstractmethod
    def parent(self) -> Self:
        """The containing directory. The parent of a file system's or a bucket's root is the root itself."""

    def collapse_slashes(self) -> Self:
        """Return this path with each `//` replaced by `/`. The two paths differ only in an object store."""
        return self

    def exists(self) -> bool:
        """Return whether this path is a file. A directory does not count."""
        return self.get_change_token() is not None

    @abstractmethod
    def get_change_token(self) -> str | None:
        """Return a string that changes when the file changes, or None if this path is not a file."""

    @abstractmethod
    def list_files(self) -> dict[str, str]:
        """Return the change token of every file below this directory, by relative path, in sorted order."""

    @abstractmethod
    def list_directories(self) -> list[str]:
        """Return the sorted names of the immediate subdirectories, including empty ones."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """Open the file as a seekable stream, for content that may not fit in memory."""

    @abstractmethod
    def read(self) -> bytes: ...

    def compute_digest(self) -> str:
        """Return the hexadecimal SHA-256 digest of the file."""
        digest = hashlib.sha256()
        with self.open() as stream:
            while chunk := stream.read(CHUNK_BYTES):
                digest.update(chunk)
        return digest.hexdigest()

    def write(self, content: bytes) -> None:
        """Create or replace the file atomically, so that a reader never sees partial content."""
        self.write_stream(io.BytesIO(content))

    @abstractmethod
    def write_stream(self, stream: BinaryIO) -> None:
        """Atomically write all of the seekable `stream`, whose content may not fit in memory."""

    def write_exclusive(self, content: bytes) -> None:
        """Write the file atomically. A backend with conditional writes raises `InputError` if another file exists."""
        self.write(content)

    @abstractmethod
    def copy_to(self, target: Self) -> None:
        """Atomically replace `target` with a server-side copy of this file. A local copy may be a hard link."""

    @abstractmethod
    def delete(self) -> None:
        """Delete the file if it exists."""

    @abstractmethod
    def delete_tree(self) -> None:
        """Delete this directory recursively. Use this only for a directory that trainyard named and created."""

    def check_writable(self) -> None:
        """Raise an error unless a file can be created and deleted in this directory. No file is left behind."""
        probe_file = self / generate_temporary_name()
        probe_file.write(b"")
        probe_file.delete()


@dataclass(frozen=True, eq=False)
class LocalPath(StoragePath):
    """An absolute path on the local file system."""

    path: Path
    is_local = True

    @classmethod
    def parse(cls, text: str) -> Self:
        """Expand `~` and resolve `..` in `text`.

        Symbolic links after the last `..` are not resolved, because a file's name may determine how it is read.
        """
        path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 - Path.expanduser raises for an unknown user
        if ".." in path.parts:
            split_index = 1 + max(index for index, part in enumerate(path.parts) if part == "..")
            path = Path(os.path.realpath(Path(*path.parts[:split_index])), *path.parts[split_index:])
        return cls(path)

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    @property
    def canonical_path(self) -> str:
        return os.path.realpath(self.path)

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent)

    def get_change_token(self) -> str | None:
        try:
            status = self.path.stat()
        except (OSError, ValueError):
            return None
        return f"{status.st_size}:{status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else None

    def list_files(self) -> dict[str, str]:
        change_tokens = {}
        for directory, subdirectories, names in os.walk(self.path, followlinks=True):
            real_directory = Path(directory).resolve()
            # A symbolic link to an ancestor would cause infinite recursion.
            subdirectories[:] = [
                name for name in subdirectories if not real_directory.is_relative_to((real_directory / name).resolve())
            ]
            for file in (Path(directory, name) for name in names):
                if change_token := LocalPath(file).get_change_token():  # a running job may have deleted the file
                    change_tokens[file.relative_to(self.path).as_posix()] = change_token
        return dict(sorted(change_tokens.items()))

    def list_directories(self) -> list[str]:
        return sorted(entry.name for entry in self.path.glob("*") if entry.is_dir())

    def open(self) -> BinaryIO:
        with self._translate_os_errors("read"):
            try:
                return self.path.open("rb")
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                raise PathNotFoundError(f"there is no file {self}") from None

    def read(self) -> bytes:
        with self.open() as stream, self._translate_os_errors("read"):
            return stream.read()

    def write_stream(self, stream: BinaryIO) -> None:
        temporary_path = self.path.with_name(generate_temporary_name())
        with self._translate_os_errors("write"):
            self._create_parent_directory()
            try:
                with temporary_path.open("wb") as file:
                    stream.seek(0)
                    shutil.copyfileobj(stream, file, CHUNK_BYTES)
                    file.flush()
                    os.fsync(file.fileno())
                temporary_path.replace(self.path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def copy_to(self, target: Self) -> None:
        # The temporary file is in the source's directory, so that deleting that directory aborts the copy.
        temporary_path = self.path.with_name(generate_temporary_name())
        with target._translate_os_errors("write"):
            try:
                try:
                    temporary_path.hardlink_to(self.path)
                except OSError:  # some file systems do not support hard links
                    shutil.copyfile(self.path, temporary_path)
                target._create_parent_directory()
                try:
                    temporary_path.replace(target.path)
                except OSError as error:
                    if error.errno != errno.EXDEV:  # EXDEV: a subdirectory is a symbolic link to another file system
                        raise
                    target.write(temporary_path.read_bytes())
            finally:
                temporary_path.unlink(missing_ok=True)

    def delete(self) -> None:
        with self._translate_os_errors("delete"):
            self.path.unlink(missing_ok=True)

    def delete_tree(self) -> None:
        with self._translate_os_errors("delete"):
            for _ in range(_MAX_DELETE_ATTEMPTS):
                try:
                    if self.path.is_dir():
                        shutil.rmtree(self.path)
                    return
                except OSError as error:
                    # These two errors mean that another process is still modifying the directory.
                    if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                        raise

    def check_writable(self) -> None:
        path = Path(self.canonical_path)
        existing_ancestor = next(ancestor for ancestor in (path, *path.parents) if os.path.lexists(ancestor))
        with self._translate_os_errors("write"):
            probe_file = existing_ancestor / generate_temporary_name()
            probe_file.touch()
            probe_file.unlink()

    def _create_parent_directory(self) -> None:
        # Resolving the path also creates the target of a dangling symbolic link.
        Path(os.path.realpath(self.path.parent)).mkdir(parents=True, exist_ok=True)

    @contextmanager
    def _translate_os_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"cannot {verb} {self}: a component of the path is a file, not a directory") from None
        except OSError as error:
            raise StorageError(f"cannot {verb} {self}: {error.strerror}") from None
