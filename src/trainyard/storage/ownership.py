"""Records which process may write to an output directory, and which files in the directory trainyard wrote."""

import secrets
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from pydantic import ConfigDict, Field, ValidationError

from trainyard.errors import InputError, TrainyardError
from trainyard.storage.documents import FrozenModel
from trainyard.storage.path import PathNotFoundError, StoragePath

LEASE_FILE = ".trainyard.json"
MANIFEST_FILE = ".trainyard-files.json"
#: Matches any content. It is recorded for progress files, which are overwritten repeatedly and validate themselves.
WILDCARD_DIGEST = "*"


class LeaseLostError(TrainyardError):
    """A newer writer has acquired the lease of an output directory."""

    @classmethod
    def from_location(cls, location: StoragePath) -> Self:
        return cls(f"another process has started writing to {location}, so this process is stopping")


class FileConflictError(InputError):
    """A file or directory that trainyard must not replace has a name that the step needs."""

    @classmethod
    def from_path(cls, path: StoragePath, reason: str = "was not written by trainyard") -> Self:
        return cls(f"{path} {reason}; move it or choose another output")


class WriteLease(FrozenModel):
    """The permission to write to an output directory.

    S3 has no locks, so the newest writer overwrites the lease file, and older writers stop when they read it.
    """

    model_config = ConfigDict(populate_by_name=True)

    kind: str
    writer_id: str = Field(
        default_factory=lambda: secrets.token_hex(16), validation_alias="writer", serialization_alias="writer"
    )
    #: Orders the successive leaders of a distributed job, which all have the same `writer_id`.
    term: int = 0
    #: Glob patterns of the files that a `RunWriter` owns.
    file_patterns: list[str] = Field(default_factory=list, validation_alias="names", serialization_alias="names")

    @classmethod
    def read(cls, location: StoragePath) -> Self | None:
        """Return the current lease of the directory `location`, or None if the directory has no lease file."""
        try:
            return cls.model_validate_json((location / LEASE_FILE).read())
        except PathNotFoundError:
            return None
        except ValidationError:
            raise InputError(f"{location / LEASE_FILE} is corrupt; choose another output") from None

    def write(self, location: StoragePath) -> None:
        (location / LEASE_FILE).write(self.model_dump_json(by_alias=True).encode())


class _ManifestDocument(FrozenModel):
    digests: dict[str, list[str]]
    stamps: dict[str, str]  # the change token of each file


class FileManifest:
    """The digests of the files that trainyard wrote to a directory.

    A writer records each file before writing it, so the manifest also covers the files of a killed process.
    """

    def __init__(self, location: StoragePath) -> None:
        self._location = location
        self._digests: defaultdict[str, set[str]] = defaultdict(set)
        # The change tokens of files that are known to match their digest, so that the files are not read again.
        self._change_tokens: dict[str, str] = {}

    def load(self) -> None:
        """Merge the stored manifest into this one."""
        # Ignoring a missing or corrupt manifest is safe: fewer files then count as owned.
        with suppress(PathNotFoundError, ValidationError):
            document = _ManifestDocument.model_validate_json((self._location / MANIFEST_FILE).read())
            for name, digests in document.digests.items():
                self._digests[name].update(digests)
            self._change_tokens = document.stamps | self._change_tokens

    def add_digests(self, digests: Mapping[str, str]) -> None:
        for name, digest in digests.items():
            self._digests[name].add(digest)

    def save(self) -> None:
        document = _ManifestDocument(
            digests={name: sorted(digests) for name, digests in sorted(self._digests.items())},
            # An S3 change token depends on the content. A local one is a modification time, which an edit can preserve.
            stamps={} if self._location.is_local else self._change_tokens,
        )
        (self._location / MANIFEST_FILE).write(document.model_dump_json().encode())

    def reset(self, digests: Mapping[str, str], change_tokens: Mapping[str, str]) -> None:
        """Save a manifest of only the files in `digests`, which releases all other names to the user."""
        self._digests = defaultdict(set, {name: {digest} for name, digest in digests.items()})
        self._change_tokens = {name: change_tokens[name] for name in digests if name in change_tokens}
        self.save()

    def is_owned(self, name: str, change_token: str) -> bool:
        """Return whether trainyard wrote the file `name`, and the file is unmodified."""
        if name not in self._digests:
            return False
        if self._change_tokens.get(name) == change_token or WILDCARD_DIGEST in self._digests[name]:
            return True
        try:
            digest = (self._location / name).compute_digest()
        except PathNotFoundError:
            return True  # a concurrent writer has just deleted the file
        if digest not in self._digests[name]:
            self.load()  # a concurrent writer may have just replaced the file
        if digest not in self._digests[name]:
            return False
        self._change_tokens[name] = change_token
        return True

    def check_ownership(self, name: str, change_token: str) -> None:
        """Raise `FileConflictError` if the file `name` is not owned and still exists.

        A concurrent writer may have deleted the file since the directory was listed.
        """
        file = self._location / name
        if self.is_owned(name, change_token) or not file.exists():
            return
        if name in self._digests:
            raise FileConflictError.from_path(file, "has changed since trainyard wrote it")
        raise FileConflictError.from_path(file)
