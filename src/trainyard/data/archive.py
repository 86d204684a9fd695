"""Stream zip and tar archives under size limits. No member is extracted to a path that the archive specifies.

Throughout this module, `origin` identifies the file in error messages.
"""

import bz2
import io
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import IO, BinaryIO, NamedTuple, cast

from isal import igzip, isal_zlib

from trainyard.errors import InputError

ARCHIVE_NAME_PATTERN = re.compile(r"(.+)\.(zip|tar|tgz|tbz2|txz|tar\.gz|tar\.bz2|tar\.xz)", re.IGNORECASE)
MAX_MEMBERS = 20_000_000
MAX_COMPRESSION_RATIO = 200  # about 1.1 for photographs, and 1,000 for a decompression bomb
_MIN_UNPACKED_LIMIT_BYTES = 256 * 2**20
_MAX_READ_BYTES = 64 * 2**20  # tarfile reads a header in one call, regardless of its declared size

_CORRUPT_STREAM_ERRORS = (
    EOFError,
    OSError,
    lzma.LZMAError,
    zlib.error,
    cast(type[Exception], isal_zlib.error),
    tarfile.TarError,
    zipfile.BadZipFile,
)
_DECOMPRESSOR_BY_MAGIC = {b"\x1f\x8b\x08": igzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UTF8_FLAG = 0x800
#: With any other method, zipfile decompresses a whole read into memory before it applies the declared size.
_SAFE_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class ArchiveMember(NamedTuple):
    """A regular file, directory or link in an archive."""

    name: str
    content: IO[bytes] | None = None  # set for a regular file; valid until the next member is requested
    is_directory: bool = False
    link_target: str | None = None  # set for a link: the name of the target member


class SizeLimitedReader:
    """A stream wrapper that raises `InputError` beyond `max_bytes`.

    The limit applies to the decompressor's output, because a tar header can be as large a bomb as a member.
    """

    def __init__(self, stream: BinaryIO, max_bytes: int, origin: object) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self._origin = origin

    def read(self, size: int) -> bytes:
        if size > _MAX_READ_BYTES:
            raise InputError(f"{self._origin} has a header of more than {_MAX_READ_BYTES // 2**20} MiB")
        content = self._stream.read(size)
        check_unpacked_size(self.tell(), self._max_bytes, self._origin)
        return content

    def seek(self, position: int) -> int:
        check_unpacked_size(position, self._max_bytes, self._origin)
        return self._stream.seek(position)

    def tell(self) -> int:
        return self._stream.tell()


def check_unpacked_size(size: int, max_bytes: int, origin: object) -> None:
    """Raise `InputError` if `size` exceeds `max_bytes`."""
    if size > max_bytes:
        raise InputError(f"{origin} unpacks to more than {max_bytes // 2**20:,} MiB, the limit for a file of its size")


def compute_unpacked_limit(file: BinaryIO) -> int:
    """Return the maximum number of bytes that `file` may decompress to, and rewind `file`."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return max(_MIN_UNPACKED_LIMIT_BYTES, MAX_COMPRESSION_RATIO * size)


def open_decompressed(file: BinaryIO) -> BinaryIO:
    """Wrap `file` in a gzip, bzip2 or xz decompressor. Return `file` itself if it is not compressed."""
    header = file.read(8)
    file.seek(0)
    for magic, open_decompressor in _DECOMPRESSOR_BY_MAGIC.items():
        if header.startswith(magic):
            return cast(BinaryIO, open_decompressor(file))  # type: ignore[operator]
    return file


def iter_chunks(stream: IO[bytes] | SizeLimitedReader, origin: object) -> Iterator[bytes]:
    """Yield the rest of `stream` in 1 MiB chunks. Raise `InputError` if decompression fails."""
    try:
        while chunk := stream.read(2**20):
            yield chunk
    except _CORRUPT_STREAM_ERRORS as error:
        raise InputError(f"{origin} is not a valid archive or compressed file: {error}") from None


def iter_members(file: BinaryIO, max_bytes: int, origin: object) -> Iterator[ArchiveMember]:
    """Yield the members of a zip or tar archive.

    Raises:
        InputError: The archive is corrupt, decompresses to more than `max_bytes`, has more than `MAX_MEMBERS`
            members, or has a member whose path is absolute or contains `..`.
    """
    iter_format_members = _iter_zip_members if file.read(2) == b"PK" else _iter_tar_members
    file.seek(0)
    try:
        for index, member in enumerate(iter_format_members(file, max_bytes, origin)):
            path = PurePosixPath(member.name)
            if index == MAX_MEMBERS:
                raise InputError(f"{origin} exceeds the limit of {MAX_MEMBERS:,} members")
            if path.is_absolute() or ".." in path.parts:
                raise InputError(f"{origin} has a member that points outside the archive: {member.name!r}")
            yield member._replace(name=str(path))
    except (*_CORRUPT_STREAM_ERRORS, NotImplementedError, ValueError) as error:
        raise InputError(f"{origin} is not a valid zip or tar archive: {error}") from None


def _iter_tar_members(file: BinaryIO, max_bytes: int, origin: object) -> Iterator[ArchiveMember]:
    stream = SizeLimitedReader(open_decompressed(file), max_bytes, origin)
    with tarfile.open(fileobj=cast(BinaryIO, stream), mode="r:") as archive:
        for member in archive:
            if member.isdir():
                yield ArchiveMember(member.name, is_directory=True)
            elif member.issym() or member.islnk():
                base_directory = posixpath.dirname(member.name) if member.issym() else ""
                link_target = posixpath.normpath(posixpath.join(base_directory, member.linkname))
                yield ArchiveMember(member.name, link_target=link_target)
            elif member.isfile() and not member.issparse():
                check_unpacked_size(member.offset_data + member.size, max_bytes, origin)
                yield ArchiveMember(member.name, archive.extractfile(member))
            else:
                raise InputError(f"{origin} has a link or special file: {member.name!r}")
        # tarfile treats a missing or corrupt header as the end, but a complete archive ends with a block of zeros.
        has_end_block = stream.tell() - archive.offset == tarfile.BLOCKSIZE
    # Consume the whole stream, because gzip verifies its checksum only at the end.
    nonzero_byte_count = sum(len(chunk) - chunk.count(0) for chunk in iter_chunks(stream, origin))
    if not has_end_block or nonzero_byte_count:
        raise tarfile.ReadError("the archive is truncated or has a corrupt header")


def _iter_zip_members(file: BinaryIO, max_bytes: int, origin: object) -> Iterator[ArchiveMember]:
    with zipfile.ZipFile(file) as archive:
        # Checking the declared sizes suffices, because zipfile never returns more than `file_size` bytes.
        check_unpacked_size(sum(member.file_size for member in archive.infolist()), max_bytes, origin)
        for member in archive.infolist():
            name = _decode_zip_name(member)
            if name.endswith("/"):
                yield ArchiveMember(name, is_directory=True)
                continue
            if member.flag_bits & _ZIP_ENCRYPTED_FLAG or member.compress_type not in _SAFE_ZIP_METHODS:
                raise InputError(
                    f"{origin} is encrypted or uses a compression method other than Deflate; extract the archive first"
                )
            with archive.open(member) as content:
                yield ArchiveMember(name, content)


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Return the member's POSIX path.

    macOS and Linux tools write UTF-8 without setting the UTF-8 flag, and some Windows tools write backslashes.
    """
    name = member.filename
    if not member.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
