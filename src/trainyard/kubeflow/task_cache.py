"""Prevents KFP's cache from serving deleted outputs. KFP never checks that cached outputs still exist.

Each cacheable task writes a manifest of its output files. The manifests are in a directory that is named after a
random token, and that name is part of the task's inputs. While every listed file exists, preflight reuses the token
and the cache hits. Otherwise preflight generates a new token.
"""

import secrets
from collections.abc import Iterator
from contextlib import suppress

from pydantic import ValidationError

from trainyard.storage import parse_storage_path
from trainyard.storage.documents import FrozenModel, compute_json_digest
from trainyard.storage.path import PathNotFoundError, StoragePath

CACHE_DIRECTORY_NAME = "trainyard-cache"
# The token file is older than every manifest, so an age-based lifecycle rule deletes it first.
# Otherwise a token whose manifests have expired would appear valid.
_TOKEN_FILE = "token"


class CacheManifest(FrozenModel):
    """The record of one successful execution of a cacheable task."""

    #: The task's `task_config` input. KFP's cache hits only if a later run passes the same value.
    task_config: str
    output_uri: str
    #: The file names that exist under each URI, or that KFP is about to upload there.
    files: dict[str, list[str]]


def resolve_manifest_directory(cache_directory: StoragePath, fingerprint: str) -> StoragePath:
    """Return the manifest directory for `fingerprint`: the current one if its files exist, otherwise a new one."""
    entry = cache_directory / fingerprint
    with suppress(PathNotFoundError, ValidationError):
        directory = entry / (entry / _TOKEN_FILE).read().decode()
        if all(map(_has_all_files, _iter_manifests(directory))):
            return directory
    token = secrets.token_hex(8)
    (entry / _TOKEN_FILE).write(token.encode())
    return entry / token


def find_cache_manifest(manifest_directory: StoragePath) -> CacheManifest | None:
    """Return the manifest of a task that has succeeded with `manifest_directory`, or None if no task has."""
    return next(_iter_manifests(manifest_directory), None)


def write_cache_manifest(manifest_directory: str, manifest: CacheManifest) -> None:
    name = f"{compute_json_digest(manifest.output_uri)[:16]}.json"
    (parse_storage_path(manifest_directory) / name).write(manifest.model_dump_json().encode())


def _iter_manifests(directory: StoragePath) -> Iterator[CacheManifest]:
    return (CacheManifest.model_validate_json((directory / name).read()) for name in directory.list_files())


def _has_all_files(manifest: CacheManifest) -> bool:
    return all(set(names) <= parse_storage_path(uri).list_files().keys() for uri, names in manifest.files.items())
