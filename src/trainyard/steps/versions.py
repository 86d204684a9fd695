"""The versions step."""

import shlex

from trainyard.release.formatting import format_date
from trainyard.schemas.formatting import format_percentage
from trainyard.schemas.results.registry import VersionChange, VersionResult, VersionsResult
from trainyard.steps.base import PathOrUri, Step
from trainyard.storage import parse_storage_path

_HEADINGS = ["version", "state", "published", "accuracy", "under attack", "data", "run"]


class Versions(Step[VersionsResult]):
    """List the versions in a model repository, with the date, run, dataset and metrics of each."""

    of: PathOrUri
    """Path or URI of the model repository."""

    def compute_result(self) -> VersionsResult:
        from trainyard.release.versions import list_versions

        return list_versions(parse_storage_path(self.of))

    @classmethod
    def format_result(cls, result: VersionsResult, output_uri: str) -> list[str]:
        if not result.current:
            return ["the repository holds one model of format 1, which the next publish keeps as version 1"]
        rows = [_HEADINGS, *(_format_version_row(version, result) for version in result.published)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if changes := [_format_change(change) for change in result.switches if change.by != "publish"]:
            lines += ["", *changes, format_hold(result.hold, result.location)]
        return lines


def format_hold(hold: VersionChange | None, location: str) -> str:
    """Say whether a publish may replace the current version at `location`, and how to release a `hold`."""
    if not hold:
        return "no version is held: the next model that passes the gate becomes current"
    command = f"trainyard rollback --to {shlex.quote(location)} --release"
    return f"version {hold.version} is held: no publish replaces it until you run `{command}`"


def _format_change(change: VersionChange) -> str:
    """Format a rollback or a release. The reason is a string literal, so that it cannot control a terminal."""
    date = format_date(change.date) if change.date else "unknown date"
    origin = f" from version {change.replaced}" if change.replaced else ""
    action = f"rolled back{origin} to" if change.by == "rollback" else "released"
    return f"{date}  {action} version {change.version}" + (f": {change.reason!r}" if change.reason else "")


def _format_version_row(version: VersionResult, result: VersionsResult) -> list[str]:
    states = {
        "current": version.version == result.current,
        "held": version.version == result.current and result.hold is not None,
        "rolled back": version.version in result.rolled_back,
        "forced": version.promotion == "force",
    }
    cells = [
        str(version.version),
        ", ".join(state for state, applies in states.items() if applies),
        version.date and format_date(version.date),
        version.accuracy is not None and format_percentage(version.accuracy, version.count),
        version.robustness and format_percentage(version.robustness.robust_accuracy, version.attacked),
        version.data and f"{version.data.name} ({sum(version.data_splits.values()):,} images)",
        version.run,
    ]
    return [cell or "-" for cell in cells]
