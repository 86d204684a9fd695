"""The baseline step."""

from typing import Any

from trainyard.release.formatting import format_threat_model
from trainyard.schemas.formatting import format_percentage
from trainyard.schemas.results.release import BaselineResult
from trainyard.schemas.settings.model_steps import BaselineSettings
from trainyard.steps.attack import Attack
from trainyard.steps.base import DataArgument, OutputArgument, PathOrUri, Step, TaskContext
from trainyard.storage import parse_storage_path


class Baseline(BaselineSettings, Step[BaselineResult]):
    """Evaluate and attack the published model on new data, as the baseline that report compares a new model with."""

    is_cacheable = False  # The published model can change between runs.

    data: DataArgument
    production: PathOrUri
    """The model repository that publish writes to. The repository may be empty."""
    out: OutputArgument

    def compute_result(self) -> BaselineResult:
        from trainyard.release.promotion.baseline import compute_baseline

        return compute_baseline(
            parse_storage_path(self.data),
            parse_storage_path(self.production),
            parse_storage_path(self.out),
            self.extract_settings(BaselineSettings),
        )

    @classmethod
    def apply_task_context(cls, values: dict[str, Any], context: TaskContext) -> dict[str, Any]:
        return Attack.apply_task_context(values, context)

    @classmethod
    def format_result(cls, result: BaselineResult, output_uri: str) -> list[str]:
        if not (production := result.production):
            return ["nothing is published yet, so there is no model to compare with"]
        if result.accuracy is None:
            return [f"{production.title} cannot be evaluated on this data: {result.obstacle}"]
        accuracy = format_percentage(result.accuracy, result.count)
        lines = [f"{production.title}: {accuracy} on {result.count:,} test images"]
        if robustness := result.robustness:
            robust_accuracy = format_percentage(robustness.robust_accuracy, result.attacked)
            lines.append(f"{format_threat_model(robustness)}: {robust_accuracy} robust accuracy")
        return lines
