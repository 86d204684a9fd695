"""Describes the facts about a published location and an export that the decision needs beside the measurements."""

import shlex

from trainyard.release.formatting import format_date
from trainyard.release.serving.model_repository import find_serving_problem
from trainyard.release.versions import CurrentVersion
from trainyard.schemas.results.model import ONNX_FILE, ExportResult
from trainyard.schemas.results.release import ProductionModel
from trainyard.storage.reader import ArtifactReader


def describe_production(current: CurrentVersion) -> ProductionModel:
    return current.production.model_copy(
        update={
            "is_servable": ONNX_FILE in current.open_files().result.files,
            "hold": _describe_hold(current),
            "rolled_back": current.rolled_back_identities,
        }
    )


def describe_export_defect(export: ArtifactReader[ExportResult]) -> str | None:
    """Return why no server can load `export`, or None if one can."""
    problem = find_serving_problem(export)
    cause = export.result.left_out.get(ONNX_FILE)
    return f"{problem} ({cause})" if problem and cause else problem


def _describe_hold(current: CurrentVersion) -> str | None:
    if not (hold := current.hold):
        return None
    date = f" on {format_date(hold.date)}" if hold.date else ""
    reason = f" ({hold.reason!r})" if hold.reason else ""
    return (
        f"Production was rolled back to version {hold.version}{date}{reason}, and is held until you run "
        f"`trainyard rollback --to {shlex.quote(str(current.location))} --release`."
    )
