"""Results of the publish, rollback and versions steps, which describe a published location."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from trainyard.schemas.results.model import ModelIdentity
from trainyard.schemas.results.release import ModelVersionMetadata
from trainyard.storage.documents import BaseResult, FrozenModel, RelativeFilePath, VersionedDocument


class VersionChange(FrozenModel):
    """The event of a version becoming current, or of the release of its hold."""

    version: int
    date: datetime | None
    """None if the time was not recorded, as for a model that was published before the location had versions."""
    by: Literal["publish", "rollback", "release"]
    replaced: int | None = None
    """The version that was current before a rollback."""
    reason: str | None = None
    """The user's explanation of a rollback or a release."""
    holds: bool = False
    """Whether no publish may follow until a release. False for a rollback by trainyard 0.2 or earlier."""
    identity: ModelIdentity | None = None
    """For a publish, the model of `version`. This record outlives the version's directory."""


class VersionJournal(VersionedDocument):
    """The history of a location. It is written before each commit, so its last change may be uncommitted."""

    switches: list[VersionChange] = Field(min_length=1)


class PublishResult(ModelVersionMetadata):
    """The state of a published location. `files` lists the serving files, and `folder` holds the model's files."""

    kind: Literal["publish"] = "publish"
    version: int | None = None
    """The current version, or None at an unversioned location."""
    folder: RelativeFilePath | None = None
    """Directory of the current version, relative to the location."""
    history: list[int] = Field(default_factory=list)
    """The versions that have been current, oldest first. An interrupted publish can leave a gap in the numbers."""
    switches: list[VersionChange] = Field(default_factory=list)
    """Every change of the current version, oldest first."""

    @property
    def hold(self) -> VersionChange | None:
        """The rollback that holds the current version, or None if a publish may replace that version."""
        return self.switches[-1] if self.switches and self.switches[-1].holds else None

    @property
    def lineage(self) -> list[int]:
        """The versions up to and including the current one. A rollback removes the versions after its target."""
        versions: list[int] = []
        for change in self.switches:
            if change.version in versions:
                del versions[versions.index(change.version) :]
            versions.append(change.version)
        return versions

    @property
    def rolled_back(self) -> list[int]:
        """The versions that a rollback removed from `lineage`."""
        return sorted(set(self.history) - set(self.lineage))


class VersionResult(ModelVersionMetadata):
    """The result.json of one version's directory, in which `date` is the time of publication.

    The distinct `kind` prevents any step from overwriting the directory as if it were the step's earlier output.
    """

    kind: Literal["version"] = "version"
    version: int


class VersionsResult(BaseResult):
    """The list of versions at a published location. This result is printed, but never stored."""

    kind: Literal["versions"] = "versions"
    location: str
    current: int | None
    """None at an unversioned location."""
    published: list[VersionResult]
    """Oldest first, excluding versions whose directories were deleted."""
    rolled_back: list[int]
    switches: list[VersionChange]
    hold: VersionChange | None = None
    """The rollback that holds the current version, if any."""
