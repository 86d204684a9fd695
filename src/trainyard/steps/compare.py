"""The compare step."""

from trainyard.release.formatting import format_model_name
from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.formatting import format_percentage
from trainyard.schemas.results.evaluation import CompareResult
from trainyard.schemas.results.release import REPORT_FILE
from trainyard.schemas.settings.model_steps import CompareSettings
from trainyard.steps.base import DataArgument, OutputArgument, PathOrUri, Step, format_robustness_summary
from trainyard.storage import parse_storage_path


class Compare(CompareSettings, Step[CompareResult]):
    """Compare the accuracy, robustness and cost of several models, and compute their attack transfer matrix."""

    is_cacheable = False
    final_report_class = CompareResult
    concludes_run = True

    data: DataArgument
    evaluations: list[PathOrUri]
    """An output of evaluate for each model."""
    attacks: list[PathOrUri]
    """An output of attack for each model."""
    out: OutputArgument

    def compute_result(self) -> CompareResult:
        with suspend_gc_for_imports():
            from trainyard.steps.compare_runner import compare_models

        evaluations = list(map(parse_storage_path, self.evaluations))
        attacks = list(map(parse_storage_path, self.attacks))
        return compare_models(
            parse_storage_path(self.data),
            evaluations,
            attacks,
            parse_storage_path(self.out),
            self.extract_settings(CompareSettings),
        )

    @classmethod
    def format_result(cls, result: CompareResult, output_uri: str) -> list[str]:
        lines = [
            f"{format_model_name(model)}: {format_percentage(model.accuracy, model.count)} accuracy; "
            f"{format_robustness_summary(model.robustness, model.attacked)}"
            for model in result.contenders
        ]
        return [*lines, f"report: {output_uri}/{REPORT_FILE}"]
