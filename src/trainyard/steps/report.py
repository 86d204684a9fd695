"""The report step."""

from typing import Any

from trainyard.release.formatting import format_decision, format_threshold_check
from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.results.release import REPORT_FILE, ReportResult
from trainyard.schemas.settings.model_steps import ReportSettings
from trainyard.steps.base import (
    OutputArgument,
    PathOrUri,
    Step,
    TaskContext,
    format_accuracy_summary,
    format_dataset_name,
    format_robustness_summary,
    resolve_optional_path,
)
from trainyard.storage import parse_storage_path


class Report(ReportSettings, Step[ReportResult]):
    """Write an HTML report of the results, with the decision that `gate` and `publish` enforce."""

    is_cacheable = False  # The log of every run must contain the metrics.
    final_report_class = ReportResult
    concludes_run = True

    evaluation: PathOrUri
    """Output of evaluate."""
    attack: PathOrUri = ""
    """Output of attack."""
    export: PathOrUri = ""
    """Output of export."""
    baseline: PathOrUri = ""
    """Output of baseline, to compare the model with production."""
    out: OutputArgument

    def compute_result(self) -> ReportResult:
        with suspend_gc_for_imports():
            from trainyard.steps.report_runner import create_report

        attack, export, baseline = map(resolve_optional_path, (self.attack, self.export, self.baseline))
        return create_report(
            parse_storage_path(self.evaluation),
            attack,
            export,
            baseline,
            parse_storage_path(self.out),
            self.extract_settings(ReportSettings),
        )

    @classmethod
    def apply_task_context(cls, values: dict[str, Any], context: TaskContext) -> dict[str, Any]:
        """On a cluster, default `run_name` to the ID of the KFP run."""
        return {"run_name": context.pod.run_id} | values if context.pod else values

    @classmethod
    def format_result(cls, result: ReportResult, output_uri: str) -> list[str]:
        lines = [f"{format_dataset_name(result.data)}, step {result.selected_step}: {format_accuracy_summary(result)}"]
        if result.robustness:
            lines.append(format_robustness_summary(result.robustness, result.attacked))
        if result.decision:
            lines += format_decision(result.decision)
        else:
            lines += map(format_threshold_check, result.checks)
        return [*lines, f"report: {output_uri}/{REPORT_FILE}"]
