"""The rollback step."""

from typing import Self

from pydantic import model_validator

from trainyard.schemas.results.registry import PublishResult
from trainyard.schemas.settings.base import PositiveInteger
from trainyard.steps.base import PathOrUri, Step
from trainyard.steps.versions import format_hold
from trainyard.storage import parse_storage_path


class Rollback(Step[PublishResult]):
    """Make an earlier version of a model repository current, and hold it there until `--release`."""

    to: PathOrUri
    """Path or URI of the model repository."""
    version: PositiveInteger | None = None
    """A version number from `trainyard versions`. Unset: the latest earlier version that can be served."""
    reason: str = ""
    """An explanation, which the history records and `trainyard versions` shows."""
    release: bool = False
    """Release the hold instead of rolling back, so that the next publish may replace the current version."""

    @model_validator(mode="after")
    def _validate_release(self) -> Self:
        if self.release and self.version:
            raise ValueError("release keeps the current version, so it cannot be combined with version")
        return self

    def compute_result(self) -> PublishResult:
        from trainyard.release.registry import release_hold, roll_back_version

        location, reason = parse_storage_path(self.to), self.reason or None
        return release_hold(location, reason) if self.release else roll_back_version(location, self.version, reason)

    @property
    def output_uri(self) -> str:
        return str(parse_storage_path(self.to))

    @classmethod
    def format_result(cls, result: PublishResult, output_uri: str) -> list[str]:
        directory = f"{output_uri}/{result.folder}" if result.folder else output_uri
        return [f"version {result.version or 1} is current: {directory}", format_hold(result.hold, output_uri)]
