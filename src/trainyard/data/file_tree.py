"""A uniform view of the files of a source, which may be a local directory, a bucket prefix or an archive."""

import bisect
import io
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trainyard.data import archive
from trainyard.data.spool import Spool, SpoolSlice
from trainyard.errors import InputError
from trainyard.storage.ownership import LEASE_FILE
from trainyard.storage.path import PathNotFoundError, StoragePath

_HIDDEN_PATH_PATTERN = re.compile(r"(^|/)(\.|(__MACOSX|@eaDir|\$RECYCLE\.BIN|lost\+found|__pycache__)(/|$))")


class FileTree:
    """The files of `source`, excluding hidden and system files such as `.DS_Store` and `__MACOSX/._cat.jpg`.

    A source that is a single non-archive file becomes a tree that contains only that file. `is_archive` treats a
    single file as an archive regardless of its extension.

    Attributes:
        root: The path that file names are relative to: `source`, or its parent for a single non-archive file.
        file_names: The sorted relative POSIX paths of the files.
        file_stamps: For a bucket, each file's change token, which is derived from the file's content.
        errors: One message for each unreadable directory or broken link. Each may conceal any number of images.
    """

    def __init__(self, source: StoragePath, *, is_archive: bool = False) -> None:
        self.source = source
        self.root = source
        self.errors: list[str] = []
        self.file_stamps: dict[str, str] = {}
        self._spool = Spool()
        self._spooled_files: dict[str, SpoolSlice] = {}
        self._subdirectories: dict[str, set[str]] = defaultdict(set)  # by parent directory
        self._unpacked_bytes = 0
        self._max_unpacked_bytes = 0
        self._is_archive = source.exists() and (is_archive or bool(archive.ARCHIVE_NAME_PATTERN.fullmatch(source.name)))
        if self._is_archive:
            with source.open() as file:
                self._max_unpacked_bytes = archive.compute_unpacked_limit(file)
                names = self._unpack_archive(file, "", source)
        elif source.exists():
            self.root = source.parent
            names = [source.name]
        elif source.is_local:
            names = list(self._walk_directory(Path(str(source)), "", ()))
        else:
            self.file_stamps = source.list_files()
            names = list(self.file_stamps)
        self.file_names = sorted(name for name in names if self.is_single_file or not _HIDDEN_PATH_PATTERN.search(name))
        if not self.file_names:
            raise InputError(f"the source {source} does not exist, or is empty")

    @property
    def is_single_file(self) -> bool:
        """Whether the source is one non-archive file."""
        return self.root is not self.source

    @property
    def is_remote(self) -> bool:
        """Whether opening a file may require a download."""
        return not (self.root.is_local or self._spooled_files.keys() >= set(self.file_names))

    def __contains__(self, name: str) -> bool:
        index = bisect.bisect_left(self.file_names, name)
        return self.file_names[index : index + 1] == [name]

    def format_path(self, name: str) -> str:
        """Return the full path of `name`, for use in messages."""
        return f"{self.root}/{name}".removesuffix("/")

    def open_file(self, name: str) -> BinaryIO:
        """Open the spooled copy of `name` if there is one, and otherwise the original."""
        if name in self._spooled_files:
            return self._spooled_files[name].open()
        if self._is_archive:
            raise PathNotFoundError(f"there is no file {self.format_path(name)}")
        return (self.root / name).open()

    def read_file(self, name: str, max_bytes: int) -> bytes:
        """Return the content of `name`. Raise `InputError` if the file is larger than `max_bytes`."""
        with self.open_file(name) as stream:
            return read_with_size_limit(stream, max_bytes, self.format_path(name))

    def cache_file(self, name: str) -> None:
        """Download and decompress `name` into the spool if necessary, so that reopening and seeking are cheap."""
        with self.open_file(name) as file:
            max_bytes = archive.compute_unpacked_limit(file)
            decompressed = archive.open_decompressed(file)
            if decompressed is not file or not (self.root.is_local or name in self._spooled_files):
                origin = self.format_path(name)
                reader = archive.SizeLimitedReader(decompressed, max_bytes, origin)
                self._spooled_files[name] = self._spool.append(archive.iter_chunks(reader, origin))

    def list_subdirectories(self, directory: str) -> list[str]:
        """Return the names of the immediate subdirectories of `directory`, including empty ones."""
        names = set(self._subdirectories[directory])
        if not (self.root.is_local or self._is_archive):
            names.update((self.root / directory if directory else self.root).list_directories())
        return sorted(name for name in names if name and not _HIDDEN_PATH_PATTERN.search(name))

    def unpack_archives(self) -> None:
        """Replace each archive in the tree with a directory, so that `train.zip` becomes `train/`."""
        names = set(self.file_names)
        for name in self.file_names:
            if match := archive.ARCHIVE_NAME_PATTERN.fullmatch(name):
                with self.open_file(name) as file:
                    if not self._is_archive:  # nested archives count against the limit of the outer archive
                        self._max_unpacked_bytes += archive.compute_unpacked_limit(file)
                    names.update(self._unpack_archive(file, f"{match[1]}/", self.format_path(name)))
                names.remove(name)
        self.file_names = sorted(name for name in names if not _HIDDEN_PATH_PATTERN.search(name))

    def _register_directory(self, path: str) -> None:
        self._subdirectories[posixpath.dirname(path)].add(posixpath.basename(path))

    def _unpack_archive(self, file: BinaryIO, prefix: str, origin: object) -> list[str]:
        """Copy the members of `file` into the spool, and return their names with `prefix` prepended."""
        names = set()
        link_targets = {}
        for member in archive.iter_members(file, self._max_unpacked_bytes - self._unpacked_bytes, origin):
            name = prefix + member.name
            self._register_directory(name if member.is_directory else posixpath.dirname(name))
            if member.content:
                self._spooled_files[name] = self._spool.append(archive.iter_chunks(member.content, origin))
                self._unpacked_bytes += self._spooled_files[name].size
                self.file_stamps.pop(name, None)
                names.add(name)
            elif member.link_target:
                link_targets[name] = prefix + member.link_target
        for name, target in link_targets.items():
            if target in names:
                self._spooled_files[name] = self._spooled_files[target]
                names.add(name)
            elif not _HIDDEN_PATH_PATTERN.search(name):
                self.errors.append(f"{self.format_path(name)} is a link whose target is not a file in the archive")
        return list(names)

    def _walk_directory(self, directory: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
        """Yield the files under `directory`, skipping symlink cycles and trainyard's output directories.

        Unlike `StoragePath.list_files`, this records broken links and unreadable directories in `errors`.
        """
        real_path = Path(os.path.realpath(directory))
        try:
            entries = list(os.scandir(directory))
        except OSError as error:
            if prefix:
                self.errors.append(f"{directory} cannot be read: {error.strerror}")
            return
        is_cycle = any(ancestor.is_relative_to(real_path) for ancestor in ancestors)
        is_output_directory = bool(prefix) and any(entry.name == LEASE_FILE for entry in entries)
        if is_cycle or is_output_directory:
            return
        self._register_directory(prefix.removesuffix("/"))
        for entry in entries:
            if _HIDDEN_PATH_PATTERN.search(entry.name):
                continue
            if entry.is_symlink() and not Path(entry).exists():
                self.errors.append(f"{entry.path} is a link to {Path(entry).readlink()}, which is missing")
            elif entry.is_dir():
                yield from self._walk_directory(Path(entry), f"{prefix}{entry.name}/", (*ancestors, real_path))
            elif entry.is_file():
                yield prefix + entry.name


def read_with_size_limit(stream: BinaryIO, max_bytes: int, origin: object) -> bytes:
    """Read all of the seekable `stream`. Raise an `InputError` that names `origin` if its size exceeds `max_bytes`."""
    size = stream.seek(0, io.SEEK_END)
    if size > max_bytes:
        raise InputError(f"{origin} is larger than the limit of {max_bytes // 2**20} MiB")
    stream.seek(0)
    return stream.read(size)


def list_sidecar_label_paths(source: StoragePath) -> list[StoragePath]:
    """Return the paths where TF-Slim writes `labels.txt`: the records' directory and its parent.

    Either path may be outside `source`.
    """
    directory = source.parent if source.exists() else source
    return [directory / "labels.txt", directory.parent / "labels.txt"]


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC form, with undecodable bytes escaped.

    macOS stores file names in decomposed form, and a POSIX file name need not be valid UTF-8.
    """
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))
