"""Reads the state of a published location: its current version, its history, and its stored versions."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from trainyard.errors import CorruptDataError, InputError
from trainyard.schemas.results.model import ModelIdentity, ModelMetadata
from trainyard.schemas.results.registry import (
    PublishResult,
    VersionChange,
    VersionJournal,
    VersionResult,
    VersionsResult,
)
from trainyard.schemas.results.release import ModelVersionMetadata, ProductionModel
from trainyard.storage.documents import RESULT_FILE, BaseResult
from trainyard.storage.model_repository import TRITON_CONFIG_FILE, format_version_directory, read_pinned_version
from trainyard.storage.path import PathNotFoundError, StoragePath
from trainyard.storage.reader import ArtifactReader

log = logging.getLogger(__name__)

JOURNAL_FILE = "history.json"


@dataclass(frozen=True)
class CurrentVersion:
    """The version that config.pbtxt pins, with the history that led to it."""

    location: StoragePath
    result: PublishResult
    #: Whether the location's result.json, and possibly its manifest, predate the last change.
    has_stale_files: bool = False

    @classmethod
    def read(cls, location: StoragePath) -> Self | None:
        """Return the current version, or None if nothing is published at `location`. This writes nothing."""
        while True:
            pinned_version = read_pinned_version(location)
            recorded, journal = _read_recorded_result(location), _read_journal(location)
            if pinned_version == read_pinned_version(location):  # otherwise a concurrent command has just committed
                break
        recorded_changes = recorded.switches if recorded else []
        changes = _select_committed_changes(location, pinned_version, recorded_changes, journal)
        if changes == recorded_changes:
            return cls(location, recorded) if recorded else None
        metadata = _read_version_metadata(location, changes)
        return cls(location, build_publish_result(metadata, changes), has_stale_files=True)

    @classmethod
    def read_required(cls, location: StoragePath) -> Self:
        """Return the current version. Raise `InputError` if nothing is published at `location`."""
        if not (current := cls.read(location)):
            raise InputError(f"nothing is published at {location}")
        return current

    @property
    def production(self) -> ProductionModel:
        return ProductionModel(
            location=str(self.location),
            version=self.result.version,
            date=self.result.date,
            identity=self.result.model_metadata.identity,
        )

    @property
    def hold(self) -> VersionChange | None:
        """The rollback that holds this version until a person releases it, or None."""
        return self.result.hold

    @property
    def rolled_back_identities(self) -> dict[int, ModelIdentity]:
        """The model of each rolled-back version, by number, including versions whose directories were deleted."""
        rolled_back = self.result.rolled_back
        changes = (self.add_identity(change) for change in self.result.switches if change.version in rolled_back)
        return {change.version: change.identity for change in changes if change.identity}

    def add_identity(self, change: VersionChange) -> VersionChange:
        """Return `change` with the `identity` of its version, if it is a publish that did not record one."""
        if change.by != "publish" or change.identity or not (version := self.open_version(change.version)):
            return change
        return change.model_copy(update={"identity": version.result.model_metadata.identity})

    def open_version(self, number: int) -> ArtifactReader[VersionResult] | None:
        """Open the files and the result of version `number`. Return None if it is deleted or its result is corrupt."""
        return _open_version(self.location, number)

    def open_files(self) -> ArtifactReader[Any]:
        """Open the version's immutable directory, or the location's root if the version has no directory."""
        version = self.open_version(self.result.version) if self.result.version else None
        return version or ArtifactReader(self.location, self.result)


def list_versions(location: StoragePath) -> VersionsResult:
    current = CurrentVersion.read_required(location)
    if current.has_stale_files:
        log.warning(
            "%s and the manifest in %s are out of date; the next publish or rollback updates them",
            RESULT_FILE,
            location,
        )
    published = [version.result for version in map(current.open_version, current.result.history) if version]
    if current.result.version and current.result.version not in [version.version for version in published]:
        log.warning(
            "the current version, %d, is missing from %s, so no server can start; `trainyard rollback` selects another",
            current.result.version,
            location,
        )
    return VersionsResult(
        location=str(location),
        current=current.result.version,
        published=published,
        rolled_back=current.result.rolled_back,
        switches=current.result.switches,
        hold=current.hold,
    )


def build_publish_result(metadata: ModelVersionMetadata, changes: list[VersionChange]) -> PublishResult:
    """Build the result of a location with the history `changes`, whose last version `metadata` describes."""
    return PublishResult(
        **extract_metadata_fields(metadata),
        version=changes[-1].version,
        folder=format_version_directory(changes[-1].version),
        history=sorted({change.version for change in changes}),
        switches=changes,
    )


def extract_metadata_fields(metadata: ModelVersionMetadata) -> dict[str, Any]:
    """Return the fields that describe the model, without those that describe one artifact, such as its `files`."""
    names = ModelVersionMetadata.model_fields.keys() - BaseResult.model_fields.keys()
    return {name: getattr(metadata, name) for name in [*names, "inputs"]}


def _select_committed_changes(
    location: StoragePath, pinned_version: int | None, recorded: list[VersionChange], journal: list[VersionChange]
) -> list[VersionChange]:
    """Return the history that ends at `pinned_version`, given the changes in result.json and in the journal.

    A command writes the journal, then config.pbtxt, then result.json. A change that only the journal has is therefore
    committed exactly if its version is pinned.
    """
    if not pinned_version:
        return recorded
    is_journal_committed = bool(journal) and journal[-1].version == pinned_version
    changes = max(recorded, journal if is_journal_committed else journal[:-1], key=len)
    if changes and changes[-1].version == pinned_version:
        return changes
    # A user has edited the pin, or trainyard 0.2, which had no journal, was interrupted.
    if any(change.version == pinned_version for change in changes):
        rollback = VersionChange(version=pinned_version, date=None, by="rollback", replaced=changes[-1].version)
        edit_fields = {"holds": True, "reason": f"{TRITON_CONFIG_FILE} was edited"} if journal else {}
        return [*changes, rollback.model_copy(update=edit_fields)]
    if version := _open_version(location, pinned_version):
        # trainyard 0.2 stored the model of a format 1 location under the preceding number.
        is_migration = not changes and _open_version(location, pinned_version - 1)
        changes = [VersionChange(version=pinned_version - 1, date=None, by="publish")] if is_migration else changes
        return [*changes, VersionChange(version=pinned_version, date=version.result.date, by="publish")]
    return changes


def _read_version_metadata(location: StoragePath, changes: list[VersionChange]) -> ModelVersionMetadata:
    """Return the metadata of the last version in `changes`. Of a deleted version, only the identity is known."""
    number = changes[-1].version
    if version := _open_version(location, number):
        return version.result
    identity = next((change.identity for change in changes if change.version == number and change.identity), None)
    return ModelVersionMetadata(kind="version", model=ModelMetadata(identity=identity) if identity else None)


def _read_recorded_result(location: StoragePath) -> PublishResult | None:
    with suppress(PathNotFoundError):
        return ArtifactReader.open(location, PublishResult).result
    return None


def _read_journal(location: StoragePath) -> list[VersionChange]:
    # After a finished command, result.json has the same changes, so a lost journal is not an error.
    with suppress(PathNotFoundError, CorruptDataError):
        return VersionJournal.parse_document((location / JOURNAL_FILE).read(), location / JOURNAL_FILE).switches
    return []


def _open_version(location: StoragePath, number: int) -> ArtifactReader[VersionResult] | None:
    try:
        return ArtifactReader.open(location / format_version_directory(number), VersionResult)
    except PathNotFoundError:
        return None
    except CorruptDataError as error:
        log.warning("ignoring version %d: %s", number, error)
        return None
