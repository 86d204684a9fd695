"""The evaluate step."""

from pydantic import AliasChoices, Field

from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.formatting import format_percentage
from trainyard.schemas.results.evaluation import EvaluateResult
from trainyard.schemas.settings.model_steps import EvaluateSettings
from trainyard.steps.base import DataArgument, OutputArgument, PathOrUri, Step, format_accuracy_summary
from trainyard.storage import parse_storage_path

_MAX_LISTED_CHECKPOINTS = 20


class Evaluate(EvaluateSettings, Step[EvaluateResult]):
    """Evaluate a run's checkpoints, and select the best one on the validation split."""

    data: DataArgument
    run: PathOrUri = Field(validation_alias=AliasChoices("run", "model"))
    """A run whose checkpoints are evaluated, or a single model."""
    out: OutputArgument

    def compute_result(self) -> EvaluateResult:
        with suspend_gc_for_imports():
            from trainyard.evaluation.accuracy import evaluate_accuracy

        return evaluate_accuracy(
            parse_storage_path(self.data),
            str(self.run),
            parse_storage_path(self.out),
            self.extract_settings(EvaluateSettings),
        )

    @classmethod
    def format_result(cls, result: EvaluateResult, output_uri: str) -> list[str]:
        lines = [f"{'step':>10}  validation     test  {f'top-{result.top_k}':>7}   loss  best so far"]
        for row in result.checkpoints[-_MAX_LISTED_CHECKPOINTS:]:
            validation = "-" if row.validation_accuracy is None else f"{row.validation_accuracy:.2%}"
            test_metrics = f"{row.test_accuracy:7.2%}  {row.test_top_k_accuracy:7.2%}  {row.test_loss:5.3f}"
            lines.append(f"{row.step:10}  {validation:>10}  {test_metrics}  {row.best_step_so_far:11}")
        if result.left_out:
            lines.append(f"excluded {result.left_out:,} test images that the model was trained on")
        lines.append(f"balanced accuracy: {format_percentage(result.balanced_accuracy, result.count)}")
        if (calibration := result.calibration) and calibration.fitted_on:
            change = f"from {calibration.before.error:.1%} to {calibration.after.error:.1%}"
            lines.append(f"a temperature of {calibration.temperature:g} changes the calibration error {change}")
        return [*lines, f"selected step {result.selected_step}: {format_accuracy_summary(result)}"]
