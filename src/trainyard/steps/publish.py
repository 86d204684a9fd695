"""The publish step."""

from trainyard.release.formatting import format_decision
from trainyard.schemas.results.registry import PublishResult
from trainyard.steps.base import PathOrUri, Step
from trainyard.storage import parse_storage_path


class Publish(Step[PublishResult]):
    """Add the export and the report of a model to a model repository as its current version, if it is promoted."""

    is_cacheable = False
    concludes_run = True

    export: PathOrUri
    """Output of export."""
    report: PathOrUri
    """Output of report."""
    to: PathOrUri
    """Path or URI of the model repository. If the value is empty, the command does nothing."""

    def compute_result(self) -> PublishResult:
        from trainyard.release.publish import publish_model

        return publish_model(
            parse_storage_path(self.export), parse_storage_path(self.report), parse_storage_path(self.to)
        )

    def render_dry_run(self) -> str | None:
        return None if self.to else "nothing is published, since --to is empty\n"

    @property
    def output_uri(self) -> str:
        return str(parse_storage_path(self.to))

    @classmethod
    def format_result(cls, result: PublishResult, output_uri: str) -> list[str]:
        decision = result.decision
        if decision and decision.outcome != "promoted":
            state = f"version {result.version} stays current" if result.version else "nothing was published"
            return [*format_decision(decision), f"{state}: {output_uri}"]
        return [
            *(format_decision(decision) if decision else []),
            f"version {result.version} is current: {output_uri}/{result.folder}",
        ]
