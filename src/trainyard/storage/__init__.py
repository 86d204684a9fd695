"""Reads and writes files and step outputs on the local file system or in an S3 store."""

from pathlib import Path

from trainyard.errors import InputError
from trainyard.storage.path import LocalPath, PathNotFoundError, StorageError, StoragePath
from trainyard.storage.uri import S3_SCHEMES, RedactedUri

__all__ = ["PathNotFoundError", "RedactedUri", "StorageError", "StoragePath", "is_s3_uri", "parse_storage_path"]


def is_s3_uri(reference: str | RedactedUri) -> bool:
    """Return whether `reference` starts with s3:// or minio://. The rest of the URI is not validated."""
    return str(reference).lstrip().lower().startswith(tuple(f"{scheme}://" for scheme in S3_SCHEMES))


def parse_storage_path(reference: str | Path | RedactedUri) -> StoragePath:
    """Parse a local path or an s3:// or minio:// URI. Raise `InputError` for any other `reference`."""
    uri = RedactedUri.parse(reference)
    if uri.is_http:
        raise InputError(f"{uri.scheme}:// is not supported here: use a path, or an s3:// or minio:// URI")
    if uri.scheme:
        from trainyard.storage.s3.path import S3Path

        return S3Path.parse(str(uri))
    return LocalPath.parse(str(uri))
