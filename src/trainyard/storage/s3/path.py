"""The `StoragePath` implementation for S3 stores, which verifies every write."""

import bisect
import hashlib
import io
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import BinaryIO, Self

from minio import Minio
from minio.commonconfig import CopySource
from minio.datatypes import Object
from minio.error import S3Error
from minio.helpers import check_bucket_name

from trainyard.errors import InputError
from trainyard.storage.path import CHUNK_BYTES, StoragePath, generate_temporary_name
from trainyard.storage.s3.client import ConditionalWriteError, LostWriteError, get_client, if_none_match

_PART_BYTES = 32 * 2**20
_HADOOP_MARKER_SUFFIX = "_$folder$"
_DIRECTORY_CONTENT_TYPES = ("application/x-directory", "httpd/unix-directory")


@dataclass(frozen=True, eq=False)
class S3Path(StoragePath):
    """An object, or the objects below a prefix. Directory markers do not count as files."""

    scheme: str
    bucket: str
    #: The key, split at each slash. `//` produces an empty segment.
    segments: tuple[str, ...]
    is_local = False

    @classmethod
    def parse(cls, uri: str) -> Self:
        scheme, _, path = uri.partition("://")
        bucket, *segments = path.rstrip("/").split("/")
        try:
            check_bucket_name(bucket, strict=True)
        except ValueError:
            raise InputError(f"{bucket!r} is not a valid bucket name") from None
        return cls(scheme, bucket, tuple(segments))

    @property
    def key(self) -> str:
        return "/".join(self.segments)

    @property
    def canonical_path(self) -> str:
        return str(replace(self, scheme="s3"))

    @property
    def parent(self) -> Self:
        return replace(self, segments=self.segments[:-1])

    def collapse_slashes(self) -> Self:
        return replace(self, segments=tuple(filter(None, self.segments)))

    def __str__(self) -> str:
        return "/".join([f"{self.scheme}://{self.bucket}", *self.segments])

    def __truediv__(self, name: str) -> Self:
        return replace(self, segments=(*self.segments, *name.split("/")))

    def get_change_token(self) -> str | None:
        def fetch_change_token(sdk: Minio) -> str | None:
            # This uses a listing, because a denied HEAD request has no response body with the error code.
            entries = sdk.list_objects(self.bucket, self.key)
            entry = next((entry for entry in entries if entry.object_name == self.key), None)
            if entry is None or (entry.size == 0 and self._is_directory_marker(sdk)):
                return None
            return _format_change_token(entry)

        return self._run("read", fetch_change_token) if self.segments and self.segments[-1] else None

    def list_files(self) -> dict[str, str]:
        tokens = self._list_entries(recursive=True)
        names = list(tokens)

        def is_directory_marker(name: str) -> bool:
            if not tokens[name].startswith("0:"):
                return False
            index = bisect.bisect_left(names, f"{name}/")
            has_children = index < len(names) and names[index].startswith(f"{name}/")
            return has_children or name.endswith(_HADOOP_MARKER_SUFFIX)

        return {name: token for name, token in tokens.items() if not (name.endswith("/") or is_directory_marker(name))}

    def list_directories(self) -> list[str]:
        return [name.removesuffix("/") for name in self._list_entries(recursive=False) if name.endswith("/")]

    def open(self) -> BinaryIO:
        stream = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
        self._download(stream)
        return stream

    def read(self) -> bytes:
        buffer = io.BytesIO()
        self._download(buffer)
        return buffer.getvalue()

    def write_stream(self, stream: BinaryIO) -> None:
        def compute_source_digest() -> bytes:
            stream.seek(0)
            return _compute_digest(stream)

        def upload_object(sdk: Minio) -> None:
            size = stream.seek(0, io.SEEK_END)
            stream.seek(0)
            response = sdk.put_object(self.bucket, self.key, stream, size, part_size=_PART_BYTES)
            self._verify_write(sdk, size, response.etag, compute_source_digest)

        self._check_key_is_preserved()
        self._run("write", upload_object)

    def write_exclusive(self, content: bytes) -> None:
        token = if_none_match.set(True)
        try:
            self.write(content)
        except ConditionalWriteError as error:
            if_none_match.set(False)
            if not error.object_exists:
                self.write(content)
            elif self.read() != content:  # equal if a previous attempt succeeded but its response was lost
                raise InputError(f"{self} was written by another process; move it or choose another output") from None
        finally:
            if_none_match.reset(token)

    def delete(self) -> None:
        self._run("delete", lambda sdk: sdk.remove_object(self.bucket, self.key))

    def copy_to(self, target: Self) -> None:
        # `copy_object` sends a second HEAD request for the source, but does not return the size. The size is the only
        # evidence in `_verify_write` that comes from the source rather than from the copy's acknowledgment.
        size = self._run("read", lambda sdk: sdk.stat_object(self.bucket, self.key).size)

        def copy_object(sdk: Minio) -> None:
            response = sdk.copy_object(target.bucket, target.key, CopySource(self.bucket, self.key))
            target._verify_write(sdk, size, response.etag, lambda: self._download_digest(sdk))

        target._check_key_is_preserved()
        target._run("write", copy_object)

    def delete_tree(self) -> None:
        for name in self.list_files():
            (self / name).delete()

    @property
    def _prefix(self) -> str:
        return "".join(f"{segment}/" for segment in self.segments)

    def _list_entries(self, *, recursive: bool) -> dict[str, str]:
        """Return change tokens by relative name, sorted. The SDK's entries are not kept: each takes a kilobyte."""
        prefix = self._prefix

        def list_change_tokens(sdk: Minio) -> dict[str, str]:
            entries = sdk.list_objects(self.bucket, prefix, recursive=recursive)
            tokens = ((str(entry.object_name), _format_change_token(entry)) for entry in entries)
            # For the prefix `/a/`, SeaweedFS returns the keys below `a/`.
            return {key.removeprefix(prefix): token for key, token in tokens if key.startswith(prefix)}

        return {name: token for name, token in sorted(self._run("list", list_change_tokens).items()) if name}

    def _is_directory_marker(self, sdk: Minio) -> bool:
        """Return whether this empty object represents a directory, as s3fs and other gateways create them."""
        if next(sdk.list_objects(self.bucket, self._prefix), None):
            return True
        metadata = self._fetch_metadata(sdk)
        return metadata is not None and str(metadata.content_type).startswith(_DIRECTORY_CONTENT_TYPES)

    def _check_key_is_preserved(self) -> None:
        """Raise `InputError` if the key has `//` and the store drops one of the slashes, as SeaweedFS does.

        A write would then replace an object that no listing of this path shows.
        """
        checked_buckets = get_client().key_preserving_buckets
        if "" not in self.segments or self.bucket in checked_buckets:
            return
        probe = self.parent / generate_temporary_name()
        self._run("write", lambda sdk: sdk.put_object(self.bucket, probe.key, io.BytesIO(b"probe"), len(b"probe")))
        try:
            if not probe.exists():
                raise InputError(f"cannot write {self}: the store collapses // in a key; remove the extra slash")
        finally:
            probe.delete()
        checked_buckets.add(self.bucket)

    def _verify_write(
        self, sdk: Minio, size: int | None, etag: str | None, compute_source_digest: Callable[[], bytes]
    ) -> None:
        """Raise `LostWriteError` unless the store holds the object whose write it acknowledged with `etag`.

        The store has checked the content against the digest in each request. If the stored object's ETag differs from
        `etag`, the object is downloaded and compared with the source, so no ETag is assumed to be an MD5 digest.
        """
        metadata = self._fetch_metadata(sdk)
        if metadata is None:
            raise LostWriteError("the store acknowledged the write, but the object does not exist")
        if metadata.size != size:
            raise LostWriteError(f"the store acknowledged {size} bytes, but the object has {metadata.size}")
        if not (etag and metadata.etag == etag) and self._download_digest(sdk) != compute_source_digest():
            raise LostWriteError("the store acknowledged the write, but the object has different content")

    def _fetch_metadata(self, sdk: Minio) -> Object | None:
        try:
            return sdk.stat_object(self.bucket, self.key)
        except S3Error as error:
            if error.code == "NoSuchKey":
                return None
            raise

    def _download_digest(self, sdk: Minio) -> bytes:
        with sdk.get_object(self.bucket, self.key) as response:
            return _compute_digest(response)

    def _download(self, target: BinaryIO) -> None:
        def download_object(sdk: Minio) -> None:
            target.seek(0)
            target.truncate()
            with sdk.get_object(self.bucket, self.key) as response:
                shutil.copyfileobj(response, target, CHUNK_BYTES)

        self._run("read", download_object)
        target.seek(0)

    def _run[T](self, verb: str, operation: Callable[[Minio], T]) -> T:
        return get_client().run(operation, verb, str(self))


def _compute_digest(stream: BinaryIO | io.IOBase) -> bytes:
    return hashlib.file_digest(stream, "sha256").digest()  # type: ignore[call-overload]


def _format_change_token(entry: Object) -> str:
    return f"{entry.size}:{entry.etag}"
